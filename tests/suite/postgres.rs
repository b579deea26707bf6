//! Living in the application's own Postgres.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use futures::{FutureExt, StreamExt, stream};
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{Connection, PgConnection, PgPool, SqlSafeStr};
use waypost::store::{Hint, Store};
use waypost::{Client, Postgres, Registry, Run, Schema, Step, Worker};

use crate::support::*;

async fn pool_of_one(db: &Db, settings: &[(&str, &str)]) -> PgPool {
    let options: PgConnectOptions = Db::server().parse().unwrap();
    let options = options.application_name(db.schema.as_ref().unwrap()).options(settings.iter().copied());
    PgPoolOptions::new().max_connections(1).connect_with(options).await.unwrap()
}

async fn store_on(db: &Db, pool: &PgPool) -> Arc<dyn Store> {
    Postgres::from_pool(pool.clone(), db.schema.as_ref().unwrap(), Schema::Create).await.unwrap()
}

async fn backends(db: &Db, condition: &str) -> Vec<String> {
    let name = db.schema.as_ref().unwrap();
    db.sql(&format!(
        "select pid::text from pg_stat_activity where application_name = '{name}' and {condition}"
    ))
    .await
    .unwrap()
}

fn ten_steps() -> Registry {
    Registry::new(()).workflow("w", async |run: &Run, mut n: u64| {
        for _ in 0..10 {
            n = run.step("add", &n, async |_: Step, n| Ok(n + 1)).await?;
        }
        Ok(n)
    })
}

/// Drops `work` when it has been woken this many times. Returns whether it finished first.
async fn drop_after(wakes: usize, mut work: BoxFuture<'_, ()>) -> bool {
    let mut polls = 0..wakes;
    std::future::poll_fn(|cx| match polls.next() {
        Some(_) => work.poll_unpin(cx).map(|()| true),
        None => std::task::Poll::Ready(false),
    })
    .await
}

#[tokio::test]
async fn dropping_any_call_at_any_await_leaves_a_pool_of_one_usable() {
    use waypost::store::*;
    let db = Db::postgres();
    let pool = pool_of_one(&db, &[]).await;
    let migrate =
        || Postgres::from_pool(pool.clone(), db.schema.as_ref().unwrap(), Schema::Create).map(drop).boxed();
    for wakes in 1.. {
        if soon(drop_after(wakes, migrate())).await {
            break;
        }
    }
    let store = store_on(&db, &pool).await;
    let (client, ids, worker) = (Client::new(Arc::clone(&store)), ["r".into()], waypost::log::WorkerId(1));
    store
        .leases()
        .acquire(&WorkerRow {
            id: worker,
            build: "b".into(),
            workflows: vec![],
            lease: Duration::from_secs(60),
        })
        .await
        .unwrap();
    client.start("w", &0).id("r").await.unwrap();
    let run = store.load(&ids, Part::ALL).await.unwrap().remove(0);
    let again = Target::New { id: "r".into(), workflow: "w".into(), line: None };
    let write = Write::new(again, run.commits[0].clone(), Some(Change::to(run.row.status)));
    let (writes, claim) =
        ([Arc::new(write)], Claim { worker, workflows: &["w".into()], wanted: Wanted::Due(0..1), limit: 1 });
    let runs = RunFilter::default();
    let requests = RequestFilter { run: None, audience: None, after: 0, limit: 9 };
    let calls = || {
        vec![
            store.append(Some(worker), &writes).map(drop).boxed(),
            store.claim(&claim).map(drop).boxed(),
            store.owned(worker).map(drop).boxed(),
            store.set_aside(worker, run.row.key, run.now).map(drop).boxed(),
            store.load(&ids, Part::ALL).map(drop).boxed(),
            client.signal("r", "go", &1).into_future().map(drop).boxed(),
            store.runs(&runs, None, 9).map(drop).boxed(),
            store.requests(&requests).map(drop).boxed(),
            store.obstacles(claim.workflows).map(drop).boxed(),
            client.halt(None, None, None).map(drop).boxed(),
            store.workers().map(drop).boxed(),
        ]
    };
    for call in 0..calls().len() {
        for wakes in 1.. {
            let finished = soon(drop_after(wakes, calls().remove(call))).await;
            let id = format!("after-{call}-{wakes}");
            soon(client.start("w", &0).id(&id).into_future()).await.unwrap();
            assert_eq!(db.sql(&format!("select id from @runs where id = '{id}'")).await.unwrap(), [id]);
            assert!(backends(&db, "state like 'idle in transaction%'").await.is_empty());
            if finished {
                break;
            }
        }
    }
}

