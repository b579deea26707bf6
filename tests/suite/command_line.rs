//! The commands as scripts and people use them.

use std::process::Stdio;

use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::support::*;

const ORDER: &str = r#"{"payee": "Example Ltd", "amount": 2500}"#;

on_both_stores! {
    async fn the_demo_pays_once(db: Db) {
        let flags: &[&str] = if db.schema.is_some() { &["demo", "--db", &db.url] } else { &["demo"] };
        let tour = db.cli(flags).await.exits(0).stdout;
        ["SIGKILL", "require_hitl", "the bank paid exactly once"].iter().for_each(|part| assert_contains(&tour, part));
        assert!(!db.path("test.db").exists(), "the demo must not use the database in the environment");
    }

    async fn a_payout_goes_from_start_to_finish(db: Db) {
        let start = ["start", "payout", "--id", "p 1", "--input", ORDER, "--json"];
        assert_eq!(db.cli(&start).await.refuses(0, "No live worker has the workflow payout").json(), json!({"id": "p 1", "created": true}));
        assert_eq!(db.cli(&start).await.json()["created"], false);
        assert_contains(db.cli(&["show", "p 1"]).await.stdout, "No live worker");
        assert_eq!(db.cli(&["wait", "p 1", "--timeout", "1ms", "--json"]).await.exits(3).json()["status"], "queued");
        assert_eq!(db.cli(&["plan", "p 1", "--json"]).await.json(), json!({"action": "start", "entries": []}));

        let _worker = db.demo_worker("10s", &[]);
        let follower = db.command(&["log", "p 1", "--follow", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(db.cli(&["wait", "p 1", "--json"]).await.exits(3).json()["reason"], "approval_required");
        assert_contains(db.cli(&["show", "p 1"]).await.stdout, "approvals --run 'p 1'");
        let plan = db.cli(&["plan", "p 1", "--json"]).await.json();
        assert_eq!(plan["entries"][2], json!({"key": "transfer#1", "name": "transfer", "action": "require_hitl", "reason": "its approval is still open"}));
        let request = db.cli(&["approvals", "--json"]).await.json();
        assert_eq!((&request["run"], &request["input"]["amount"]), (&json!("p 1"), &json!(2500)));
        db.cli(&["decide", request["id"].as_str().unwrap(), "approve", "--as", "finance"]).await.exits(0);

        let shown = db.cli(&["--json", "wait", "p 1"]).await.exits(0).json();
        assert_eq!((&shown["status"], &shown["output"]["amount"], &shown["error"]), (&json!("completed"), &json!(2500), &json!(null)));
        assert_eq!(db.cli(&["runs", "--status", "completed", "--workflow", "payout", "--json"]).await.json()["id"], "p 1");
        assert!(db.cli(&["runs", "--status", "failed", "--json"]).await.lines().is_empty());
        let log = db.cli(&["log", "p 1", "--json"]).await;
        let decision = log.lines().into_iter().find(|event| event["kind"] == "decision").unwrap();
        assert_eq!(decision["by"], json!({"name": "finance", "authenticated": false, "service": false, "roles": []}));
        assert_eq!(follower.wait_with_output().await.unwrap().stdout, log.stdout.as_bytes());
        let found = db.cli(&["verify", "--json"]).await.json();
        assert_eq!(json!([found["ok"], found["runs"], found["events"], found["problems"]]), json!([true, 1, log.lines().len(), []]));
    }

    async fn a_rejection_fails_the_payout(db: Db) {
        let _worker = db.demo_worker("10s", &[]);
        db.cli(&["start", "payout", "--id", "p", "--input", ORDER]).await.exits(0);
        let request = db.cli(&["wait", "p", "--json"]).await.json()["needs"][0]["request"].clone();
        db.cli(&["decide", request.as_str().unwrap(), "reject", "--comment", "no \u{1b}[2J\u{202e}"]).await.exits(0);
        assert_contains(db.cli(&["wait", "p"]).await.exits(1).stdout, r"no \u001b[2J\u202e");
        assert!(!db.cli(&["log", "p"]).await.stdout.contains(['\u{1b}', '\u{202e}']));
        assert!(db.ledger().calls("transfer").is_empty());
    }

    async fn reading_creates_no_database(db: Db) {
        let (code, cause) = if db.schema.is_some() { (1, "no Waypost schema") } else { (4, "no such file") };
        for args in [&["runs"][..], &["show", "r"], &["approvals"], &["verify"], &["runs"]] {
            db.cli(args).await.refuses(code, cause);
        }
        db.cli(&["start", "w", "--input", "{"]).await.exits(1);
        db.cli(&["runs"]).await.refuses(code, cause);
    }

    async fn sixteen_processes_create_the_schema_at_once(db: Db) {
        let outputs = futures::future::join_all((0..16).map(|_| db.cli(&["migrate"]))).await;
        outputs.into_iter().for_each(|output| drop(output.exits(0)));
        db.cli(&["runs"]).await.exits(0);
    }

    async fn every_benchmark_checks_its_results_and_prints_its_figure(db: Db) {
        let figures = [("throughput", "steps_per_s"), ("latency", "p50_ms"), ("approval", "p99_ms"), ("long", "secs"), ("park", "rss_mb"), ("inbox", "p50_ms"), ("check", "secs"), ("turns", "ms_per_turn"), ("streams", "tokens_per_s")];
        for ((workload, figure), queued) in figures.into_iter().zip([true, false].into_iter().cycle()) {
            let mut command = db.command(&["--db", &db.url, "bench", workload, "--runs", "3"]);
            let output = Output::of(command.args(queued.then_some("--queued"))).await.exits(0);
            assert!(output.json()[figure].is_number(), "{}", output.stdout);
        }
    }
}

#[tokio::test]
async fn bad_input_is_refused_with_its_cause_and_changes_nothing() {
    let db = Db::sqlite();
    db.cli(&["start", "w", "--id", "r", "--input", "-1"]).await.exits(0);
    std::fs::write(db.path("big.json"), format!("\"{}\"", "x".repeat(8 << 20))).unwrap();
    let deep = "[".repeat(101) + &"]".repeat(101);
    for (args, code, cause) in [
        (
            &["start", "w", "--input", "{\"a\": }"][..],
            1,
            "--input is not valid JSON: expected value at line 1 column 7",
        ),
        (&["start", "w", "--input", r#"{"a":1,"a":2}"#], 1, "the key \"a\" appears twice"),
        (&["start", "w", "--input", &deep], 1, "deeper than the limit of 100"),
        (&["start", "w", "--input", "@big.json"], 1, "is 8388610 bytes, over the limit of 8388608"),
        (&["start", "w", "--input", "@absent.json"], 1, "could not read --input (the file absent.json)"),
        (&["start", "w", "--id", "r", "--input", "2"], 1, "already exists, with another input"),
        (&["show", "absent"], 1, "there is no run absent"),
        (&["approvals", "--run", "absent"], 1, "there is no run absent"),
        (&["signal", "absent", "go", "--payload", "1"], 1, "there is no run absent"),
        (&["decide", "absent", "approve"], 1, "there is no request"),
        (&["decide", "absent", "yes"], 2, "invalid value 'yes'"),
        (&["resolve", "r", "retry"], 1, "no action awaits a ruling"),
        (&["resolve", "r", "done"], 2, "--result"),
        (&["wait", "r", "--timeout", "soon"], 2, "--timeout"),
        (&["demo", "worker", "--lease", "0s"], 2, "the lease must be"),
        (&["worker"], 2, "no workflows"),
    ] {
        db.cli(args).await.refuses(code, cause);
    }
    assert_contains(db.cli(&["verify"]).await.exits(0).stdout, "Verified 1 run and 1 event.");
    Output::of(db.command(&["demo", "worker"]).env_remove("WAYPOST_DB"))
        .await
        .refuses(2, "needs its database named");
}

#[tokio::test]
async fn a_file_as_an_editor_saves_it_or_standard_input_is_the_same_input() {
    let db = Db::sqlite();
    db.cli(&["start", "w", "--id", "r", "--input", ORDER]).await.exits(0);
    std::fs::write(
        db.path("order.json"),
        "\u{feff}{\r\n\t\"amount\": 2500,\r\n\t\"payee\": \"Example Ltd\"\r\n}\r\n",
    )
    .unwrap();
    assert_contains(
        db.cli(&["start", "w", "--id", "r", "--input", "@order.json"]).await.stdout,
        "Already started",
    );

    let mut piped = db.command(&["start", "w", "--id", "r", "--input", "-"]);
    let mut piped = piped.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    piped.stdin.take().unwrap().write_all(ORDER.as_bytes()).await.unwrap();
    assert!(piped.wait().await.unwrap().success());
}

#[tokio::test]
async fn no_message_shows_a_password() {
    let db = Db::sqlite();
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    for (url, code, cause) in [
        (format!("postgres://app:s3cret@{closed}/shop"), 4, "refused"),
        (format!("postgres://app@{closed}/shop?password=s3cret"), 4, "refused"),
        (format!("postgres://app:s3cret/x@{closed}/shop"), 2, "percent-encoded"),
        (format!("postgres://app:1/s3cret@{closed}/shop"), 2, "percent-encoded"),
        (format!("postgres://app:s3cret@{closed}/shop?schema=a;b"), 2, "lower-case"),
        (format!("mysql://app:s3cret@{closed}/shop"), 2, "must begin with"),
    ] {
        let output = db.cli(&["runs", "--db", &url]).await.refuses(code, cause);
        assert!(!output.stderr.contains("s3cret"), "{}", output.stderr);
    }
}
