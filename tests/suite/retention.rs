//! Erasing, pruning and encrypting.

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use waypost::store::Store;
use waypost::{
    Approval, Client, ClientError, Cursor, Decision, Encrypted, EncryptionKey, Entry, Reason, Registry,
    Result, Run, Scope, Status, Step, Worker, Workflow,
};

use crate::exports::verdicts;
use crate::support::*;

const CHILD: Workflow<String, String> = Workflow::new("child");

/// It puts its input everywhere that a payload can go.
async fn spread(run: &Run<World>, text: String) -> Result<String> {
    let report = async |step: Step<World>, text: String| Ok((step.progress(&text), text.repeat(1000)).1);
    run.step("report", &text, report).read_only().await?;
    run.child(CHILD, &text).await?;
    run.child(CHILD, &text).detached().await;
    run.evidence("note", &text, &text).await;
    let approved = run.approval("ask", &text, Approval::plain().title(&text).details(&text)).await?;
    Ok(approved + &run.recv::<String>("go").await)
}

async fn hire(store: Arc<dyn Store>) -> Result<Worker, waypost::WorkerError> {
    let child = async |run: &Run<World>, text: String| Ok(run.step("echo", &text, echo).await?);
    Worker::builder(store, Registry::new(World::default()).workflow("w", spread).workflow(CHILD, child))
        .start()
        .await
}

async fn answer(client: &Client, id: &str, text: &str) {
    interrupted(client, id, Reason::ApprovalRequired).await;
    let request = client.approvals_page(Some(id), false, None, 1).await.unwrap().items.remove(0);
    client.decide(request.id, Decision::Modify).input(&format!("{text}!")).comment(text).await.unwrap();
    client.signal(id, "go", &text).id("s").await.unwrap();
    assert_eq!(client.result::<String>(id).await.unwrap(), format!("{text}!{text}"));
    until(async || {
        client
            .runs_page(
                waypost::RunFilter { workflow: Some("child".into()), open: true, ..Default::default() },
                None,
                1,
            )
            .await
            .unwrap()
            .items
            .is_empty()
    })
    .await;
}

async fn complete(client: &Client, id: &str, text: &str) {
    client.start("w", text).id(id).subject(format!("{text}@example.com")).await.unwrap();
    answer(client, id, text).await;
}

async fn progress(client: &Client, id: &str) -> usize {
    let entries: Vec<_> = client.stream_so_far(id, Cursor::default()).try_collect().await.unwrap();
    entries.iter().filter(|(_, entry)| matches!(entry, Entry::Progress(_))).count()
}

const VERIFY: [&str; 6] = ["verify", "--json", "--checkpoint", "kept", "--public-key", "key.pub"];

async fn seal(db: &Db) {
    db.cli(&["key", "create", "seal", "key"]).await.exits(0);
    db.cli(&["seal", "--seal-key", "key", "--checkpoint-file", "kept"]).await.exits(0);
}