#[tokio::test]
async fn the_applications_own_migrations_and_tables_are_left_alone() {
    let (db, host) = (Db::postgres(), Db::postgres());
    let theirs = host.schema.as_ref().unwrap();
    host.sql(&format!("create schema {theirs}")).await.unwrap();
    let pool = pool_of_one(&host, &[("search_path", theirs)]).await;
    let script = "create table run (theirs int); create table log (theirs int)".into_sql_str();
    let migrator = Migrator::with_migrations(vec![Migration::new(
        1,
        "theirs".into(),
        MigrationType::Simple,
        script,
        false,
    )]);
    migrator.run(&pool).await.unwrap();
    let objects = "select nspname || '.' || name from (
                       select relnamespace, relname::text from pg_class union all select pronamespace, proname::text from pg_proc
                   ) objects (space, name) join pg_namespace on pg_namespace.oid = space
                   where nspname = current_schema() or nspname = 'public' order by 1";
    let objects = async || sqlx::query_scalar::<_, String>(objects).fetch_all(&pool).await.unwrap();
    let before = objects().await;

    let url = format!("{}&options=-csearch_path%3D{theirs}", db.url);
    let migrate = ["migrate", "--db", &url];
    soon(join_all((0..16).map(|_| db.cli(&migrate))))
        .await
        .into_iter()
        .for_each(|output| drop(output.exits(0)));
    let worker = Worker::builder(store_on(&db, &pool).await, ten_steps()).start().await.unwrap();
    assert_eq!(soon(worker.client().start("w", &0).await.unwrap().result()).await.unwrap().as_str(), "10");
    worker.drain().await.unwrap();

    assert_eq!(objects().await, before);
    migrator.run(&pool).await.unwrap();
}

#[tokio::test]
async fn commits_are_durable_even_where_the_application_turned_that_off() {
    let db = Db::postgres();
    let pool = pool_of_one(&db, &[("synchronous_commit", "off")]).await;
    let client = Client::new(store_on(&db, &pool).await);
    // A deferred trigger sees the setting that the commit itself will use.
    let spy = "create function @spy() returns trigger language plpgsql as $$ begin
                   raise exception 'committing with %', current_setting('synchronous_commit'); end $$";
    db.sql(spy).await.unwrap();
    db.sql("create constraint trigger spy after insert on @log initially deferred for each row execute function @spy()").await.unwrap();
    assert_contains(client.start("w", &0).await.unwrap_err(), "committing with on");
    assert_eq!(
        sqlx::query_scalar::<_, String>("show synchronous_commit").fetch_one(&pool).await.unwrap(),
        "off"
    );
}

#[tokio::test]
async fn a_takeover_waits_for_an_append_that_holds_the_fence() {
    let db = Db::postgres();
    let (store, worker) = (db.store().await, waypost::log::WorkerId(1));
    let row =
        waypost::store::WorkerRow { id: worker, build: "b".into(), workflows: vec![], lease: Duration::ZERO };
    store.leases().acquire(&row).await.unwrap();
    let mut appending = holding(&db, "select fence(1)").await;

    store.leases().reap(ALL_ALONG).await.unwrap();
    assert_eq!(db.sql("select id::text from @worker").await.unwrap(), ["1"]);
    sqlx::raw_sql("commit").execute(&mut appending).await.unwrap();
    store.leases().reap(ALL_ALONG).await.unwrap();
    assert!(db.sql("select id::text from @worker").await.unwrap().is_empty());
}

async fn holding(db: &Db, sql: &str) -> PgConnection {
    let mut connection = PgConnection::connect(&Db::server()).await.unwrap();
    let sql = format!("begin; set local search_path = {}; {sql}", db.schema.as_ref().unwrap());
    sqlx::raw_sql(sqlx::AssertSqlSafe(sql)).execute(&mut connection).await.unwrap();
    connection
}

