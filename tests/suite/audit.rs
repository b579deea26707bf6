//! What is stored: exact, protected, and checkable.

use serde::{Deserialize, Serialize};
use waypost::{Approval, Decision, Error, Json, Need, Reason, Registry, Result, Ruling, Run, Status, Step};

use crate::support::*;

const AWKWARD: &str = r#"{"z":18446744073709551615,"nul":"a\u0000b","text":"\\u0000","big":-170141183460469231731687303715884105728,"f":245.44444444444446}"#;
const WORDS: &str = "a\0b \\u0000 18446744073709551615";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Typed {
    z: u64,
    nul: String,
    text: String,
    big: i128,
    f: f64,
}

/// Passes its input through every kind of payload. It parks between them, so each is also replayed.
async fn every_path(run: &Run<World>, input: Json) -> Result<Vec<Json>> {
    let typed = run.step("typed", &input.decode::<Typed>()?, echo).await?;
    let failed = run.step("fails", &(), async |_, ()| Err::<(), _>(Error::fatal(WORDS))).await;
    run.evidence("note", WORDS, &input).await;
    let approved = run.step("gated", &input, echo).approval(Approval::plain()).await?;
    let ruled: Json = run.step("doubt", &(), async |_: Step<World>, ()| Err(Error::unknown(WORDS))).await?;
    assert_eq!(failed.unwrap_err().to_string(), format!("fails#1 failed: {WORDS}"));
    Ok(vec![Json::encode(&typed)?, approved, ruled, run.recv("go").await, input])
}

async fn finished_run(db: &Db) -> waypost::Client {
    let workflow =
        async |run: &Run<World>, n: u64| Ok(run.step("a", &run.step("b", &n, echo).await?, echo).await?);
    let worker = db.worker(Registry::new(World::default()).workflow("w", workflow)).await;
    worker.client().start("w", &7).id("r").await.unwrap().result().await.unwrap();
    worker.drain().await.unwrap();
    db.client().await
}

on_both_stores! {
    async fn awkward_values_are_exact_live_replayed_and_printed(db: Db) {
        let worker = db.worker(Registry::new(World::default()).workflow("w", every_path)).await;
        let client = worker.client();
        db.cli(&["start", "w", "--id", "r", "--input", AWKWARD]).await.exits(0);
        let needs = interrupted(&client, "r", Reason::ApprovalRequired).await.needs;
        let Need::Decision { request, .. } = &needs[0] else { panic!("{needs:?}") };
        for args in [&["approvals"][..], &["approvals", "--json"], &["show", "r"], &["show", "r", "--json"]] {
            assert_contains(db.cli(args).await.stdout, AWKWARD);
        }
        client.decide(request, Decision::Approve).comment(WORDS).await.unwrap();
        assert_eq!(interrupted(&client, "r", Reason::RecoveryRequiresHitl).await.error.unwrap(), WORDS);
        client.resolve("r", Ruling::Done).result(&Json::parse(AWKWARD).unwrap()).comment(WORDS).await.unwrap();
        until_status(&client, "r", Status::Waiting).await;
        db.cli(&["signal", "r", "go", "--payload", AWKWARD]).await.exits(0);

        let output = client.result::<Vec<Json>>("r").await.unwrap();
        assert_eq!(output.iter().map(Json::as_str).collect::<Vec<_>>(), [AWKWARD; 5]);
        let log = db.cli(&["log", "r", "--json"]).await.stdout;
        assert_eq!((log.matches(AWKWARD).count(), log.matches(&serde_json::to_string(WORDS).unwrap()).count()), (14, 5));
        assert_verifies(&client).await;
    }

    async fn the_database_refuses_to_change_events(db: Db) {
        let client = finished_run(&db).await;
        for edit in ["update @log set seq = seq", "delete from @log"] {
            assert_contains(db.sql(edit).await.unwrap_err(), "append-only");
        }
        assert_verifies(&client).await;
    }

    async fn verify_names_the_run_and_the_first_bad_event(db: Db) {
        for (edit, problem) in [
            ("update @log set payloads = (select payloads from @log where seq = 6) where seq = 4", "event 4 does not match its hash"),
            ("delete from @log where seq = 4", "event 4 is missing"),
            ("delete from @log where seq = 6", "event 6 is missing"),
            ("update @run set status = 'failed'", "its row says failed"),
            ("update @run set workflow = 'other'", "another workflow"),
            ("update @run set id = 'r2'", "event 1 does not match its hash"),
        ] {
            let db = db.sibling();
            finished_run(&db).await;
            db.unlock_log().await;
            db.sql(edit).await.unwrap();
            let found = db.cli(&["verify", "--json"]).await.exits(1).json();
            assert_eq!(found["ok"], false);
            assert_contains(&found["problems"][0]["id"], "r");
            assert_contains(&found["problems"][0]["problem"], problem);
        }
    }

    async fn a_newer_schema_is_refused_by_name(db: Db) {
        db.store().await;
        let table = if db.schema.is_some() { "@waypost_version" } else { "@version" };
        db.sql(&format!("insert into {table} (number) values (99)")).await.unwrap();
        for command in ["runs", "migrate"] {
            db.cli(&[command]).await.refuses(1, "schema version 99");
        }
    }
}
