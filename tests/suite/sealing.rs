//! Seals, against someone who owns the database.

use std::sync::Arc;

use sha2::{Digest, Sha256};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use waypost::store::{Leaves, Part, RunKey};
use waypost::{Anchor, Approval, Client, Decision, Registry, Result, Run, SealKey, Sealer, Status, Worker};

use crate::support::*;

async fn approved(run: &Run<World>, amount: u64) -> Result<u64> {
    run.step("quote", &amount, echo).await?;
    let paid = run.step("pay", &amount, echo).approval(Approval::by("finance")).await?;
    Ok(run.step("notify", &paid, echo).await?)
}

async fn hire(db: &Db) -> Worker {
    db.worker(Registry::new(World::default()).workflow("w", approved)).await
}

async fn finish(client: &Client, id: &str, amount: u64) {
    client.start("w", &amount).id(id).await.unwrap();
    person(client, "honest", &["finance"])
        .await
        .decide(request(client).await.id, Decision::Approve)
        .await
        .unwrap();
    until_status(client, id, Status::Completed).await;
}

/// Runs `kept` and `r` have ended, and `open` awaits approval. The keys and the checkpoint are in files.
async fn sealed(db: &Db) -> Client {
    let worker = hire(db).await;
    finish(&worker.client(), "kept", 1).await;
    finish(&worker.client(), "r", 1111).await;
    worker.client().start("w", &2).id("open").await.unwrap();
    worker.client().wait("open").await.unwrap();
    worker.drain().await.unwrap();
    db.cli(&["key", "create", "seal", "key"]).await.exits(0);
    db.cli(&["seal", "--seal-key", "key", "--checkpoint-file", "kept"]).await.exits(0);
    db.client().await
}

const VERIFY: [&str; 6] = ["verify", "--json", "--checkpoint", "kept", "--public-key", "key.pub"];

async fn as_superuser(db: &Db, sql: &str) {
    let mut superuser = PgConnection::connect(&Db::server()).await.unwrap();
    let sql = format!(
        "set session_replication_role = replica; {}",
        sql.replace('@', &format!("{}.", db.schema.as_ref().unwrap()))
    );
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut superuser).await.unwrap();
}

/// Makes run `r`'s hashes and marks fit its rows again, from the format's description.
async fn recompute_chain(db: &Db) -> String {
    fn field<'a>(bytes: &mut &'a [u8]) -> &'a [u8] {
        let digits = bytes.iter().position(|byte| *byte < 128).unwrap() + 1;
        let length = bytes
            .split_off(..digits)
            .unwrap()
            .iter()
            .rev()
            .fold(0, |length, byte| length << 7 | usize::from(byte & 127));
        bytes.split_off(..length).unwrap()
    }
    let run = db.store().await.load(&["r".into()], Part::ALL).await.unwrap().remove(0);
    let (mut hash, mut sql) = (Sha256::digest(b"waypost log 1\0r"), String::new());
    for commit in run.commits {
        let (mut forged, mut headers, (salt, mut payloads)) =
            (commit.headers.clone(), &commit.headers[1..], commit.payloads.split_at(16));
        for seq in commit.seq.. {
            let Some(has_payload) = payloads.split_off_first() else { break };
            let digest = (*has_payload == 1)
                .then(|| Sha256::digest([salt, &seq.to_be_bytes(), field(&mut payloads)].concat()));
            hash = Sha256::digest([&hash[..], &digest.unwrap_or_default(), field(&mut headers)].concat());
            forged[commit.headers.len() - headers.len()..][..2].copy_from_slice(&hash[..2]);
            headers = &headers[2..];
        }
        let [headers, hash] = [hex::encode(forged), hex::encode(hash)];
        sql += &format!(
            "update @log set headers = '\\x{headers}', hash = '\\x{hash}' where run = 2 and seq = {};",
            commit.seq
        );
    }
    sql
}

