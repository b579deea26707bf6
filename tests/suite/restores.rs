//! Postgres servers of the tests' own, which go down or go back in time.

use std::time::Duration;

use waypost::log::Kind;
use waypost::{
    Client, ClientError, Found, Json, Need, Reason, Registry, Result, Ruling, Run, Status, Step, Worker,
};
use waypost_faults::{Cluster, Proxy};

use crate::support::*;

async fn cluster() -> Cluster {
    Cluster::create(&std::env::temp_dir()).await.unwrap()
}

async fn payout(run: &Run<World>, (): ()) -> Result<()> {
    run.recv::<()>("go").await;
    run.step("reserve", &(), echo).idempotent().await?;
    run.step("pay", &(), echo).await?;
    run.step("tip", &(), echo).await?;
    Ok(run.step("thank", &(), echo).await?)
}

async fn worker(db: &Db, world: &World) -> Worker {
    db.builder(Registry::new(world.clone()).workflow("w", payout))
        .await
        .lease(Duration::from_secs(2))
        .start()
        .await
        .unwrap()
}

async fn parked(client: &Client, id: &str) {
    client.start("w", &()).id(id).await.unwrap();
    until_status(client, id, Status::Waiting).await;
}

async fn finish(client: &Client, id: &str) {
    client.signal(id, "go", &()).await.unwrap();
    client.result::<()>(id).await.unwrap();
}

async fn sign(client: &Client) -> String {
    until(async || client.halts().await.is_ok_and(|halts| !halts.is_empty())).await;
    client.halts().await.unwrap()[0].rewound.as_deref().unwrap().into()
}

async fn rule(client: &Client, id: &str, action: &str, ruling: Ruling) {
    until(async || client.show(id).await.unwrap().run.reason == Some(Reason::RecoveryRequiresHitl)).await;
    let needs = client.show(id).await.unwrap().needs;
    assert!(
        matches!(&needs[..], [Need::Ruling { action: key, error: Some(why), .. }] if key.name() == action && why.contains("the database lost")),
        "{needs:?}"
    );
    let resolve = client.resolve(id, ruling);
    if ruling == Ruling::Done { resolve.result(&()) } else { resolve }.await.unwrap();
}

