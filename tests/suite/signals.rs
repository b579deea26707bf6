//! Signals and timers.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use waypost::log::Kind;
use waypost::store::Part;
use waypost::{ClientError, Need, Registry, Result, Run, Signal, Status, Worker};

use crate::support::*;

const GO: Signal<u64> = Signal::new("go");
const WEEK: Duration = Duration::from_secs(7 * 24 * 3600);

async fn three_signals(run: &Run<World>, (): ()) -> Result<[u64; 3]> {
    let first = run.recv(GO).await;
    run.step("gated", &(), gated).await?;
    Ok([first, run.recv(GO).await, run.recv(GO).await])
}

on_both_stores! {
    async fn a_signal_is_consumed_once_whether_it_comes_before_the_claim_in_a_step_or_while_parking(db: Db) {
        let (world, client) = (World::default(), db.client().await);
        client.start("w", &()).id("r").await.unwrap();
        client.signal("r", GO, &1).await.unwrap();

        let (sender, sent) = (client.clone(), AtomicBool::new(false));
        let store = Tap::on(db.store().await, move |moment| {
            let parks = matches!(&moment, Moment::BeforeAppend(writes)
                if writes[0].change.as_ref().is_some_and(|change| change.status == Status::Waiting && change.expected_inbox == Some(2)));
            let sender = (parks && !sent.swap(true, Ordering::SeqCst)).then(|| sender.clone());
            async move {
                if let Some(sender) = sender {
                    sender.signal("r", GO, &3).await.unwrap();
                }
                Ok(())
            }
        });
        let _worker = Worker::builder(store, Registry::new(world.clone()).workflow("w", three_signals)).start().await.unwrap();
        world.called("gated", 1).await;
        client.signal("r", GO, &2).await.unwrap();
        world.open_gate();

        assert_eq!(client.result("r").await, Ok([1, 2, 3]));
        assert_eq!(count_events(&client, "r", |kind| matches!(kind, Kind::Arrived(_))).await, 3);
        assert_eq!(count_events(&client, "r", |kind| *kind == Kind::Parked).await, 0);
        assert_verifies(&client).await;
    }

    async fn a_wait_that_timed_out_stays_a_timeout_when_its_signal_comes_late(db: Db) {
        let workflow = async |run: &Run, (): ()| {
            let first = run.recv(GO).timeout(Duration::from_millis(20)).await;
            run.recv::<()>("end").await;
            Ok((first, run.recv(GO).await))
        };
        let worker = db.worker(Registry::new(()).workflow("w", workflow)).await;
        let client = worker.client();
        client.start("w", &()).id("r").await.unwrap();
        until(async || count_events(&client, "r", |kind| matches!(kind, Kind::Elapsed { .. })).await == 1).await;
        client.signal("r", GO, &7).await.unwrap();
        until_status(&client, "r", Status::Waiting).await;
        client.signal("r", "end", &()).await.unwrap();
        assert_eq!(client.result("r").await, Ok((None::<u64>, 7)));
    }

    async fn the_losers_of_a_race_leave_no_timer_and_consume_nothing(db: Db) {
        let workflow = async |run: &Run, (): ()| {
            let winner = tokio::select! {
                a = run.recv::<u64>("a") => a,
                b = run.recv::<u64>("b") => b,
                () = run.sleep(WEEK) => 0,
            };
            Ok((winner, run.recv::<u64>("b").await))
        };
        let (store, worker) = (db.store().await, db.worker(Registry::new(()).workflow("w", workflow)).await);
        let client = worker.client();
        let due = async || store.load(&["r".into()], Part::ROW).await.unwrap()[0].row.due;
        client.start("w", &()).id("r").await.unwrap();
        assert_eq!(until_status(&client, "r", Status::Waiting).await.needs.len(), 3);
        assert!(due().await.is_some());

        client.signal("r", "a", &1).await.unwrap();
        let needs = until_status(&client, "r", Status::Waiting).await.needs;
        assert!(matches!(&needs[..], [Need::Signal { name, .. }] if &**name == "b"), "{needs:?}");
        assert_eq!(due().await, None);
        client.signal("r", "b", &2).await.unwrap();
        assert_eq!(client.result("r").await, Ok((1, 2)));
    }

    async fn a_timer_outlives_its_worker_and_never_fires_early(db: Db) {
        let registry = || Registry::new(()).workflow("w", async |run: &Run, (): ()| {
            let before = run.now().await;
            run.sleep(Duration::from_millis(600)).await;
            Ok((run.now().await - before).num_milliseconds())
        });
        let (first, client) = (db.worker(registry()).await, db.client().await);
        first.client().start("w", &()).id("r").await.unwrap();
        first.drain().await.unwrap();
        let _second = db.worker(registry()).await;
        assert!(client.result::<i64>("r").await.unwrap() >= 600);
    }

    async fn a_signal_id_makes_sending_again_harmless(db: Db) {
        let worker = db.worker(Registry::new(()).workflow("w", async |run: &Run, (): ()| Ok(run.recv(GO).await))).await;
        let client = worker.client();
        client.start("w", &()).id("r").await.unwrap();
        client.signal("r", "go", &"seven").await.unwrap();
        until(async || format!("{:?}", client.show("r").await.unwrap().needs).contains("has the wrong type")).await;

        assert_eq!(client.signal("r", GO, &7).id("s").await, Ok(true));
        assert_eq!(client.result("r").await, Ok(7));
        assert_eq!(client.signal("r", GO, &7).id("s").await, Ok(false));
        assert!(matches!(client.signal("r", GO, &8).id("s").await, Err(ClientError::SignalConflict { .. })));
        assert!(matches!(client.signal("r", GO, &8).await, Err(ClientError::Ended { .. })));
    }
}
