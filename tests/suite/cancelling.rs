//! Cancelling in every state, and compensation.

use std::time::Duration;

use waypost::log::{Kind, Outcome};
use waypost::{
    Approval, Client, ClientError, Decision, Error, Reason, Registry, Result, Retry, Ruling, Run, Status,
    Step, Undo, Worker,
};

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

async fn undo<I, O>(step: Step<World>, _: I, _: O) -> Result<()> {
    note(&step);
    Ok(())
}

async fn book(run: &Run<World>, name: &str) -> Result<u8> {
    Ok(run.step(name, &1, echo).compensate(Undo::with(undo)).await?)
}

/// Books, gets into the state that the run's id names, and would then book again.
async fn saga(run: &Run<World>, (): ()) -> Result<u8> {
    book(run, "a").await?;
    match run.id() {
        "running" => {
            let heeds = async |step: Step<World>, ()| {
                note(&step);
                step.cancellation().cancelled().await;
                Err::<(), _>(Error::retryable("stopped in time"))
            };
            let (_, _) =
                tokio::join!(run.step("heeds", &(), heeds), run.step("reads", &(), gated).read_only());
        }
        "backing off" => {
            let busy = async |_, ()| Err::<(), _>(Error::retryable("busy"));
            run.step("busy", &(), busy).idempotent().retry(Retry::default().backoff(HOUR, HOUR)).await?;
        }
        "awaiting approval" => run.step("gated", &(), echo).approval(Approval::plain()).await?,
        _ => run.sleep(HOUR).await,
    }
    book(run, "b").await
}

async fn assert_cancelled(client: &Client, id: &str) {
    assert!(
        matches!(client.result::<u8>(id).await, Err(ClientError::RunCancelled { .. })),
        "{:?}",
        client.show(id).await
    );
    assert_verifies(client).await;
}

