//! Runs, signals and steps that commit together with the application's own data.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use waypost::log::Kind;
use waypost::store::StoreError;
use waypost::{ClientError, Error, Registry, Result, Retry, Run, Status, Step, Tx, Worker};

use crate::crashes::{at_each_moment, doomed, doomed_worker};
use crate::support::*;

const WORKER: &str = "transactions::worker_process";

/// The schema, the account and the amount.
type Entry = (String, i64, i64);

async fn book(step: Step<World>, mut tx: Tx<PgConnection>, (schema, account, amount): Entry) -> Result<i64> {
    let update = format!(
        "update {schema}.account set balance = balance + $2, entries = entries + 1 where id = $1 returning balance"
    );
    let balance =
        sqlx::query_scalar(AssertSqlSafe(update)).bind(account).bind(amount).fetch_one(&mut *tx).await?;
    match amount {
        0 => gated(step, balance).await,
        _ if balance < 0 => Err(Error::fatal("overdrawn")),
        _ => Ok(balance),
    }
}

async fn transfer(run: &Run<World>, (schema, from, to, amount): (String, i64, i64, i64)) -> Result<()> {
    let quick = Retry::attempts(100).backoff(Duration::from_millis(1), Duration::from_millis(1));
    run.transaction("debit", &(schema.clone(), from, -amount), book).retry(quick).await?;
    run.transaction("credit", &(schema, to, amount), book).retry(quick).await?;
    Ok(())
}

fn registry(world: &World) -> Registry<World> {
    Registry::new(world.clone()).workflow("transfer", transfer)
}

async fn bank(db: &Db) -> (waypost::Client, String) {
    let client = db.client().await;
    db.sql("create table @account as select id::bigint, 1000::bigint as balance, 0 as entries from generate_series(0, 9) id").await.unwrap();
    (client, db.schema.clone().unwrap())
}

async fn totals(db: &Db) -> String {
    db.sql("select sum(balance) || ' in ' || sum(entries) from @account").await.unwrap().remove(0)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "not a test: the body of worker processes"]