fn replace(table: &str, column: &str, old: &str, new: &str) -> String {
    let [old, new] = [old, new].map(hex::encode);
    format!(
        "update @{table} set {column} = decode(replace(encode({column}, 'hex'), '{old}', '{new}'), 'hex') where run = 2;"
    )
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn each_edit_by_a_superuser_is_caught_against_the_kept_checkpoint() {
    let payload = replace("log", "payloads", "1111", "9999") + &replace("request", "payload", "1111", "9999");
    let approver = replace("log", "headers", "honest", "forged")
        + &replace("inbox", "header", "honest", "forged")
        + "update @inbox set actor = 'forged', id = replace(id, 'honest', 'forged') where run = 2;";
    let swap = "update @log l set headers = o.headers, payloads = o.payloads, hash = o.hash from @log o
                where l.run = 2 and o.run = 2 and l.seq + o.seq = 5 and l.seq in (1, 4);";
    let last = "(select max(seq) from @log where run = 2)";
    let cut = format!(
        "delete from @log where run = 2 and seq = {last}; update @run set status = 'queued', due = 0, tail = 1 where key = 2;"
    );
    let delete = ["log", "inbox", "request", "tag"]
        .map(|table| format!("delete from @{table} where run = 2;"))
        .concat()
        + "delete from @run where key = 2;";
    for (edit, recomputes, id, problem) in [
        (payload, false, "r", "event 1 does not match its hash"),
        (approver.clone(), false, "r", "does not match its hash"),
        (swap.into(), false, "r", "event 1 does not match its hash"),
        (cut, false, "r", "is missing: the log was sealed at"),
        (approver.clone(), true, "r", "is not the one that was sealed"),
        (
            replace("log", "headers", "\u{1}\0\u{1}\u{7}finance", "\u{1}\0\u{1}\u{7}janitor"),
            true,
            "r",
            "is not possible there",
        ),
        (
            approver
                + "update @leaf set run = 99 where run = 2; update @tag set tag = 'actor forged' where run = 2 and tag = 'actor honest';",
            true,
            "r",
            "its seal has been filed under another run",
        ),
        (delete.clone(), false, "r", "it has been deleted"),
        (delete.clone() + "delete from @leaf where run = 2;", false, "(the seals)", "is missing"),
        (delete + "delete from @leaf; delete from @sealing;", false, "(the seals)", "its seals were deleted"),
        (
            "delete from @admin_log where seq = 2;".into(),
            false,
            "(the administrative log)",
            "event 2 is missing",
        ),
        (
            "update @inbox set actor = 'forged' where run = 2;".into(),
            false,
            "r",
            "another decision or decider",
        ),
        (replace("inbox", "header", "honest", "forged"), false, "r", "message 1 of its inbox"),
    ] {
        let db = Db::postgres();
        sealed(&db).await;
        as_superuser(&db, &edit).await;
        if recomputes {
            as_superuser(&db, &recompute_chain(&db).await).await;
        }
        let found = db.cli(&VERIFY).await.exits(1).json();
        assert_eq!(
            (&found["problems"][0]["id"], &found["problems"][1]),
            (&id.into(), &serde_json::Value::Null),
            "{edit}: {found}"
        );
        assert_contains(&found["problems"][0]["problem"], problem);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_history_sealed_again_from_scratch_fails_with_either_key() {
    let db = Db::postgres();
    sealed(&db).await;
    as_superuser(&db, "delete from @leaf; delete from @sealing; delete from @unsealed;").await;
    db.cli(&["seal", "--seal-key", "key", "--checkpoint-file", "kept"])
        .await
        .refuses(1, "does not continue the earlier checkpoint");
    db.cli(&["seal", "--seal-key", "key"]).await.exits(0);
    assert_contains(&db.cli(&VERIFY).await.exits(1).stdout, "does not continue the one that was given");

    db.cli(&["key", "create", "seal", "theirs"]).await.exits(0);
    db.cli(&["seal", "--seal-key", "theirs"]).await.refuses(1, "signed by another key");
    as_superuser(&db, "delete from @leaf; delete from @sealing;").await;
    db.cli(&["seal", "--seal-key", "theirs"]).await.exits(0);
    assert_contains(&db.cli(&VERIFY).await.exits(1).stdout, "not signed by that public key");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_late_commit_is_sealed_once_and_a_rollback_stalls_nothing() {
    let db = Db::postgres();
    let (store, key) = (db.store().await, SealKey::generate("test").unwrap());
    let mut sealer = Sealer::new(Client::new(Arc::clone(&store)), key.clone());
    sealer.seal().await.unwrap();
    // With one connection, on which a transaction is open, whatever the store writes waits uncommitted.
    let in_transaction = async |id: &str| {
        let pool =
            sqlx::postgres::PgPoolOptions::new().max_connections(1).connect(&Db::server()).await.unwrap();
        let held =
            waypost::Postgres::from_pool(pool.clone(), db.schema.as_ref().unwrap(), waypost::Schema::Expect)
                .await
                .unwrap();
        sqlx::query("begin").execute(&pool).await.unwrap();
        Client::new(held).start("w", &1).id(id).await.unwrap();
        pool
    };
    let (first, third) = (in_transaction("t1").await, in_transaction("t3").await);
    let client = Client::new(Arc::clone(&store));
    client.start("w", &1).id("t2").await.unwrap();
    assert_eq!(soon(sealer.seal()).await.unwrap().size(), 1);
    sqlx::query("commit").execute(&first).await.unwrap();
    assert_eq!(soon(sealer.seal()).await.unwrap().size(), 2);
    sqlx::query("rollback").execute(&third).await.unwrap();
    let checkpoint = sealer.seal().await.unwrap();

    let leaves = store.vault().unwrap().leaves(Leaves::Between(0..9)).await.unwrap();
    assert_eq!(Vec::from_iter(leaves.iter().map(|leaf| leaf.run)), [RunKey(3), RunKey(1)]);
    let found = client
        .verify(None)
        .anchor(Anchor { key: key.public_key().clone(), checkpoint: Some(checkpoint) })
        .await
        .unwrap();
    assert_eq!(
        (
            found.ok,
            found.sealed,
            found.unproved.len(),
            client.sealing().await.unwrap().unwrap().waiting_since
        ),
        (true, 2, 0, None)
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_dump_restores_to_a_database_that_verifies_and_goes_on() {
    let db = Db::postgres();
    sealed(&db).await;
    std::fs::write(db.path("dump.sql"), db.contents().await).unwrap();
    db.sql(&format!("drop schema {} cascade", db.schema.as_ref().unwrap())).await.unwrap();
    let mut restore = tokio::process::Command::new("psql");
    Output::of(
        restore.args(["--quiet", "--set=ON_ERROR_STOP=1", &Db::server(), "--file"]).arg(db.path("dump.sql")),
    )
    .await
    .exits(0);
    assert_eq!(db.cli(&VERIFY).await.exits(0).json()["unproved"], serde_json::json!([]));

    db.cli(&["restored", "--nothing-lost"]).await.exits(0);
    let worker = hire(&db).await;
    person(&worker.client(), "later", &["finance"])
        .await
        .decide(request(&worker.client()).await.id, Decision::Approve)
        .await
        .unwrap();
    until_status(&worker.client(), "open", Status::Completed).await;
    db.cli(&["seal", "--seal-key", "key", "--checkpoint-file", "kept"]).await.exits(0);
    db.cli(&VERIFY).await.exits(0);
}

on_both_stores! {
    async fn verify_says_what_it_could_not_prove(db: Db) {
        db.cli(&["start", "other", "--input", "1"]).await.exits(0);
        assert_contains(db.cli(&["verify"]).await.exits(0).stdout, "Not proved: nothing is sealed");
        assert_contains(db.cli(&["doctor"]).await.stdout, "nothing is sealing");
        let client = sealed(&db).await;
        let found = db.cli(&VERIFY).await.exits(0).json();
        assert_eq!((&found["sealed"], &found["unproved"]), (&found["events"], &serde_json::json!([])));
        client.start("w", &1).await.unwrap();
        let report = db.cli(&["verify"]).await.exits(0).stdout;
        assert_contains(&report, "no public key and checkpoint kept elsewhere");
        assert_contains(&report, "no checkpoint covers 1 event yet");
        db.cli(&["verify", "--public-key", "key"]).await.refuses(1, "a private one, which must stay secret");
        db.cli(&["key", "create", "seal", "key"]).await.refuses(1, "exists");
        assert!(!db.contains(std::fs::read_to_string(db.path("key")).unwrap().splitn(5, '+').last().unwrap().trim()).await);

        // A new key, which names the old.
        db.cli(&["key", "create", "seal", "new"]).await.exits(0);
        let read = |name| std::fs::read_to_string(db.path(name)).unwrap();
        std::fs::write(db.path("new"), read("new") + &read("key.pub")).unwrap();
        std::fs::write(db.path("key.pub"), format!("\u{feff}{}{}", read("new.pub"), read("key.pub")).replace('\n', "\r\n")).unwrap();
        db.cli(&["seal", "--seal-key", "new"]).await.exits(0);
        assert_eq!(db.cli(&VERIFY).await.exits(0).json()["unproved"], serde_json::json!([]));
    }

    async fn two_workers_seal_one_log_while_they_work(db: Db) {
        db.cli(&["key", "create", "seal", "key"]).await.exits(0);
        let flags = ["--seal-key", "key", "--seal-interval", "10ms", "--checkpoint-file", "kept"];
        let (client, _workers) = (db.client().await, [db.demo_worker("10s", &flags), db.demo_worker("10s", &flags[..4])]);
        for amount in 0..40 {
            let order = serde_json::json!({"payee": "Example Ltd", "amount": amount});
            client.start("payout", &order).id(amount).await.unwrap();
        }
        for id in 0..40 {
            until_status(&client, &id.to_string(), Status::Completed).await;
            assert_verifies(&client).await;
        }
        until(async || db.path("kept").exists() && db.cli(&VERIFY).await.exits(0).json()["unproved"] == serde_json::json!([])).await;
    }

    async fn derived_tables_are_checked_and_rebuilt(db: Db) {
        let client = sealed(&db).await;
        let (approver, asked) = (person(&client, "approver", &["finance"]).await, request(&client).await);
        for (edit, id, problem) in [
            ("update @request set payload = (select payload from @request where run = 2) where open", "open", "is not listed as its log has it"),
            ("update @request set open = false", "open", "is not listed"),
            ("update @request set open = true where run = 2", "r", "is not listed"),
            ("delete from @audience", "open", "is not listed"),
            ("delete from @request where run = 2", "r", "is not listed"),
            ("delete from @tag where run = 2", "r", "its tags"),
            ("update @run set status = 'completed', reason = null where id = 'open'", "open", "its row says completed"),
            ("update @run set workflow = 'x', tail = 1 where id = 'r'", "r", "another workflow"),
            ("update @run set removed = 'pruned' where id = 'r'", "r", "erased or pruned"),
        ] {
            db.sql(edit).await.unwrap();
            let found = client.verify(None).await.unwrap().problems;
            assert_eq!(Vec::from_iter(found.iter().map(|flaw| &*flaw.id)), [id], "{edit}");
            assert_contains(&found[0].problem, problem);
            db.cli(&["rebuild", id]).await.exits(0);
            assert_verifies(&client).await;
        }
        assert_eq!(client.result::<u64>("r").await.unwrap(), 1111);
        let listed = approver.approvals_page(None, true, None, 9).await.unwrap().items;
        assert_eq!((listed.len(), &listed[0].input, listed[0].id), (1, &asked.input, asked.id));
    }
}