on_both_stores! {
    async fn a_cancel_in_any_state_starts_nothing_more_and_compensates_once(db: Db) {
        for state in ["running", "backing off", "sleeping", "awaiting approval", "paused"] {
            let world = World::default();
            let worker = host(&db, &world, "first", saga).await;
            let client = worker.client();
            client.start("w", &()).id(state).await.unwrap();
            match state {
                "running" => drop(tokio::join!(world.called("heeds", 1), world.called("reads", 1))),
                "awaiting approval" => drop(interrupted(&client, state, Reason::ApprovalRequired).await),
                _ => drop(until_status(&client, state, Status::Waiting).await),
            }
            if state == "paused" {
                client.pause(state).await.unwrap();
            }
            let (before, open) = (world.order(), requests(&client).await);
            assert_eq!(client.cancel(state).comment("no longer wanted").await, Ok(true));
            for request in open {
                assert_contains(client.decide(request.id, Decision::Approve).await.unwrap_err(), "its run was cancelled");
            }
            assert!(requests(&client).await.is_empty());
            assert_cancelled(&client, state).await;
            assert_eq!(world.order(), [before, vec!["undo.a".into()]].concat(), "{state}");
            assert_eq!(client.cancel(state).await, Ok(false));
            assert_eq!(client.show(state).await.unwrap().error.unwrap(), "cancelled by app: no longer wanted");
            worker.drain().await.unwrap();
        }
    }

    async fn a_queued_run_is_cancelled_at_once_with_no_worker(db: Db) {
        db.cli(&["start", "misspelt", "--id", "r", "--input", "null"]).await.exits(0);
        db.cli(&["cancel", "r"]).await.exits(0);
        assert_eq!(db.cli(&["wait", "r", "--json"]).await.exits(1).json()["status"], "cancelled");
        assert_verifies(&db.client().await).await;
    }

    async fn a_diverged_run_is_cancelled_at_once_unless_it_owes_a_compensation(db: Db) {
        let (world, client, old) = begin(&db, saga).await;
        until_status(&client, "r", Status::Waiting).await;
        old.drain().await.unwrap();
        let misfit = host(&db, &world, "second", async |run: &Run<World>, (): ()| book(run, "other").await).await;
        client.start("w", "wrong type").id("owes nothing").await.unwrap();
        interrupted(&client, "owes nothing", Reason::Diverged).await;
        for id in ["owes nothing", "r"] {
            client.cancel(id).await.unwrap();
        }
        assert_cancelled(&client, "owes nothing").await;
        interrupted(&client, "r", Reason::Diverged).await;
        assert_eq!(world.order(), ["a"]);

        misfit.drain().await.unwrap();
        let _rolled_back = host(&db, &world, "first", saga).await;
        assert_cancelled(&client, "r").await;
        assert_eq!(world.order(), ["a", "undo.a"]);
    }

    async fn the_log_says_what_was_done_what_was_running_and_what_never_started(db: Db) {
        let workflow = async |run: &Run<World>, (): ()| {
            book(run, "a").await?;
            run.step("b", &2, gated).idempotent().compensate(Undo::with(undo)).await?;
            book(run, "c").await
        };
        for crashes in [false, true] {
            let (db, world) = (db.sibling(), World::default());
            // With no hints and no poll, only the commit itself can tell the worker of the cancel.
            let deaf = Worker::builder(Tap::on(db.store().await, |_| async { Ok(()) }), Registry::new(world.clone()).workflow("w", workflow));
            let mut worker = deaf.poll_interval(HOUR).drain_timeout(Duration::ZERO).start().await.unwrap();
            let client = db.client().await;
            worker.client().start("w", &()).id("r").await.unwrap();
            world.called("b", 1).await;
            client.cancel("r").await.unwrap();
            assert_eq!(client.show("r").await.unwrap().run.status, Status::Cancelling);

            if crashes {
                worker.drain().await.unwrap_err();
                worker = host(&db, &world, "first", workflow).await;
                assert_contains(format!("{:?}", interrupted(&client, "r", Reason::RecoveryRequiresHitl).await.needs), "was cancelled");
                assert_eq!(world.order(), ["a", "b"], "the doubt comes before any compensation");
                client.resolve("r", Ruling::Done).result(&2).await.unwrap();
            }
            world.open_gate();
            assert_cancelled(&client, "r").await;
            assert_eq!(world.order(), ["a", "b", "undo.b", "undo.a"]);
            let ran_c = |kind: &Kind| matches!(kind, Kind::AttemptEnded { key, outcome, .. } if key.name() == "c" && *outcome != Outcome::NotBegun);
            assert_eq!(count_events(&client, "r", ran_c).await, 0);
            drop(worker);
        }
    }

    async fn a_failure_is_compensated_for_in_reverse_with_each_steps_input_and_result(db: Db) {
        let (world, client, _worker) = begin(&db, async |run: &Run<World>, (): ()| {
            for name in ["a", "b"] {
                let refund = async |step: Step<World>, cents: u8, receipt: String| {
                    step.app().note(&format!("refund {cents} {receipt}"), "");
                    Ok(())
                };
                run.step(name, &7, async |step: Step<World>, _| Ok(step.key().to_string())).compensate(Undo::with(refund)).await?;
            }
            Ok(run.step("c", &(), async |_, ()| Err::<(), _>(Error::fatal("sold out"))).compensate(Undo::with(undo)).await?)
        })
        .await;
        assert_eq!(client.result::<()>("r").await.unwrap_err().to_string(), "run r failed: c#1 failed: sold out");
        assert_eq!(world.order(), ["refund 7 b#1", "refund 7 a#1"]);
        assert_verifies(&client).await;
    }

    async fn a_compensation_in_doubt_blocks_and_one_that_fails_fails_the_cancel(db: Db) {
        let (world, client, _worker) = begin(&db, async |run: &Run<World>, (): ()| {
            book(run, "a").await?;
            let cut_off = async |step: Step<World>, _, _| Err(Error::unknown(note(&step)));
            run.step("b", &1, echo).compensate(Undo::with(cut_off)).await?;
            Ok(run.recv::<u8>("never").await)
        })
        .await;
        until_status(&client, "r", Status::Waiting).await;
        client.cancel("r").await.unwrap();
        interrupted(&client, "r", Reason::RecoveryRequiresHitl).await;
        client.resolve("r", Ruling::Fail).comment("the booking stands").await.unwrap();
        let info = client.wait("r").await.unwrap();
        assert_eq!((info.run.status, info.run.reason), (Status::Failed, Some(Reason::CancellationCleanupFailed)));
        assert_eq!(info.error.unwrap(), "cancelled by app; undo.b#1 failed: ruled failed by app: the booking stands");
        assert_eq!(world.order(), ["a", "b", "undo.b", "undo.a"]);
        assert_verifies(&client).await;
    }
}