async fn worker_process() {
    doomed(registry(&World::default())).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_transfer_is_booked_once_whenever_its_worker_dies() {
    soon(at_each_moment(&Db::postgres(), WORKER, async |db| {
        let (client, schema) = bank(db).await;
        client.start("transfer", &(schema, 0, 1, 5)).await.unwrap().result().await.unwrap();
        assert_eq!(totals(db).await, "10000 in 2");
        assert_verifies(&client).await;
    }))
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn transfers_keep_their_total_under_repeated_kills() {
    let db = Db::postgres();
    let (client, schema) = bank(&db).await;
    for round in 0..5 {
        let worker = doomed_worker(&db, WORKER, usize::MAX);
        let before = totals(&db).await;
        for number in round * 40..round * 40 + 40 {
            client
                .start("transfer", &(&schema, number % 10, number * 7 % 9, 1 + number % 5))
                .id(number)
                .await
                .unwrap();
        }
        until(async || totals(&db).await != before).await;
        worker.kill().await;
    }
    let _worker = doomed_worker(&db, WORKER, usize::MAX);
    for number in 0..200 {
        soon(client.result::<()>(&number.to_string())).await.unwrap();
    }
    assert_eq!(totals(&db).await, "10000 in 400");
    assert_verifies(&client).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_commit_whose_answer_is_lost_is_looked_up_and_a_fatal_error_rolls_back() {
    let (db, moments) = (Db::postgres(), Arc::new(AtomicUsize::new(0)));
    let (client, schema) = bank(&db).await;
    // The first commit is lost on its way there, and every other's answer on its way back.
    let store = Tap::on(db.store().await, move |moment| {
        let is_lost = matches!(moment, Moment::AfterCommit)
            || (matches!(moment, Moment::BeforeCommit) && moments.fetch_add(1, Ordering::SeqCst) == 0);
        async move { if is_lost { Err(StoreError::Unreachable("cut".into())) } else { Ok(()) } }
    });
    let worker = Worker::builder(store, registry(&World::default())).start().await.unwrap();
    soon(worker.client().start("transfer", &(&schema, 0, 1, 5)).id("r").await.unwrap().result())
        .await
        .unwrap();
    assert_eq!(count_events(&client, "r", |kind| matches!(kind, Kind::AttemptStarted { .. })).await, 3);
    assert_contains(
        worker.client().start("transfer", &(&schema, 0, 1, 5000)).await.unwrap().result().await.unwrap_err(),
        "overdrawn",
    );
    assert_eq!(totals(&db).await, "10000 in 2");
    assert_verifies(&client).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_worker_that_lost_its_lease_cannot_commit_and_a_cancel_leaves_no_doubt() {
    let (db, world) = (Db::postgres(), World::default());
    let (client, schema) = bank(&db).await;
    let old = db.worker(registry(&world)).await;
    old.client().start("transfer", &(&schema, 0, 1, 0)).id("r").await.unwrap();
    world.called("debit", 1).await;
    db.sql("delete from @worker").await.unwrap();
    client.cancel("r").await.unwrap();
    db.store().await.leases().reap(ALL_ALONG).await.unwrap();
    world.open_gate();
    let _new = db.worker(registry(&world)).await;
    until_status(&client, "r", Status::Cancelled).await;
    old.drain().await.unwrap();
    assert_eq!(totals(&db).await, "10000 in 0");
    assert_verifies(&client).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_statement_is_stopped_when_its_step_times_out() {
    let db = Db::postgres();
    let slow = async |run: &Run, (): ()| {
        let sleep = async |_: Step, mut tx: Tx<PgConnection>, (): ()| {
            Ok(sqlx::query("select pg_sleep(1000)").execute(&mut *tx).await.map(drop)?)
        };
        Ok(run
            .transaction("slow", &(), sleep)
            .timeout(Duration::from_millis(300))
            .retry(Retry::attempts(1).then_fail())
            .await?)
    };
    let worker = db.worker(Registry::new(()).workflow("w", slow)).await;
    assert_contains(
        worker.client().start("w", &()).await.unwrap().result().await.unwrap_err(),
        "used up its attempts",
    );
    let active =
        "select query from pg_stat_activity where state = 'active' and query = 'select pg_sleep(1000)'";
    until(async || db.sql(active).await.unwrap().is_empty()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_start_and_a_signal_exist_exactly_if_their_transaction_commits() {
    let db = Db::postgres();
    let worker = db
        .worker(
            Registry::new(()).workflow("w", async |run: &Run, n: u64| Ok(n + run.recv::<u64>("go").await)),
        )
        .await;
    let (client, mut connection) = (worker.client(), PgConnection::connect(&Db::server()).await.unwrap());
    for (number, commits) in [(1, false), (2, true)] {
        let mut tx = connection.begin().await.unwrap();
        assert!(client.start("w", &number).id("r").within(&mut *tx).await.unwrap().created());
        assert!(client.signal("r", "go", &number).within(&mut *tx).await.unwrap());
        assert!(matches!(client.show("r").await, Err(ClientError::UnknownRun { .. })));
        if commits { tx.commit().await } else { tx.rollback().await }.unwrap();
    }
    assert_eq!(soon(client.result::<u64>("r")).await.unwrap(), 4);
    assert!(!client.start("w", &2).id("r").within(&mut connection).await.unwrap().created());
    let sqlite = Db::sqlite();
    assert_contains(
        sqlite.client().await.start("w", &1).within(&mut connection).await.unwrap_err(),
        "needs Postgres",
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_order_example_ships_or_puts_everything_back() {
    let mut db = Db::postgres();
    db.store().await;
    db.url += &format!("&options=-csearch_path%3D{}", db.schema.as_ref().unwrap());
    db.sql("create table @stock as select * from (values ('lamp', 3), ('piano', 1)) s (item, count)")
        .await
        .unwrap();
    let _worker = Process(
        db.example("order", &["worker"])
            .stdout(std::process::Stdio::null())
            .env("RUST_LOG", "error")
            .spawn()
            .unwrap(),
    );
    for (id, items, code) in [("1", "lamp", 0), ("2", "piano", 1), ("3", "sofa", 1)] {
        db.cli(&[
            "start",
            "order",
            "--id",
            id,
            "--input",
            &format!(r#"{{"items": ["lamp", "{items}"], "cents": 1}}"#),
        ])
        .await
        .exits(0);
        soon(db.cli(&["wait", id])).await.exits(code);
    }
    assert_eq!(db.sql("select item || count from @stock order by 1").await.unwrap(), ["lamp1", "piano1"]);
    assert_contains(db.cli(&["plan", "2"]).await.stdout, "undo.charge");
}
