//! Real worker processes, killed, frozen and terminated.

use std::collections::{HashMap, HashSet};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use rustix::process::{Signal, getpid, kill_process};
use sqlx::Connection;
use waypost::log::{Kind, Message, Outcome};
use waypost::{Client, Decision, Need, Reason, Resume, Retry, Ruling, Run, Status, Step, Worker};

use crate::support::*;

#[path = "../../src/cli/demo/payout.rs"]
mod payout;

const WORKER: &str = "crashes::doomed_worker_process";
const STEPS: [&str; 4] = ["quote", "reserve", "transfer", "notify"];

async fn start_payout(client: &Client, id: &str, amount: u64) {
    client.start("payout", &payout::Order { payee: "Example Ltd".into(), amount }).id(id).await.unwrap();
}

fn die() -> ! {
    kill_process(getpid(), Signal::KILL).unwrap();
    unreachable!()
}

async fn effect_then_die(step: Step<payout::Bank>, (): ()) -> waypost::Result<()> {
    let line = format!("{} fatal {} 0\n", step.run_id(), step.idempotency_key());
    std::io::Write::write_all(&mut step.app().ledger.as_ref().unwrap(), line.as_bytes())?;
    die()
}

/// Hosts these workflows, and dies at the moment numbered by `DIE_AT`: just before each commit, or just after it.
pub async fn doomed<A>(registry: waypost::Registry<A>) {
    static MOMENTS: AtomicUsize = AtomicUsize::new(0);
    let [url, die_at] = ["WAYPOST_DB", "DIE_AT"].map(|name| std::env::var(name).unwrap());
    let store = Tap::on(waypost::connect(&url).await.unwrap(), move |moment| {
        if !matches!(moment, Moment::AfterClaim(_))
            && MOMENTS.fetch_add(1, Ordering::SeqCst).to_string() == die_at
        {
            die();
        }
        async { Ok(()) }
    });
    let worker = Worker::builder(store, registry)
        .lease(Duration::from_millis(500))
        .poll_interval(Duration::from_millis(50));
    let _worker = worker.start().await.unwrap();
    std::future::pending::<()>().await;
}

#[tokio::test]
#[ignore = "not a test: the body of the processes that `supervise` starts"]
async fn doomed_worker_process() {
    let ledger = std::fs::OpenOptions::new().create(true).append(true).open("ledger").ok();
    let registry = payout::registry("payout", payout::Bank { ledger, pauses: Vec::new() })
        .workflow("poison", async |_: &Run<_>, (): ()| -> waypost::Result<()> { die() })
        .workflow("fatal", async |run: &Run<_>, (): ()| {
            Ok(run.step("fatal", &(), effect_then_die).idempotent().retry(Retry::attempts(3)).await?)
        });
    doomed(registry).await;
}

pub fn doomed_worker(db: &Db, body: &str, die_at: usize) -> Process {
    let mut command = tokio::process::Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", body, "--ignored"]).stdout(Stdio::null()).kill_on_drop(true);
    Process(
        command
            .env("WAYPOST_DB", &db.url)
            .current_dir(db.path(""))
            .env("DIE_AT", die_at.to_string())
            .spawn()
            .unwrap(),
    )
}

/// Replaces each worker that dies until `work` is done, and counts the deaths.
pub async fn supervise<T>(
    db: &Db,
    body: &str,
    die_at: usize,
    work: impl Future<Output = T>,
    at_death: impl AsyncFn(),
) -> (T, usize) {
    let (mut work, mut deaths) = (Box::pin(work), 0);
    loop {
        let mut worker = doomed_worker(db, body, if deaths == 0 { die_at } else { usize::MAX });
        tokio::select! {
            done = &mut work => return (done, deaths),
            status = worker.0.wait() => assert_eq!(status.unwrap().signal(), Some(9)),
        }
        at_death().await;
        deaths += 1;
    }
}

