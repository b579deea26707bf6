//! What the routes do.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use waypost::server::Limits;

use super::*;

on_both_stores! {
    async fn a_run_goes_from_start_to_result_with_the_commands_json(db: Db) {
        let site = Site::open(&db).await;
        let (admin, exact) = (site.user("admin", &["admin"]).await, r#"{"z":18446744073709551617,"a":1.10,"n":"\u0000"}"#);
        let start = format!(r#"{{"workflow": "relay", "id": "a/b c", "input": {exact}}}"#);
        assert_eq!(admin.post("/v1/runs", &start).await.is(201), json!({"id": "a/b c", "created": true}));
        assert_eq!(admin.post("/v1/runs", &start).await.is(200)["created"], false);
        admin.post("/v1/runs", start.replace("1.10", "1.2")).await.refuses(409, ".a was 1.10, is now 1.2");

        let (run, signal) = ("/v1/runs/a%2Fb%20c", format!(r#"{{"name": "go", "payload": {exact}, "signal_id": "s"}}"#));
        assert_ne!(admin.get(&format!("{run}/wait?timeout=10ms")).await.is(200)["status"], "completed");
        assert_eq!(admin.post(&format!("{run}/signals"), &signal).await.is(200)["sent"], true);
        assert_eq!(admin.post(&format!("{run}/signals"), &signal).await.is(200)["sent"], false);
        assert_eq!(admin.wait("a%2Fb%20c").await["reason"], "approval_required");
        let open = admin.get("/v1/approvals").await;
        assert_contains(&open.text, exact);
        assert_eq!(open.is(200)["items"], json!(db.cli(&["approvals", "--json"]).await.lines()));
        let decisions = format!("/v1/approvals/{}/decisions", ids(&open.is(200))[0]);
        admin.post(&decisions, json!({"decision": "approve", "actor": "someone else"})).await.refuses(422, "unknown field `actor`");
        admin.post(&decisions, json!({"decision": "modify", "input": null})).await.is(200);
        admin.post(&decisions, json!({"decision": "reject"})).await.refuses(409, "cannot take that decision");

        assert_eq!(admin.wait("a%2Fb%20c").await["status"], "completed");
        for (path, command) in [("", "show"), ("/plan", "plan"), ("/verification", "verify")] {
            assert_eq!(admin.get(&format!("{run}{path}")).await.is(200), db.cli(&[command, "a/b c", "--json"]).await.json());
        }
        assert_contains(admin.get(run).await.text, exact);
        for limit in [1, 2, 5, 1000] {
            let (mut events, mut cursor) = (Vec::new(), Some("0".to_owned()));
            while let Some(after) = cursor {
                let page = admin.get(&format!("{run}/log?limit={limit}&cursor={after}")).await.is(200);
                events.extend(page["items"].as_array().unwrap().clone());
                cursor = page["next"].as_str().map(String::from);
            }
            assert_eq!(events, db.cli(&["log", "a/b c", "--json"]).await.lines());
            assert_eq!(events[0]["by"], json!({"name": "admin", "authenticated": true, "service": false, "roles": ["admin"]}));
        }
    }

    async fn pages_neither_skip_nor_repeat_while_runs_are_added(db: Db) {
        let site = Site::open(&db).await;
        let (starter, mut seen) = (site.user("starter", &["starter"]).await, Vec::new());
        for number in 0..7 {
            starter.start("nobody's", &format!("r{number}"), json!(number)).await;
        }
        let mut query = Some(String::new());
        while let Some(cursor) = query {
            let page = starter.get(&format!("/v1/runs?status=queued&limit=3{cursor}")).await.is(200);
            seen.extend(ids(&page).into_iter().map(String::from));
            starter.start("nobody's", &format!("late{}", seen.len()), json!(0)).await;
            query = page["next"].as_str().map(|next| format!("&cursor={next}"));
        }
        assert_eq!(seen, ["r6", "r5", "r4", "r3", "r2", "r1", "r0"]);
    }

    async fn an_operator_repairs_runs_singly_and_in_batches(db: Db) {
        let site = Site::open(&db).await;
        let operator = site.user("operator", &["operator"]).await;
        for id in ["a", "b", "c"] {
            operator.start("doubt", id, Value::Null).await;
            assert_eq!(operator.wait(id).await["reason"], "recovery_requires_hitl");
        }
        operator.post("/v1/runs/a/rulings", json!({"ruling": "done", "result": 7, "dry_run": true})).await.is(200);
        operator.post("/v1/runs/a/rulings", json!({"ruling": "retry", "whole_run": true})).await.refuses(409, "no longer diverged");
        operator.post("/v1/runs/a/rulings", json!({"ruling": "retry", "attempt": 2})).await.refuses(409, "attempt 1");
        assert_eq!(operator.post("/v1/runs/a/rulings", json!({"ruling": "done", "result": 8})).await.is(200)["action"], "unsure#1");
        assert_eq!(site.client.result::<u64>("a").await.unwrap(), 8);
        operator.post("/v1/runs/a/forks", json!({"at": "unsure"})).await.refuses(409, "would repeat the effects of unsure#1");

        operator.post("/v1/batches", json!({"command": {"cancel": {}}})).await.refuses(422, "give a status");
        let batch = json!({"command": {"resolve": {"ruling": "fail"}}, "workflow": "doubt"});
        assert_eq!(ids(&operator.post("/v1/batches", batch).await.is(200)), ["c", "b"]);
        until_status(&site.client, "b", Status::Failed).await;

        assert_eq!(operator.post("/v1/halts", json!({"workflow": "doubt"})).await.is(200)["changed"], true);
        operator.post("/v1/runs/a/forks", json!({"at": "unsure", "id": "f", "yes": true})).await.is(201);
        assert_eq!(operator.wait("f").await["reason"], "paused");
        operator.post("/v1/runs/f/cancel", "").await.is(200);
        until_status(&site.client, "f", Status::Cancelled).await;
        operator.post("/v1/halts", json!({"lift": true})).await.refuses(409, "no halt has exactly");
        assert_eq!(operator.get("/v1/check").await.is(200)["problems"], json!([]));
    }
}

#[tokio::test]
async fn bad_requests_are_refused_with_their_cause_and_change_nothing() {
    let db = Db::sqlite();
    let site = Site::open(&db).await;
    let admin = site.user("admin", &["admin"]).await;
    let start = |input: &str| format!(r#"{{"workflow": "same", "input": {input}}}"#);
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    for (body, status, cause) in [
        ("{".into(), 400, "EOF"),
        ("[]".into(), 400, "must be a JSON object"),
        (start("1") + "x", 400, "trailing"),
        (r#"{"workflow": "same"}"#.into(), 422, "missing field `input`"),
        (start(r#"{"a": 1, "a": 2}"#), 422, "twice"),
        (start(&nested(101)), 422, "deeper than the limit of 100"),
        (start(&nested(1_000_000)), 422, "deeper than the limit of 100"),
        (start(&format!("\"{}\"", "x".repeat(8 << 20))), 413, "8388610 bytes, over the limit of 8388608"),
        (json!({"workflow": "payment", "input": {"payee": 1}}).to_string(), 422, "payee"),
        (json!({"workflow": "same", "input": 1, "id": "a\0"}).to_string(), 422, "the run id contains"),
        (json!({"workflow": "same", "input": 1, "id": ".."}).to_string(), 422, "cannot be part of a URL"),
    ] {
        admin.post("/v1/runs", body).await.refuses(status, cause);
    }
    for (path, status, cause) in [
        ("/v1/runs?limit=0", 400, "from 1 to 1000"),
        ("/v1/runs?cursor=x", 400, "`next` of a page"),
        ("/v1/runs?status=done", 400, "status"),
        ("/v1/runs?colour=red", 400, "colour"),
        ("/v1/runs/none", 404, "there is no run none"),
        ("/v1/runs/none/stream", 404, "there is no run none"),
        ("/v1/runs/%FF", 400, "UTF-8"),
        ("/v1/runs/none/wait?timeout=1d", 400, "up to 300s"),
        ("/v1/nothing", 404, "openapi.json"),
        ("/v1/batches", 405, "another method"),
    ] {
        admin.get(path).await.refuses(status, cause);
    }
    assert_eq!(admin.get("/v1/runs").await.is(200), json!({"items": [], "next": null}));
    admin.post("/v1/runs", format!("\u{feff}{}\r\n", start(&nested(100)))).await.is(201);

    // No byte of this body is ever sent.
    let mut socket = tokio::net::TcpStream::connect(&site.host.url["http://".len()..]).await.unwrap();
    let head = format!(
        "POST /v1/runs HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {}\r\ncontent-length: 9999999999\r\n\r\n",
        admin.token
    );
    socket.write_all(head.as_bytes()).await.unwrap();
    let mut status = [0; 12];
    soon(socket.read_exact(&mut status)).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 413");
}

#[tokio::test]
async fn one_caller_at_its_limits_leaves_room_for_others() {
    let db = Db::sqlite();
    let site = Site::with(&db, |builder, _| builder.limits(Limits { rate: 2, ..Limits::default() })).await;
    let (busy, other) = (site.user("busy", &["viewer"]).await, site.user("other", &["viewer"]).await);
    let answers = futures::future::join_all((0..40).map(|_| busy.get("/v1/me"))).await;
    let refused = answers.iter().find(|answer| answer.status != 200).unwrap();
    refused.refuses(429, "limit of 2 requests a second");
    assert_eq!((refused.header("retry-after"), other.get("/v1/me").await.status), ("1", 200));

    let site = Site::with(&db, |builder, _| builder.limits(Limits { streams: 2, ..Limits::default() })).await;
    site.client.start("relay", &0).id("r").await.unwrap();
    let [a, b, c] = [
        site.user("a", &["viewer"]).await,
        site.user("b", &["viewer"]).await,
        site.user("c", &["viewer"]).await,
    ];
    let first = a.request(Method::GET, "/v1/runs/r/stream").send().await.unwrap();
    a.get("/v1/runs/r/wait").await.refuses(429, "a is at the limit of 1 open");
    let second = b.request(Method::GET, "/v1/runs/r/stream").send().await.unwrap();
    assert_eq!([first.status(), second.status()], [200, 200]);
    c.get("/v1/runs/r/stream").await.refuses(429, "this server is at its limit of 2");
    drop(first);
    until(async || c.get("/v1/runs/r/wait?timeout=1ms").await.status == 200).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn schemathesis_finds_no_server_error_and_no_answer_outside_the_document() {
    let db = Db::postgres();
    let site = Site::open(&db).await;
    let admin = site.user("admin", &["admin", "finance"]).await;
    for (workflow, input) in [("payment", order(1)), ("doubt", Value::Null), ("same", json!(1))] {
        site.client.start(workflow, &input).id(workflow).await.unwrap();
        site.client.wait(workflow).await.unwrap();
    }
    // Made-up ids would stop at 404, so most calls name something that exists. Waits and streams end at once.
    site.server.close();
    let known = json!(["payment", "doubt", "same", request(&site.client).await.id]);
    let config = format!(
        "[dictionaries.known]\nvalues = {known}\n[parameters]\n\"path.id\" = {{ dictionary = \"known\", probability = 0.8 }}\n"
    );
    std::fs::write(db.path("schemathesis.toml"), config).unwrap();
    let mut fuzzer = tokio::process::Command::new(tool("python/bin/schemathesis"));
    fuzzer
        .current_dir(db.path(""))
        .env("NO_PROXY", "127.0.0.1")
        .args(["run", &format!("{}/openapi.json", site.host.url)]);
    fuzzer.args([
        "--header",
        &format!("Authorization: Bearer {}", admin.token),
        "--seed=1",
        "--max-examples=15",
        "--no-color",
    ]);
    fuzzer.args(["--phases=coverage,fuzzing", "--suppress-health-check=all"]);
    fuzzer.arg("--checks=not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance");
    assert_contains(Output::of(&mut fuzzer).await.exits(0).stdout, " passed");
}

#[tokio::test]
async fn an_admin_searches_exports_holds_and_erases() {
    let db = Db::sqlite();
    let site = Site::open(&db).await;
    let admin = site.user("admin", &["admin"]).await;
    admin.post("/v1/runs", json!({"workflow": "relay", "id": "r", "input": 0, "subject": "s"})).await.is(201);
    admin.post("/v1/runs/r/signals", json!({"name": "go", "payload": "canary"})).await.is(200);
    admin
        .post(
            &format!("/v1/approvals/{}/decisions", request(&site.client).await.id),
            json!({"decision": "approve"}),
        )
        .await
        .is(200);
    until_status(&site.client, "r", Status::Completed).await;
    let found = admin.get("/v1/evidence?kind=decision&actor=admin&since=1d").await.is(200);
    assert_eq!(
        (&found["items"], &found["items"][0]["data"]),
        (&json!(db.cli(&["evidence", "--kind", "decision", "--json"]).await.lines()), &json!("canary"))
    );
    assert!(waypost::verify_bundle(admin.get("/v1/runs/r/bundle").await.text.as_bytes(), None).unwrap().ok);

    let (hold, erasure) = (
        admin.post("/v1/holds", json!({"on": {"subject": "s"}})).await.is(201),
        json!({"of": {"subject": "s"}}),
    );
    assert_contains(&admin.post("/v1/erasures", &erasure).await.is(200)["refused"], "legal hold");
    admin.post(&format!("/v1/holds/{}/lift", hold["id"]), "").await.is(200);
    assert_eq!(admin.post("/v1/erasures", &erasure).await.is(200)["erased"], json!(["r"]));
    for page in ["/runs/r", "/runs/r?tab=evidence", "/runs/r?tab=log", "/evidence", "/v1/runs/r/stream"] {
        let answer = admin.get(page).await;
        assert!(answer.status == 200 && !answer.text.contains("canary"), "{answer:?}");
    }
}