#[tokio::test]
async fn a_run_that_completes_while_it_is_being_reaped_stays_completed() {
    let db = Db::postgres();
    db.client().await.start("w", &0).await.unwrap();
    db.sql("update @run set owner = 1, due = null, status = 'running'").await.unwrap();
    let (leases, mut completing) =
        (db.store().await.leases(), holding(&db, "update run set owner = null, status = 'completed'").await);
    assert_eq!(leases.reap(ALL_ALONG).await, Ok(0));
    sqlx::raw_sql("commit").execute(&mut completing).await.unwrap();
    assert_eq!(leases.reap(ALL_ALONG).await, Ok(0));
    assert_eq!(db.sql("select status from @run where due is null").await.unwrap(), ["completed"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_claim_that_waits_on_a_lock_for_longer_than_the_lease_still_has_a_full_one() {
    let (db, lease) = (Db::postgres(), Duration::from_secs(2));
    let client = db.client().await;
    let run = client.start("w", &0).id("r").await.unwrap();
    let mut lock = holding(&db, "lock table run in exclusive mode").await;
    let builders = [db.builder(ten_steps()).await, db.builder(ten_steps()).await];
    let _workers = join_all(builders.map(|builder| builder.lease(lease).start())).await;
    let leases = db.sql("select id::text from @worker order by id").await.unwrap();
    until(async || {
        !backends(
            &db,
            "query like '%claim%' and query_start < now() - interval '3s' and wait_event_type = 'Lock'",
        )
        .await
        .is_empty()
    })
    .await;
    sqlx::raw_sql("commit").execute(&mut lock).await.unwrap();
    soon(run.result()).await.unwrap();
    assert_eq!(
        count_events(&client, "r", |kind| matches!(kind, waypost::log::Kind::Claimed { .. })).await,
        1
    );
    assert_eq!(db.sql("select id::text from @worker order by id").await.unwrap(), leases);
}

#[tokio::test]
async fn calls_that_are_dropped_behind_a_lock_do_not_pile_up_backends() {
    let db = Db::postgres();
    let client = db.client().await;
    client.start("w", &0).id("r").await.unwrap();
    let _lock = holding(&db, "lock table run in exclusive mode").await;
    let waiting = async || backends(&db, "wait_event_type = 'Lock'").await.len();
    for _ in 0..20 {
        // The call is dropped once it is behind the lock, or has had ample time to be.
        let (before, mut looks) = (waiting().await, 0..5);
        tokio::select! {
            sent = client.signal("r", "go", &()).into_future() => panic!("{sent:?}"),
            () = until(async || waiting().await > before || looks.next().is_none()) => {}
        }
    }
    assert!((1..=12).contains(&waiting().await));
}

/// Which of the two depends on the version that is installed.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn behind_a_pooler_in_transaction_mode_runs_work_or_a_command_says_what_to_set() {
    let cluster = waypost_faults::Cluster::create(&std::env::temp_dir()).await.unwrap();
    let port =
        (30_000..32_000).find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap();
    let db = Db::at(&format!("postgres://postgres@127.0.0.1:{port}/postgres"));
    let user = if rustix::process::geteuid().is_root() { "user = nobody" } else { "" };
    let settings = format!(
        "[databases]\npostgres = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
         unix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n{user}",
        cluster.port
    );
    std::fs::write(db.path("pooler.ini"), settings).unwrap();
    let mut pooler = tokio::process::Command::new("pgbouncer");
    pooler
        .env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin")
        .arg("--quiet")
        .arg(db.path("pooler.ini"));
    let _pooler = Process(pooler.kill_on_drop(true).spawn().unwrap());
    until(async || tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;

    let outputs = [db.cli(&["migrate"]).await, db.cli(&["runs"]).await, db.cli(&["runs"]).await];
    if let Some(refused) = outputs.into_iter().find(|output| output.code != 0) {
        return assert_contains(refused.stderr, "PgBouncer 1.21 or later with max_prepared_statements");
    }
    let (_worker, client) = (db.worker(ten_steps()).await, db.client().await);
    let run =
        async |n: u64| client.start("w", &n).await.unwrap().result().await.unwrap().decode::<u64>().unwrap();
    assert_eq!(soon(join_all((0..20).map(run))).await, Vec::from_iter(10..30));
    assert_verifies(&client).await;
}

#[tokio::test]
async fn a_listener_whose_backend_is_ended_listens_again_and_rescans() {
    let db = Db::postgres();
    let store = db.store().await;
    let mut hints = store.hints();
    assert_eq!(soon(hints.recv()).await, Ok(Hint::Rescan));
    // With no poll to fall back on, only the rescan can find a run whose hint was never sent.
    let _worker =
        Worker::builder(store, ten_steps()).poll_interval(Duration::from_secs(3600)).start().await.unwrap();
    let (heard, silent) = (db.client().await, Client::new(Tap::on(db.store().await, |_| async { Ok(()) })));
    soon(heard.start("w", &0).await.unwrap().result()).await.unwrap();
    let unannounced = silent.start("w", &0).await.unwrap();

    for backend in backends(&db, "query ilike 'listen%'").await {
        db.sql(&format!("select pg_terminate_backend({backend})::text")).await.unwrap();
    }
    soon(unannounced.result()).await.unwrap();
    soon(heard.start("w", &0).await.unwrap().result()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn ending_every_connection_again_and_again_makes_no_work_for_people() {
    let db = Db::postgres();
    let client = db.client().await;
    let runs = join_all((0..300).map(|n| client.start("w", &n).into_future())).await;
    let _worker = db.builder(ten_steps()).await.concurrency(20).start().await.unwrap();
    let name = db.schema.as_ref().unwrap();
    let cut = format!(
        "select pg_terminate_backend(pid)::text from pg_stat_activity where application_name = '{name}'"
    );
    for done in (10..200).step_by(20) {
        until(async || {
            db.sql("select id from @runs where status = 'completed'").await.unwrap().len() >= done
        })
        .await;
        db.sql(&cut).await.unwrap();
    }
    let results = soon(join_all(runs.into_iter().map(|run| run.unwrap().result()))).await;
    assert!(results.into_iter().map(|result| result.unwrap().decode::<u64>().unwrap()).eq(10..310));
    assert_verifies(&db.client().await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_run_of_ten_steps_takes_at_most_three_kilobytes() {
    const RUNS: usize = 3000;
    let db = Db::postgres();
    let worker = db.worker(ten_steps()).await;
    let client = worker.client();
    let one = async |_| drop(client.start("w", &0).await.unwrap().result().await.unwrap());
    soon(stream::iter(0..RUNS).for_each_concurrent(256, one)).await;
    let size = db
        .sql("select (pg_total_relation_size('@log') + pg_total_relation_size('@run'))::text")
        .await
        .unwrap();
    let per_run = size[0].parse::<usize>().unwrap() / RUNS;
    assert!(per_run <= 3000, "{per_run} bytes");
}