/// The run `paid` was finished in the time that is lost, and `unpaid` was not.
async fn recovers(db: &Db, client: &Client, world: &World) {
    for id in ["paid", "unpaid"] {
        client.signal(id, "go", &()).await.unwrap();
        interrupted(client, id, Reason::Paused).await;
    }
    // Its first making may be in the lost time, with other idempotency keys.
    parked(client, "again").await;
    client.signal("again", "go", &()).await.unwrap();
    db.cli(&["halt", "--lift"]).await.refuses(1, "`waypost restored` guards against that");
    assert_contains(db.cli(&["doctor"]).await.stdout, "went back in time");
    assert_eq!(db.cli(&["restored", "--json"]).await.exits(0).json()["runs"], 3);
    rule(client, "again", "reserve", Ruling::Fail).await;
    for action in ["pay", "tip", "thank"] {
        rule(client, "paid", action, Ruling::Done).await;
    }
    rule(client, "unpaid", "pay", Ruling::Retry).await;
    for id in ["paid", "unpaid"] {
        client.result::<()>(id).await.unwrap();
    }
    parked(client, "new").await;
    finish(client, "new").await;
    let reserved = world.keys("reserve");
    assert_eq!(["pay", "tip", "thank"].map(|name| world.keys(name).len()), [3; 3]);
    assert_eq!((reserved.len(), reserved.iter().filter(|key| **key == reserved[0]).count()), (4, 2));
    assert_verifies(client).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_live_worker_finds_its_commits_gone_from_a_restored_copy_and_halts() {
    soon(async {
        let (primary, world) = (cluster().await, World::default());
        let proxy = Proxy::to(primary.port).await.unwrap();
        let db = Db::at(&proxy.url());
        let (_worker, client) = (worker(&db, &world).await, db.client().await);
        futures::join!(parked(&client, "paid"), parked(&client, "unpaid"));
        let mut copy = primary.backup(&[], "").await.unwrap();
        finish(&client, "paid").await;
        // This client and the worker have read more of the administrative log than the copy has.
        person(&client, "lost", &[]).await;
        copy.launch().await.unwrap();
        proxy.cut_to(copy.port);
        assert_contains(sign(&client).await, "of run paid was committed, and is gone");
        assert!(client.tokens().await.unwrap().is_empty());
        db.cli(&["restored", "--nothing-lost"]).await.refuses(1, "is gone");
        recovers(&db, &client, &world).await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_new_worker_halts_on_a_loaded_dump_a_point_in_time_or_a_promoted_replica_that_lagged() {
    soon(async {
        let (primary, world) = (cluster().await, World::default());
        let db = Db::at(&primary.url());
        let (first, client) = (worker(&db, &world).await, db.client().await);
        futures::join!(parked(&client, "paid"), parked(&client, "unpaid"));
        first.drain().await.unwrap();
        primary.run("pg_dump", &["-f", "dump", "-d", &primary.url()]).await.unwrap();
        let mut recovered = primary
            .backup(
                &[],
                "recovery_target = immediate\nrecovery_target_action = promote\nrestore_command = false",
            )
            .await
            .unwrap();
        std::fs::write(recovered.data().join("recovery.signal"), "").unwrap();
        let lagging = primary.replica("primary_conninfo = ''").await.unwrap();

        // None of this is going back in time.
        primary.sql("vacuum full freeze waypost.lineage").await.unwrap();
        primary.crash().await.unwrap();
        primary.start().await.unwrap();
        let (second, client) = (worker(&db, &world).await, db.client().await);
        finish(&client, "paid").await;
        second.drain().await.unwrap();

        recovered.launch().await.unwrap();
        until(async || recovered.sql("select pg_is_in_recovery()").await.is_ok_and(|answer| answer == "f"))
            .await;
        lagging.promote().await.unwrap();
        for (cluster, cause) in [(&recovered, "recovered to a point in time"), (&lagging, "not synchronous")]
        {
            let db = Db::at(&cluster.url());
            let (first, client) = (worker(&db, &world).await, db.client().await);
            assert_contains(sign(&client).await, cause);
            first.drain().await.unwrap();
            db.cli(&["restored", "--nothing-lost"]).await.exits(0);
            let _next = worker(&db, &world).await;
            assert_eq!(client.halts().await, Ok(Vec::new()));
        }

        primary.sql("drop schema waypost cascade").await.unwrap();
        primary
            .run("psql", &["-Xq", "-v", "ON_ERROR_STOP=1", "-f", "dump", "-d", &primary.url()])
            .await
            .unwrap();
        let (_worker, client) = (worker(&db, &world).await, db.client().await);
        assert_contains(sign(&client).await, "loaded from a dump");
        recovers(&db, &client, &world).await;
    })
    .await;
}

#[tokio::test]
async fn a_worker_halts_once_on_a_file_that_is_older_than_its_checkpoint() {
    let db = Db::sqlite();
    db.cli(&["key", "create", "seal", "seal.key"]).await.exits(0);
    db.cli(&["start", "w", "--id", "old", "--input", "null"]).await.exits(0);
    db.sql(&format!("vacuum into '{}'", db.path("copy").display())).await.unwrap();
    let sealing = ["--seal-key", "seal.key", "--checkpoint-file", "kept"];
    db.cli(&[&["seal"], &sealing[..]].concat()).await.exits(0);
    let copy = Db::sqlite();
    for (from, to) in [("copy", "test.db"), ("seal.key", "seal.key"), ("kept", "kept")] {
        std::fs::copy(db.path(from), copy.path(to)).unwrap();
    }
    let (worker, client) = (copy.demo_worker("1h", &sealing), copy.client().await);
    assert_contains(sign(&client).await, "does not continue the checkpoint");
    copy.cli(&["restored", "--nothing-lost"]).await.refuses(1, "does not continue the checkpoint");
    client.restored(None).await.unwrap();
    worker.kill().await;
    let _next = copy.demo_worker("1h", &sealing);
    client
        .start("payout", &serde_json::json!({"payee": "x", "amount": 1}))
        .await
        .unwrap()
        .result()
        .await
        .unwrap();
}

on_both_stores! {
    async fn suspicion_passes_to_children_and_new_starts_whose_checks_cannot_answer_it(db: Db) {
        async fn parent(run: &Run<World>, round: u32) -> Result<()> {
            let found = async |_: Step<World>, ()| Ok(Found::Done(()));
            if round == 0 { run.step("checked", &(), echo).check(found).await?; }
            run.child("child", &()).await?;
            if round == 0 { run.continue_as_new(&1) } else { Ok(()) }
        }
        let (world, client) = (World::default(), db.client().await);
        client.start("parent", &0).id("r").await.unwrap();
        assert_eq!(client.restored(Some("a drill")).await, Ok(1));
        let child = async |run: &Run<World>, (): ()| Ok(run.step("reserve", &(), echo).idempotent().check(async |_, ()| Ok(Found::NotDone)).await?);
        let _worker = db.worker(Registry::new(world.clone()).workflow("parent", parent).workflow("child", child)).await;
        for _ in 0..2 {
            let doubts = async || db.sql("select id from @run where reason is not null").await.unwrap();
            until(async || !doubts().await.is_empty()).await;
            assert_contains(client.show(&doubts().await[0]).await.unwrap().error.unwrap(), "another idempotency key");
            rule(&client, &doubts().await[0], "reserve", Ruling::Done).await;
        }
        assert_eq!((client.result::<Json>("r").await.is_ok(), world.order()), (true, Vec::new()));
        assert_verifies(&client).await;
    }

    async fn one_branch_that_did_not_run_says_nothing_of_another(db: Db) {
        let (world, client) = (World::default(), db.client().await);
        client.start("w", &()).id("r").await.unwrap();
        client.restored(None).await.unwrap();
        let hiring = host(&db, &world, "b", async |run: &Run<World>, (): ()| {
            let later = async { (run.recv::<()>("go").await, run.step("tip", &(), echo).await).1 };
            Ok(futures::try_join!(run.step("pay", &(), echo), later)?)
        });
        let _worker = hiring.await;
        until(async || client.resolve("r", Ruling::Retry).await.is_ok()).await;
        until_status(&client, "r", Status::Waiting).await;
        client.signal("r", "go", &()).await.unwrap();
        rule(&client, "r", "tip", Ruling::Done).await;
        assert_eq!((client.result::<Json>("r").await.is_ok(), world.order()), (true, vec!["pay".into()]));
    }

    async fn a_run_that_is_said_to_have_lost_nothing_is_not_doubted(db: Db) {
        let (world, client) = (World::default(), db.client().await);
        let _worker = worker(&db, &world).await;
        parked(&client, "r").await;
        client.restored(None).await.unwrap();
        assert_eq!([client.nothing_lost(Some("r"), None).await, client.nothing_lost(Some("r"), None).await], [Ok(true), Ok(false)]);
        finish(&client, "r").await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn neither_a_crash_nor_an_outage_longer_than_the_lease_moves_a_run() {
    const LEASE: Duration = Duration::from_secs(6);
    soon(async {
        let (primary, world) = (cluster().await, World::default());
        let proxy = Proxy::to(primary.port).await.unwrap();
        let (db, mut workers) = (Db::at(&proxy.url()), Vec::new());
        for id in 0..3 {
            let registry = Registry::new(world.clone()).workflow("w", async |run: &Run<World>, (): ()| {
                run.step("pay", &(), gated).await?;
                Ok(run.step("tip", &(), echo).await?)
            });
            let worker = db.builder(registry).await.lease(LEASE).start().await.unwrap();
            worker.client().start("w", &()).id(id).await.unwrap();
            workers.push(worker);
        }
        world.called("pay", 3).await;
        let all_are = async |ready| {
            until(async || workers.iter().all(|worker| worker.monitor().vitals().ready == ready)).await
        };
        let all_ran_out = "select bool_and(expires < waypost.now_ms()) from waypost.worker";

        proxy.cut_to(0);
        until(async || primary.sql(all_ran_out).await.unwrap() == "t").await;
        proxy.cut_to(primary.port);
        all_are(true).await;

        proxy.cut_to(0);
        primary.crash().await.unwrap();
        world.open_gate();
        primary.start().await.unwrap();
        until(async || primary.sql(all_ran_out).await.unwrap() == "t").await;
        proxy.cut_to(primary.port);

        let client = db.client().await;
        for id in ["0", "1", "2"] {
            let run = client.wait(id).await.unwrap().run;
            assert_eq!(run.status, Status::Completed, "{run:?}");
            assert_eq!(count_events(&client, id, |kind| matches!(kind, Kind::Claimed { .. })).await, 1);
        }
        assert_eq!((world.order().len(), client.halts().await), (6, Ok::<_, ClientError>(Vec::new())));
    })
    .await;
}

#[tokio::test]
async fn doctor_names_an_old_snapshot() {
    use sqlx::{Connection, Executor};
    let primary = cluster().await;
    let db = Db::at(&primary.url());
    db.cli(&["migrate"]).await.exits(0);
    let mut report =
        sqlx::PgConnection::connect(&format!("{}?application_name=report", primary.url())).await.unwrap();
    report.execute("begin isolation level repeatable read; select from waypost.run").await.unwrap();
    let busy = "do $$ begin for n in 0..100000 loop perform txid_current(); commit; end loop; end $$";
    primary.sql(busy).await.unwrap();
    assert_contains(db.cli(&["doctor"]).await.stdout, "(report) has been in one transaction");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_idle_worker_logs_that_its_database_has_gone_and_come_back() {
    let primary = cluster().await;
    let (db, mut workers) = (Db::at(&primary.url()), Vec::new());
    for (name, traces) in [("plain", ""), ("traced", "http://127.0.0.1:1")] {
        let (mut command, log) = (db.command(&["demo", "worker", "--ledger", "ledger"]), db.path(name));
        command.env("OTEL_EXPORTER_OTLP_ENDPOINT", traces).env_remove("RUST_LOG");
        workers.push((Process(command.stderr(std::fs::File::create(&log).unwrap()).spawn().unwrap()), log));
    }
    let all_say = async |text| {
        until(async || workers.iter().all(|(_, log)| std::fs::read_to_string(log).unwrap().contains(text)))
            .await
    };
    all_say("the worker is ready").await;
    primary.crash().await.unwrap();
    all_say("the lease could not be renewed").await;
    primary.start().await.unwrap();
    all_say("the database answers again").await;
}