/// Does `work` on a fresh database for each moment at which the first worker can die.
pub async fn at_each_moment(db: &Db, body: &str, work: impl AsyncFn(&Db)) {
    for first in (0..).step_by(4) {
        let die = async |die_at| {
            let db = db.sibling();
            db.store().await;
            supervise(&db, body, die_at, work(&db), async || {}).await.1
        };
        if futures::future::join_all((first..first + 4).map(die)).await.contains(&0) {
            return assert!(first > 0);
        }
    }
}

/// Sees a payout through as a careful operator would, by the bank's ledger. Returns how many rulings that took.
async fn see_through(db: &Db, client: &Client) -> usize {
    let mut rulings = 0;
    loop {
        let info = client.wait("p").await.unwrap();
        match info.needs.first() {
            Some(Need::Decision { request, .. }) => {
                drop(client.decide(request, Decision::Approve).await.unwrap())
            }
            Some(Need::Ruling { action, .. }) => {
                assert_eq!(
                    (action.as_str(), info.run.reason),
                    ("transfer#1", Some(Reason::RecoveryRequiresHitl))
                );
                assert_eq!(client.plan("p").await.unwrap().action, Resume::RequireHitl);
                rulings += 1;
                match db.ledger().calls("transfer").pop() {
                    Some((_, key)) => {
                        client.resolve("p", Ruling::Done).result(&payout::receipt(&key)).await.unwrap()
                    }
                    None => client.resolve("p", Ruling::Retry).await.unwrap(),
                };
            }
            _ => {
                assert_eq!(info.run.status, Status::Completed, "{info:?}");
                assert_verifies(client).await;
                return rulings;
            }
        }
    }
}

/// How often the bank got each step. Every repeat must carry the same key.
fn tally(db: &Db) -> [usize; 4] {
    STEPS.map(|step| {
        let calls = db.ledger().calls(step);
        assert!(calls.iter().all(|call| *call == calls[0]), "{step} changed its key: {calls:?}");
        calls.len()
    })
}

