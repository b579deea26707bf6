//! Queues, delays, deadlines and labels.

use std::collections::HashMap;
use std::time::Duration;

use futures::TryStreamExt;
use waypost::log::Kind;
use waypost::{
    Client, ClientError, Need, Queue, Registry, Result, Run, RunFilter, Status, Timestamp, Undo, Worker,
};

use crate::crashes::{at_each_moment, doomed, doomed_worker};
use crate::support::*;

const WORKER: &str = "queues::worker_process";

/// Gives the times at which its body began and ended.
async fn timed(run: &Run<World>, (): ()) -> Result<(i64, i64)> {
    let work = async |_, ()| {
        let began = Timestamp::wall_clock().0;
        tokio::time::sleep(Duration::from_millis(15)).await;
        Ok((began, Timestamp::wall_clock().0))
    };
    Ok(run.step("work", &(), work).read_only().await?)
}

async fn nest(run: &Run<World>, depth: u64) -> Result<u64> {
    if depth == 0 {
        return Ok(1);
    }
    let [a, b] =
        [(); 2].map(|()| run.child(waypost::Workflow::<u64, u64>::new("nest"), &(depth - 1)).queue("q"));
    let (a, b) = tokio::try_join!(a, b)?;
    Ok(a + b)
}

async fn stuck(run: &Run<World>, (): ()) -> Result<()> {
    run.step("reserve", &(), echo).compensate(Undo::with(|step, (), ()| echo(step, ()))).await?;
    run.recv::<()>("never").await;
    Ok(())
}

fn registry(world: &World) -> Registry<World> {
    let named = async |run: &Run<World>, name: String| Ok(run.step(&name, &(), echo).await?);
    Registry::new(world.clone())
        .workflow("timed", timed)
        .workflow("nest", nest)
        .workflow("named", named)
        .workflow("stuck", stuck)
}

async fn hire(db: &Db, world: &World, queues: &[&str]) -> Worker {
    db.builder(registry(world))
        .await
        .queues(queues)
        .poll_interval(Duration::from_millis(20))
        .start()
        .await
        .unwrap()
}

async fn declared(db: &Db, queue: Queue) -> Client {
    let client = db.client().await;
    client.set_queue(queue).await.unwrap();
    client
}

fn most_at_once(spans: &[(i64, i64)]) -> usize {
    spans
        .iter()
        .map(|(at, _)| spans.iter().filter(|(began, ended)| (began..ended).contains(&at)).count())
        .max()
        .unwrap()
}

#[tokio::test]
#[ignore = "not a test: the body of worker processes"]
async fn worker_process() {
    doomed(registry(&World::default())).await;
}