on_both_stores! {
    async fn erasing_a_subject_leaves_no_canary_and_everything_verifies(db: Db) {
        let worker = hire(db.store().await).await.unwrap();
        let client = worker.client();
        for (id, text) in [("before", "bystander"), ("r", "canary"), ("after", "bystander"), ("again", "canary")] {
            complete(&client, id, text).await;
        }
        client.fork("r", "ask").id("f").await.unwrap();
        interrupted(&client, "f", Reason::ApprovalRequired).await;
        seal(&db).await;
        assert!(db.contains("canary").await && progress(&client, "r").await == 1);

        db.cli(&["erase", "again"]).await.refuses(1, "`--yes` answers this question");
        assert_contains(db.cli(&["erase", "r", "--yes"]).await.exits(1).stdout, "Run f is kept: it has not ended");
        let child = db.cli(&["runs", "--json", "--workflow", "child", "--limit", "1"]).await.json()["id"].as_str().unwrap().to_owned();
        assert_contains(db.cli(&["erase", &child, "--yes"]).await.exits(1).stdout, "its parent again holds its input");
        assert_eq!(client.verify(None).await.unwrap().erased, 0);

        answer(&client, "f", "canary").await;
        let erase = ["erase", "--subject", "Canary@Example.com", "--yes", "--json", "--as", "officer", "--comment", "asked for", "--seal-key", "key"];
        assert_eq!(db.cli(&erase).await.exits(0).json()["erased"].as_array().unwrap().len(), 7);
        assert!(!db.contains("canary").await && db.contains("bystander").await);
        let found = db.cli(&VERIFY).await.exits(0).json();
        assert_eq!((&found["erased"], &found["sealed"]), (&7.into(), &found["events"]));
        let order = db.cli(&["log", "--admin", "--json"]).await.json();
        assert_eq!((&order["kind"], &order["by"]["name"], &order["payload"]["comment"]), (&"erasure_ordered".into(), &"officer".into(), &"asked for".into()));
        assert_eq!(db.cli(&["log", "f", "--json"]).await.lines().pop().unwrap()["order"], order["seq"]);

        assert_contains(db.cli(&["show", "r"]).await.exits(0).stdout, "completed (erased)");
        assert!(matches!(client.result::<String>("r").await, Err(ClientError::Erased { .. })));
        assert_contains(client.start("w", "canary").id("r").await.unwrap_err(), "has been erased");
        assert_contains(client.fork("r", "ask").await.unwrap_err(), "has been erased");
        db.cli(&["erase", "r", "--yes"]).await.exits(0);
        db.cli(&["export", "r", "after", "--out", "bundle"]).await.exits(0);
        assert_eq!(verdicts(&db, "bundle", &["--public-key", "key.pub"]).await, [true; 2]);
        assert_eq!((progress(&client, "r").await, progress(&client, "after").await), (0, 1));
    }

    async fn a_hold_or_a_retention_keeps_a_family_from_erasing_and_pruning(db: Db) {
        let worker = hire(db.store().await).await.unwrap();
        let client = worker.client();
        complete(&client, "r", "held").await;
        let attempt = async || {
            let erased = client.erase(Scope::Run("r".into())).await.unwrap();
            let pruned = client.prune(Duration::ZERO).workflow("child").archive_with(async |_| Ok(())).await.unwrap();
            assert_eq!((erased.erased.len(), pruned.pruned, pruned.kept), (0, 0, 2));
            erased.refused[0].problem.clone()
        };
        for on in [["--run", "r"], ["--subject", "HELD@example.com"], ["--workflow", "w"]] {
            let hold = db.cli(&[&["hold", "place", "--json"], &on[..]].concat()).await.exits(0).json()["id"].to_string();
            assert_eq!(attempt().await, format!("it is under legal hold {hold}"));
            db.cli(&["hold", "lift", &hold]).await.exits(0);
        }
        db.cli(&["retention", "set", "child", "7y"]).await.exits(0);
        assert_contains(attempt().await, "runs of child are retained");
        db.cli(&["retention", "set", "child", "0s"]).await.exits(0);
        db.cli(&["hold", "place", "--subject", "misspelt"]).await.refuses(0, "is it spelled right");

        // A hold that comes while an archive is being written is in time.
        let mut holds = vec![Scope::Run("r".into())];
        let place = |_| {
            let (hold, client) = (holds.pop().unwrap(), &client);
            async move { client.hold(&hold, None).await.map(drop).map_err(std::io::Error::other) }
        };
        assert_eq!(client.prune(Duration::ZERO).archive_with(place).await.unwrap().pruned, 0);
        assert_eq!(client.result::<String>("r").await.unwrap(), "held!held");
    }

    async fn pruning_archives_first_and_leaves_an_id_that_cannot_start_again(db: Db) {
        let worker = hire(db.store().await).await.unwrap();
        let client = worker.client();
        complete(&client, "r", "canary").await;
        client.start("w", "other").id("open").await.unwrap();
        interrupted(&client, "open", Reason::ApprovalRequired).await;
        let failed = client.prune(Duration::ZERO).archive_with(async |_| Err(std::io::Error::other("the disk is full"))).await;
        assert_contains(failed.unwrap_err(), "were not deleted: the disk is full");
        seal(&db).await;
        complete(&client, "unsealed", "other").await;
        let prune = async |age| db.cli(&["prune", "--older-than", age, "--archive", "old/runs", "--workflow", "w", "--yes", "--json"]).await.exits(0).json();
        assert_eq!(prune("1h").await["pruned"], 0);
        let pruned = prune("0s").await;
        assert_eq!((&pruned["pruned"], &pruned["reasons"][0]["id"]), (&1.into(), &"unsealed".into()));
        assert_eq!(prune("0s").await["pruned"], 0);

        let archive = std::fs::read_dir(db.path("old/runs")).unwrap().next().unwrap().unwrap().path();
        assert_contains(std::fs::read_to_string(&archive).unwrap(), "canary!canary");
        assert_eq!(verdicts(&db, archive.to_str().unwrap(), &VERIFY[2..]).await, [true; 2]);
        assert_eq!(db.cli(&VERIFY).await.exits(0).json()["pruned"], 1);
        assert_contains(db.cli(&["show", "r"]).await.exits(0).stdout, "completed (pruned)");
        assert_contains(client.start("w", "canary").id("r").await.unwrap_err(), "has been pruned");
        assert!(matches!(client.signal("r", "go", &1).await, Err(ClientError::Ended { .. })));
        db.cli(&["export", "r", "--out", "stub", "--seal-key", "key"]).await.exits(0);
        assert_eq!(verdicts(&db, "stub", &VERIFY[4..]).await, [true; 2]);

        // Its children can still be found, and its parent's pruning keeps nothing from going on.
        let erased = client.erase(Scope::Run("r".into())).await.unwrap();
        assert_eq!((erased.erased.len(), &*erased.archived[0], db.contains("canary").await), (2, "r", false));
        db.cli(&["prune", "--older-than", "0s", "--archive", "old", "--yes", "--seal-key", "key"]).await.exits(0);
        answer(&client, "open", "other").await;
        db.cli(&VERIFY).await.exits(0);

        let named = db.cli(&["erase", "--subject", "nobody", "--yes"]).await.exits(1);
        assert_contains(named.stdout, "No run has that subject");
        assert_contains(db.cli(&["evidence"]).await.exits(0).stderr, "have been pruned");
        db.cli(&["export", "open", "--out", archive.to_str().unwrap()]).await.refuses(1, "not an earlier export");

        // A run that is only made to look pruned is missing.
        db.sql("update @run set removed = 'pruned' where id = 'open'").await.unwrap();
        db.sql("delete from @log where run = (select key from @run where id = 'open')").await.unwrap();
        assert_eq!(db.cli(&VERIFY).await.exits(1).json()["problems"][0]["problem"], "event 1 is missing");
    }

    async fn rebuilding_mends_times_and_refuses_a_log_that_was_cut_short(db: Db) {
        let worker = hire(db.store().await).await.unwrap();
        let client = worker.client();
        complete(&client, "r", "text").await;
        worker.drain().await.unwrap();
        for edit in ["updated = 0", "created = created + 86400000"] {
            db.sql(&format!("update @run set {edit} where id = 'r'")).await.unwrap();
            assert_contains(&client.verify(Some("r")).await.unwrap().problems[0].problem, "other times");
            client.rebuild("r").await.unwrap();
            assert_verifies(&client).await;
        }
        seal(&db).await;
        db.unlock_log().await;
        db.sql("delete from @log where (run, seq) = (select key, tail from @run where id = 'r')").await.unwrap();
        assert_contains(client.rebuild("r").await.unwrap_err(), "is missing");
        db.sql("update @run set tail = 1 where id = 'r'").await.unwrap();
        assert_contains(client.rebuild("r").await.unwrap_err(), "was sealed");
    }

    async fn encrypted_payloads_are_nowhere_in_the_clear_and_the_chain_verifies_without_the_key(db: Db) {
        db.cli(&["key", "create", "encryption", "old"]).await.exits(0);
        let key: EncryptionKey = std::fs::read_to_string(db.path("old")).unwrap().parse().unwrap();
        let plain = hire(db.store().await).await.unwrap();
        plain.client().start("w", "earlier").id("mixed").await.unwrap();
        interrupted(&plain.client(), "mixed", Reason::ApprovalRequired).await;
        db.cli(&["migrate", "--encryption-key", "old"]).await.refuses(1, "while workers without the key are live");
        plain.drain().await.unwrap();

        let worker = hire(Encrypted::open(db.store().await, vec![key]).await.unwrap()).await.unwrap();
        let client = worker.client();
        answer(&client, "mixed", "canary").await;
        complete(&client, "r", "canary").await;
        client.start("w", "canary").id("open").await.unwrap();
        assert_eq!(request(&client).await.title.unwrap(), "canary");
        until_status(&client, "open", Status::Interrupted).await;
        assert_eq!((client.signal("r", "go", &"canary").id("s").await.unwrap(), progress(&client, "r").await), (false, 1));
        client.rebuild("open").await.unwrap();
        assert!(!db.contains("canary").await);
        assert_verifies(&client).await;

        seal(&db).await;
        assert_contains(&db.cli(&VERIFY).await.exits(0).json()["unproved"], "had encrypted payloads and no key");
        assert_contains(hire(db.store().await).await.err().unwrap(), "this process has no key");
        for command in [&["start", "w", "--input", "\"canary\""][..], &["signal", "open", "go", "--payload", "\"canary\""], &["show", "r"], &["approvals"], &["wait", "r"]] {
            db.cli(command).await.refuses(1, "--encryption-key");
        }
        db.cli(&["prune", "--older-than", "0s", "--archive", "archive", "--yes"]).await.refuses(1, "--encryption-key");
        for (flags, has_payloads) in [(&[][..], false), (&["--encryption-key", "old"], true)] {
            db.cli(&[&["export", "r", "mixed", "--out", "bundle"], flags].concat()).await.exits(0);
            assert_eq!(std::fs::read_to_string(db.path("bundle")).unwrap().contains("canary"), has_payloads);
            assert_eq!(verdicts(&db, "bundle", &VERIFY[2..]).await, [true; 2]);
        }
        db.cli(&["erase", "mixed", "--yes"]).await.exits(0);
        assert!(!db.contains("earlier").await);

        db.unlock_log().await;
        db.sql("update @log set payloads = substr(payloads, 1, length(payloads) - 1) where seq = 1 and run = (select key from @run where id = 'r')").await.unwrap();
        assert_eq!(client.verify(Some("r")).await.unwrap().problems[0].problem, "event 1 cannot be decoded");
    }

    async fn after_a_rotation_the_old_key_opens_nothing_and_its_worker_leaves_runs_alone(db: Db) {
        let keys = [EncryptionKey::generate(), EncryptionKey::generate()];
        let (stale, store) = (Encrypted::open(db.store().await, keys[..1].into()).await.unwrap(), db.store().await);
        let worker = hire(Arc::clone(&stale)).await.unwrap();
        complete(&worker.client(), "before", "canary").await;
        ["old", "new"].iter().zip(&keys).for_each(|(name, key)| std::fs::write(db.path(name), key.reveal()).unwrap());
        db.cli(&["key", "rotate", "--encryption-key", "new"]).await.refuses(1, &format!("encrypted under key {}", keys[0].id()));
        db.cli(&["key", "rotate", "--encryption-key", "new,old"]).await.exits(0);
        db.cli(&["show", "before", "--encryption-key", "old"]).await.refuses(1, &keys[1].id());
        assert!(!db.cli(&["runs", "--encryption-key", &keys[1].reveal()]).await.refuses(2, "not the key itself").stderr.contains("wpk_"));

        let claim = waypost::store::Claim { worker: waypost::log::WorkerId(0), workflows: &[], wanted: waypost::store::Wanted::Due(0..1), limit: 1 };
        until(async || stale.claim(&claim).await.is_err_and(|error| error.to_string().contains(&keys[1].id()))).await;
        let current = Encrypted::open(store, keys[1..].into()).await.unwrap();
        let client = Client::new(Arc::clone(&current));
        client.start("w", "canary").id("after").await.unwrap();
        assert_eq!(client.result::<String>("before").await.unwrap(), "canary!canary");
        let _worker = hire(current).await.unwrap();
        answer(&client, "after", "canary").await;
        assert!(worker.monitor().vitals().ended.iter().map(|(_, runs)| runs).sum::<u64>() == 3 && !db.contains("canary").await);
    }
}