on_both_stores! {
    async fn a_kill_before_or_after_any_commit_never_repeats_a_finished_step(db: Db) {
        let outcomes = stream::iter(0..=12).map(async |die_at| {
            let db = db.sibling();
            let client = db.client().await;
            start_payout(&client, "p", 2500).await;
            let (rulings, deaths) = supervise(&db, WORKER, die_at, see_through(&db, &client), async || ()).await;
            (tally(&db), rulings, deaths)
        });
        let outcomes: Vec<_> = outcomes.buffered(4).collect().await;
        let once = [1, 1, 1, 1];
        // The six commits: start quote; start reserve; ask and park; start transfer; start notify; complete.
        let (calls, rulings): (Vec<_>, Vec<_>) = outcomes.iter().map(|(calls, rulings, _)| (*calls, *rulings)).unzip();
        assert_eq!(calls[..12], [once, once, [2, 1, 1, 1], once, [1, 2, 1, 1], once, once, once, once, once, [1, 1, 1, 2], once]);
        assert_eq!(rulings[..12], [0, 0, 0, 0, 0, 0, 0, 1, 1, 0, 0, 0]);
        assert!(outcomes[..11].iter().all(|(.., deaths)| *deaths == 1));
        assert!(outcomes[12..].iter().all(|outcome| *outcome == (once, 0, 0)), "there is a boundary beyond those tried");
    }

    async fn a_kill_inside_any_body_repeats_it_only_if_it_is_declared_safe(db: Db) {
        let expected = [([2, 1, 1, 1], 0), ([1, 2, 1, 1], 0), ([1, 1, 1, 1], 1), ([1, 1, 1, 2], 0)];
        let cases = STEPS.into_iter().zip(expected).map(async |(step, expected)| {
            let db = db.sibling();
            let (client, first) = (db.client().await, db.demo_worker("500ms", &["--pause", &format!("{step}=1h")]));
            start_payout(&client, "p", 10).await;
            db.ledger().called(step, 1).await;
            first.kill().await;
            let _second = db.demo_worker("500ms", &[]);
            let rulings = see_through(&db, &client).await;
            assert_eq!((tally(&db), rulings), expected, "killed in {step}");
        });
        futures::future::join_all(cases).await;
    }

    async fn a_dead_workers_runs_move_without_waiting_for_its_lease(db: Db) {
        let (client, dead) = (db.client().await, db.demo_worker("1h", &["--pause", "transfer=1h"]));
        start_payout(&client, "p", 10).await;
        db.ledger().called("transfer", 1).await;
        dead.kill().await;
        let _next = db.demo_worker("1h", &[]);
        interrupted(&client, "p", Reason::RecoveryRequiresHitl).await;
    }

    async fn the_attempt_limit_holds_across_crashes(db: Db) {
        let client = db.client().await;
        client.start("fatal", &()).id("r").await.unwrap();
        let (_, deaths) = supervise(&db, WORKER, usize::MAX, interrupted(&client, "r", Reason::RetriesExhausted), async || ()).await;
        let calls = db.ledger().calls("fatal");
        assert_eq!((deaths, calls.len(), HashSet::<_>::from_iter(&calls).len()), (3, 3, 1));
    }

    async fn a_run_that_keeps_killing_workers_is_quarantined_and_its_neighbours_are_not(db: Db) {
        let client = db.client().await;
        start_payout(&client, "p", 10).await;
        client.start("poison", &()).id("poison").await.unwrap();
        let work = async {
            interrupted(&client, "poison", Reason::Quarantined).await;
            see_through(&db, &client).await;
            client.resolve("poison", Ruling::Fail).comment("hopeless").await.unwrap();
            client.result::<()>("poison").await.unwrap_err()
        };
        let (failure, deaths) = supervise(&db, WORKER, usize::MAX, work, async || ()).await;
        assert_eq!((failure.to_string().as_str(), deaths), ("run poison failed: ruled failed by app: hopeless", 4));
    }

    async fn a_thawed_worker_appends_nothing_starts_nothing_and_hands_in_its_outcome(db: Db) {
        let (client, frozen) = (db.client().await, db.demo_worker("500ms", &["--pause", "transfer=2s"]));
        start_payout(&client, "p", 10).await;
        db.ledger().called("transfer", 1).await;
        // A process frozen with SQLite's lock would block everyone, so the lock is held while it is stopped.
        let mut lock = None;
        if db.schema.is_none() {
            let connection = lock.insert(sqlx::SqliteConnection::connect(&db.url).await.unwrap());
            sqlx::query("begin immediate").execute(connection).await.unwrap();
        }
        frozen.signal(Signal::STOP);
        let pid = rustix::process::Pid::from_raw(frozen.0.id().unwrap().cast_signed());
        rustix::process::waitpid(pid, rustix::process::WaitOptions::UNTRACED).unwrap();
        drop(lock);

        let mut other = db.demo_worker("500ms", &[]);
        interrupted(&client, "p", Reason::RecoveryRequiresHitl).await;
        other.signal(Signal::TERM);
        other.0.wait().await.unwrap();
        let before = events(&client, "p").await.len();
        frozen.signal(Signal::CONT);
        client.result::<waypost::Json>("p").await.unwrap();

        assert_eq!(tally(&db), [1, 1, 1, 1]);
        let log = events(&client, "p").await;
        assert!(log.iter().map(|event| event.seq).eq(1..=log.len() as u64));
        let late = |kind: &Kind| matches!(kind, Kind::Arrived(a) if matches!(a.message, Message::LateOutcome { outcome: Outcome::Succeeded, .. }));
        assert!(matches!(log[before].kind, Kind::Claimed { .. }) && log[before].kind != log[1].kind && late(&log[before + 1].kind));
        assert_verifies(&client).await;
    }

    async fn sigterm_lets_the_step_in_flight_end_and_hands_the_run_back(db: Db) {
        let (client, mut worker) = (db.client().await, db.demo_worker("1h", &["--pause", "transfer=1s"]));
        start_payout(&client, "p", 10).await;
        db.ledger().called("transfer", 1).await;
        worker.signal(Signal::TERM);
        assert!(worker.0.wait().await.unwrap().success());
        assert_eq!((client.show("p").await.unwrap().run.status, tally(&db)), (Status::Queued, [1, 1, 1, 0]));

        let _next = db.demo_worker("1h", &[]);
        assert_eq!((see_through(&db, &client).await, tally(&db)), (0, [1, 1, 1, 1]));
    }

    async fn a_step_that_outlasts_the_drain_is_named(db: Db) {
        let client = db.client().await;
        let mut command = db.command(&["demo", "worker", "--ledger", "ledger", "--lease", "1h", "--drain-timeout", "10ms"]);
        let worker = Process(command.args(["--pause", "transfer=1h"]).stderr(Stdio::piped()).spawn().unwrap());
        start_payout(&client, "p", 10).await;
        db.ledger().called("transfer", 1).await;
        worker.signal(Signal::TERM);
        let output = worker.0.wait_with_output().await.unwrap();
        assert_contains(String::from_utf8_lossy(&output.stderr), "still running: transfer#1 of run p");
        assert_eq!(output.status.code(), Some(1));

        let _next = db.demo_worker("1h", &[]);
        interrupted(&client, "p", Reason::RecoveryRequiresHitl).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn three_workers_share_ten_thousand_runs_while_one_is_killed_and_one_terminated() {
    const RUNS: usize = 10_000;
    let db = Db::postgres();
    let (store, client) = (db.store().await, db.client().await);
    let worker =
        |build, pause| db.demo_worker("5s", &["--pause", pause, "--concurrency", "200", "--build", build]);
    // Its transfers never end, so that the kill is certain to find one in flight.
    let killed = worker("killed", "transfer=1h");
    start_payout(&client, "0", 10).await;
    db.ledger().called("transfer", 1).await;
    let (mut terminated, _survivor) =
        (worker("terminated", "transfer=100ms"), worker("survivor", "transfer=100ms"));
    db.until_workers(3).await;

    let starting = stream::iter(1..RUNS)
        .for_each_concurrent(500, async |n| start_payout(&client, &n.to_string(), 10).await);
    let disturbing = async {
        db.ledger().called("transfer", RUNS / 5).await;
        killed.kill().await;
        db.ledger().called("transfer", RUNS / 2).await;
        terminated.signal(Signal::TERM);
        assert!(terminated.0.wait().await.unwrap().success());
    };
    soon(futures::future::join(starting, disturbing)).await;
    let open = "select id from @run where status in ('queued', 'running') limit 1";
    until(async || db.sql(open).await.unwrap().is_empty()).await;

    let mut transfers: HashMap<String, usize> = HashMap::new();
    db.ledger().calls("transfer").into_iter().for_each(|(run, _)| *transfers.entry(run).or_default() += 1);
    assert!(transfers.values().all(|times| *times == 1));
    let (runs, mut in_doubt) = (client.runs(Default::default()).try_collect::<Vec<_>>().await.unwrap(), 0);
    for run in &runs {
        if run.status == Status::Completed {
            assert!(transfers.contains_key(&*run.id));
            continue;
        }
        in_doubt += 1;
        assert_eq!(run.reason, Some(Reason::RecoveryRequiresHitl));
        let log = events(&client, &run.id).await;
        let started =
            log.iter().rposition(|event| matches!(event.kind, Kind::AttemptStarted { .. })).unwrap();
        let claim = log[..started].iter().rfind(|event| matches!(event.kind, Kind::Claimed { .. })).unwrap();
        assert_eq!(log[started].kind.key().unwrap().as_str(), "transfer#1");
        assert!(matches!(&claim.kind, Kind::Claimed { build, .. } if &**build == "killed"), "{claim:?}");
    }
    assert!(
        runs.len() == RUNS && (1..=200).contains(&in_doubt),
        "{in_doubt} of {} runs are in doubt",
        runs.len()
    );
    assert_eq!(store.workers().await.unwrap().len(), 1);
    assert_verifies(&client).await;
}