on_both_stores! {
    async fn concurrency_holds_across_three_worker_processes_overall_and_for_each_key(db: Db) {
        let client = declared(&db, Queue::new("q").concurrency(4).key_concurrency(2)).await;
        let _workers = [(); 3].map(|()| doomed_worker(&db, WORKER, usize::MAX));
        db.until_workers(3).await;
        // Three keys press on the overall limit, and then one alone on its own.
        let keys = Vec::from_iter((0..90).map(|number| if number < 60 { number % 3 } else { 0 }));
        futures::future::try_join_all(keys.iter().enumerate().map(|(id, key)| client.start("timed", &()).id(id).queue("q").queue_key(key).into_future())).await.unwrap();
        let mut spans = HashMap::<_, Vec<(i64, i64)>>::new();
        for (id, key) in keys.iter().enumerate() {
            spans.entry(key).or_default().push(client.result(&id.to_string()).await.unwrap());
        }
        assert_eq!(spans.values().map(|spans| most_at_once(spans)).max(), Some(2));
        assert!((3..=4).contains(&most_at_once(&spans.into_values().flatten().collect::<Vec<_>>())));
        assert_verifies(&client).await;
    }

    async fn rates_hold_across_three_worker_processes_and_a_resumed_run_is_not_counted(db: Db) {
        let hour = Duration::from_secs(3600);
        let client = declared(&db, Queue::new("q").rate(5, hour).key_rate(3, hour)).await;
        let _workers = [(); 3].map(|()| doomed_worker(&db, WORKER, usize::MAX));
        let having = async |status| client.runs(RunFilter { status: Some(status), ..RunFilter::default() }).try_collect::<Vec<_>>().await.unwrap();
        for (key, begun) in [("a", 3), ("b", 5)] {
            futures::future::try_join_all((0..10).map(|_| client.start("stuck", &()).queue("q").queue_key(key).into_future())).await.unwrap();
            until(async || having(Status::Waiting).await.len() >= begun).await;
        }
        for run in having(Status::Waiting).await {
            client.signal(&run.id, "never", &()).await.unwrap();
            client.result::<()>(&run.id).await.unwrap();
        }
        assert_eq!((having(Status::Completed).await.len(), client.queues().await.unwrap()[0].queued), (5, 15));
        client.set_queue(Queue::new("q").rate(5, Duration::from_millis(50))).await.unwrap();
        until(async || having(Status::Waiting).await.len() == 15).await;
    }

    async fn priority_goes_first_and_then_keys_take_turns(db: Db) {
        let (world, client) = (World::default(), declared(&db, Queue::new("q").concurrency(1)).await);
        for (name, priority) in [("a1", 0), ("a2", 0), ("a3", 0), ("b1", 0), ("b2", 0), ("z1", 5), ("z2", 9)] {
            client.start("named", name).id(name).queue("q").queue_key(&name[..1]).priority(priority).await.unwrap();
        }
        let _other = hire(&db, &world, &["default"]).await;
        client.start("named", "plain").await.unwrap().result().await.unwrap();
        assert!(client.show("a1").await.unwrap().needs.contains(&Need::Turn { queue: "q".into(), declared: true }));
        let _worker = hire(&db, &world, &["q"]).await;
        world.called("a3", 1).await;
        assert_eq!(world.order(), ["plain", "z2", "z1", "a1", "b1", "a2", "b2", "a3"]);
    }

    async fn hundreds_of_keys_that_cannot_go_hide_no_other(db: Db) {
        let (world, client) = (World::default(), declared(&db, Queue::new("q")).await);
        futures::future::try_join_all((0..600).map(|key| client.start("undeployed", &()).queue("q").queue_key(key).into_future())).await.unwrap();
        let run = client.start("named", "last").queue("q").queue_key("z").await.unwrap();
        let _worker = hire(&db, &world, &["q"]).await;
        run.result().await.unwrap();
    }

    async fn a_parked_parent_holds_no_slot_whenever_its_worker_dies(db: Db) {
        let _worker = hire(&db, &World::default(), &["q"]).await;
        let nested = async |db: &Db, depth: u32| {
            let client = declared(db, Queue::new("q").concurrency(1)).await;
            client.start("nest", &depth).id("r").queue("q").await.unwrap();
            assert_eq!(client.result::<u64>("r").await.unwrap(), 1 << depth);
            assert_verifies(&client).await;
        };
        nested(&db, 3).await;
        at_each_moment(&db, WORKER, async |db| nested(db, 1).await).await;
    }

    async fn a_cancelled_child_does_not_wait_its_turn(db: Db) {
        let (_worker, client) = (hire(&db, &World::default(), &["default"]).await, db.client().await);
        let run = client.start("nest", &1).id("r").await.unwrap();
        let Need::Child { id } = &until_status(&client, "r", Status::Waiting).await.needs[0] else { panic!() };
        assert_eq!(client.show(id).await.unwrap().needs, [Need::Turn { queue: "q".into(), declared: false }]);
        client.cancel("r").await.unwrap();
        assert!(matches!(run.result().await, Err(ClientError::RunCancelled { .. })));
        assert!(matches!(client.result::<u64>(id).await, Err(ClientError::RunCancelled { .. })));
        assert_verifies(&client).await;
    }

    async fn a_halted_run_goes_back_in_line(db: Db) {
        let (world, client) = (World::default(), declared(&db, Queue::new("q")).await);
        client.halt(None, None, None).await.unwrap();
        let _worker = hire(&db, &world, &["q"]).await;
        let run = client.start("named", "pay").id("r").queue("q").await.unwrap();
        interrupted(&client, "r", waypost::Reason::Paused).await;
        client.lift_halt(None, None, None).await.unwrap();
        run.result().await.unwrap();
    }

    async fn a_signal_does_not_cut_a_delay_short_and_a_deadline_compensates(db: Db) {
        let (world, client) = (World::default(), db.client().await);
        let worker = hire(&db, &world, &["default"]).await;
        worker.client().start("named", "late").id("late").delay(Duration::from_secs(3600)).await.unwrap();
        client.signal("late", "early", &()).await.unwrap();
        assert!(matches!(until_status(&client, "late", Status::Waiting).await.needs[..], [Need::Timer { .. }]));

        let run = client.start("stuck", &()).id("r").delay(Duration::from_millis(50)).deadline(Duration::from_secs(2)).await.unwrap();
        assert_contains(run.result().await.unwrap_err(), "its deadline has passed");
        assert_eq!(world.order(), ["reserve", "undo.reserve"]);
        let log = events(&client, "r").await;
        let began = log.iter().find(|event| matches!(event.kind, Kind::AttemptStarted { .. })).unwrap();
        assert!(began.time.since(log[0].time) >= Duration::from_millis(50));
        assert_verifies(&client).await;
    }

    async fn runs_are_found_by_label_and_bad_terms_are_refused(db: Db) {
        db.cli(&["queue", "set", "q", "--rate", "10/s", "--key-concurrency", "2"]).await.exits(0);
        assert_contains(db.cli(&["queue", "list"]).await.stdout, "2 at once for each key, 10/1s");
        let start = async |id, flags: &[&str]| db.cli(&[&["start", "w", "--input", "1", "--id", id], flags].concat()).await;
        start("a", &["--label", "team=x", "--label", "tier=a=1", "--queue", "q"]).await.exits(0);
        start("a", &["--label", "tier=a=1", "--label", "team=x", "--queue", "q"]).await.exits(0);
        start("b", &["--label", "team=x"]).await.exits(0);
        for (flags, found) in [(&["--label", "team=x"][..], 2), (&["--label", "team=x", "--label", "tier=a=1"], 1), (&["--queue", "q"], 1), (&["--label", "team=y"], 0)] {
            assert_eq!(db.cli(&[&["runs", "--json"], flags].concat()).await.exits(0).lines().len(), found);
        }
        assert_contains(db.cli(&["doctor"]).await.stdout, "the queue q has 1 run in line and none going");
        start("b", &[]).await.refuses(1, "with another queue");
        start("c", &["--queue", "typo"]).await.refuses(1, "there is no queue typo");
        start("c", &["--priority", "1"]).await.refuses(1, "without a queue");
        start("c", &["--queue", "q", "--priority", "10"]).await.refuses(1, "from 0 to 9");
        start("c", &["--label", "a=1", "--label", "a=2"]).await.refuses(1, "used twice");
        db.cli(&["queue", "set", "q", "--concurrency", "0"]).await.refuses(1, "must be from 1");
        db.cli(&["cancel", "--label", "team=x"]).await.exits(0);
        assert!(matches!(db.client().await.result::<()>("a").await, Err(ClientError::RunCancelled { .. })));
        assert_verifies(&db.client().await).await;
    }
}
