//! Rulings, pausing, halting and forking, singly and in bulk.

use std::time::Duration;

use serde_json::json;
use waypost::{
    Approval, Decision, Error, Need, Reason, Registry, Result, Resume, Retry, Ruling, Run, Status, Step,
    Undo, Worker,
};

use crate::support::*;

async fn three_steps(run: &Run<World>, (): ()) -> Result<u8> {
    run.step("a", &1, gated).await?;
    run.step("look", &2, echo).read_only().await?;
    Ok(run.step("b", &3, echo).await?)
}

/// A worker that gets no hint and never polls.
async fn deaf_worker(db: &Db, world: &World) -> Worker {
    let store = Tap::on(db.store().await, |_| async { Ok(()) });
    let builder = Worker::builder(store, Registry::new(world.clone()).workflow("w", three_steps));
    builder.poll_interval(Duration::from_secs(3600)).start().await.unwrap()
}

on_both_stores! {
    async fn retrying_a_step_that_used_up_its_attempts_leaves_the_finished_one_alone(db: Db) {
        let (world, client, _worker) = begin(&db, async |run: &Run<World>, (): ()| {
            run.step("a", &1, echo).await?;
            let flaky = async |step: Step<World>, ()| if note(&step) < 3 { Err(Error::retryable("down")) } else { Ok(2) };
            Ok(run.step("b", &(), flaky).retry(Retry::attempts(2).backoff(Duration::ZERO, Duration::ZERO)).await?)
        })
        .await;
        interrupted(&client, "r", Reason::RetriesExhausted).await;
        let plan = client.plan("r").await.unwrap().entries;
        assert_eq!([plan[0].action, plan[1].action], [Resume::SkipCompleted, Resume::RequireHitl]);
        db.cli(&["resolve", "r", "retry"]).await.exits(0);
        assert_eq!((client.result("r").await, world.keys("a").len()), (Ok(2), 1));
    }

    async fn a_retry_that_is_sent_twice_does_not_run_the_step_twice(db: Db) {
        let (world, client, _worker) = begin(&db, async |run: &Run<World>, (): ()| {
            Ok(run.step("pay", &5, async |step: Step<World>, _| Err::<(), _>(Error::unknown(note(&step)))).await?)
        })
        .await;
        interrupted(&client, "r", Reason::RecoveryRequiresHitl).await;
        assert_contains(db.cli(&["show", "r"]).await.stdout, &world.keys("pay")[0]);
        client.resolve("r", Ruling::Retry).await.unwrap();
        interrupted(&client, "r", Reason::RecoveryRequiresHitl).await;
        assert_contains(client.resolve("r", Ruling::Retry).await.unwrap_err(), "attempt 2");
        assert_contains(client.resolve("r", Ruling::Fail).attempt(1).await.unwrap_err(), "attempt 2");
        assert_eq!(world.keys("pay").len(), 2);
        db.cli(&["resolve", "r", "retry", "--attempt", "2"]).await.exits(0);
        world.called("pay", 3).await;
    }

    async fn no_step_begins_once_a_pause_has_returned(db: Db) {
        let (world, client) = (World::default(), db.client().await);
        let deaf = deaf_worker(&db, &world).await;
        deaf.client().start("w", &()).id("r").await.unwrap();
        world.called("a", 1).await;
        assert_eq!((client.pause("r").await, client.pause("r").await), (Ok(true), Ok(false)));
        world.open_gate();
        interrupted(&client, "r", Reason::Paused).await;
        client.signal("r", "ignored", &()).await.unwrap();
        assert_eq!((interrupted(&client, "r", Reason::Paused).await.needs, world.order()), (vec![Need::Resume], vec!["a".into()]));

        let _worker = host(&db, &world, "first", three_steps).await;
        client.resume("r").await.unwrap();
        assert_eq!((client.result("r").await, world.order().len()), (Ok(3), 3));
        assert_verifies(&client).await;
    }

    async fn no_effect_begins_once_a_halt_has_returned_and_lifting_it_needs_no_other_command(db: Db) {
        let (world, client) = (World::default(), db.client().await);
        let deaf = deaf_worker(&db, &world).await;
        deaf.client().start("w", &()).id("r").await.unwrap();
        world.called("a", 1).await;
        db.cli(&["halt", "--workflow", "other"]).await.refuses(0, "is it spelled right?");
        db.cli(&["halt", "--workflow", "w"]).await.exits(0);
        db.cli(&["halt", "--action", "b"]).await.exits(0);
        world.open_gate();
        assert!(matches!(&interrupted(&client, "r", Reason::Paused).await.needs[..], [Need::Lift { action, .. }] if action.name() == "b"));

        let _worker = host(&db, &world, "first", three_steps).await;
        client.start("w", &()).id("new").await.unwrap();
        interrupted(&client, "new", Reason::Paused).await;
        assert_eq!(world.order(), ["a", "look"]);
        db.cli(&["halt", "--lift"]).await.refuses(1, "there is no halt on exactly");
        db.cli(&["halt", "--workflow", "w", "--lift"]).await.exits(0);
        world.called("look", 2).await;
        interrupted(&client, "new", Reason::Paused).await;
        assert_eq!((world.keys("b").len(), db.cli(&["halt", "--list", "--json"]).await.lines().len()), (0, 2));

        db.cli(&["halt", "--action", "b", "--lift"]).await.exits(0);
        assert_eq!((client.result("r").await, client.result("new").await, world.keys("b").len()), (Ok(3), Ok(3), 2));
        assert_verifies(&client).await;
    }

    async fn a_fork_shows_what_would_repeat_keeps_earlier_results_and_carries_no_approval(db: Db) {
        let (world, client, _worker) = begin(&db, async |run: &Run<World>, (): ()| {
            let (patched, drawn, sent) = (run.patched("p"), run.random().await, run.recv::<u8>("go").await);
            let _ = run.step("fails", &(), async |_, ()| Err::<(), _>(Error::fatal("no"))).await;
            run.step("reserve", &1, echo).await?;
            run.step("pay", &2, echo).approval(Approval::by("finance")).await?;
            run.step("look", &3, echo).read_only().await?;
            Ok((patched, drawn, sent))
        })
        .await;
        client.signal("r", "go", &7).await.unwrap();
        let approver = person(&client, "approver", &["finance"]).await;
        approver.decide(request(&client).await.id, Decision::Approve).await.unwrap();
        let original: (bool, u64, u8) = client.result("r").await.unwrap();

        assert_eq!(db.cli(&["fork", "r", "--at", "reserve", "--dry-run", "--json"]).await.json()["repeats"], json!(["reserve#1", "pay#1"]));
        db.cli(&["fork", "r", "--at", "pay#1"]).await.refuses(1, "would repeat the effects of pay#1");
        db.cli(&["fork", "r", "--at", "absent"]).await.refuses(1, "it has no action absent");
        assert_eq!(client.verify(None).await.unwrap().runs, 1);
        for created in [true, false] {
            let forked = db.cli(&["fork", "r", "--at", "pay#1", "--id", "f", "--yes", "--json", "--as", "operator"]).await.exits(0).json();
            assert_eq!((&forked["id"], &forked["created"]), (&json!("f"), &json!(created)));
        }

        let again = request(&client).await.id;
        assert_contains(person(&client, "app", &["finance"]).await.decide(again, Decision::Approve).await.unwrap_err(), "app asked for it");
        approver.decide(again, Decision::Approve).await.unwrap();
        assert_eq!((client.result("f").await, world.order()), (Ok(original), ["reserve", "pay", "look", "pay", "look"].map(String::from).into()));
        assert_ne!(world.keys("pay")[0], world.keys("pay")[1]);
        assert_eq!(client.result(&client.fork("f", "look").await.unwrap().id).await, Ok(original));
        assert_verifies(&client).await;
    }

    async fn a_fork_cannot_keep_a_result_that_was_compensated_for(db: Db) {
        let (_, client, _worker) = begin(&db, async |run: &Run<World>, (): ()| {
            run.step("reserve", &1, echo).compensate(Undo::with(async |_, _, _| Ok(()))).await?;
            Ok(run.step("pay", &(), async |_, ()| Err::<(), _>(Error::fatal("no"))).await?)
        })
        .await;
        client.wait("r").await.unwrap();
        assert_contains(client.fork("r", "pay").await.unwrap_err(), "fork at reserve#1 or before");
    }

    async fn a_fork_cannot_keep_an_approval_that_was_asked_on_its_own(db: Db) {
        let (_, client, _worker) = begin(&db, async |run: &Run<World>, (): ()| {
            let cents = run.approval("ok", &5, Approval::plain()).await?;
            Ok(run.step("pay", &cents, echo).await?)
        })
        .await;
        client.decide(request(&client).await.id, Decision::Approve).await.unwrap();
        client.wait("r").await.unwrap();
        assert_contains(client.fork("r", "pay").await.unwrap_err(), "fork at ok#1 or before");
    }

    async fn bulk_commands_take_the_filters_of_runs_and_can_be_rehearsed(db: Db) {
        let (world, client, _worker) = begin(&db, async |run: &Run<World>, (): ()| {
            let cut_off = async |step: Step<World>, _| if step.attempt() == 1 { Err(Error::unknown("cut")) } else { Ok(note(&step)) };
            futures::future::try_join_all([1, 2].map(|n| run.step("pay", &n, cut_off))).await?;
            Ok(run.recv::<u8>("never").await)
        })
        .await;
        client.start("w", &()).id("s").await.unwrap();
        client.start("other", &()).id("bystander").await.unwrap();
        let all_are = async |status| {
            until_status(&client, "r", status).await;
            until_status(&client, "s", status).await;
        };
        all_are(Status::Interrupted).await;
        db.cli(&["cancel"]).await.exits(2);
        let retry = ["resolve", "--reason", "recovery_requires_hitl", "retry", "--json"];
        assert_contains(&db.cli(&retry).await.exits(1).lines()[0]["error"], "2 actions await a ruling");
        assert_eq!(db.cli(&[&retry[..], &["--all", "--dry-run"]].concat()).await.exits(0).lines().len(), 4);
        db.cli(&["cancel", "--workflow", "w", "--dry-run"]).await.exits(0);
        assert_eq!(db.sql("select id from @inbox").await.unwrap().len() + world.order().len(), 0);

        db.cli(&[&retry[..], &["--all"]].concat()).await.exits(0);
        all_are(Status::Waiting).await;
        for (command, status) in [("pause", Status::Interrupted), ("resume", Status::Waiting), ("cancel", Status::Cancelled)] {
            assert_contains(db.cli(&[command, "--workflow", "w"]).await.exits(0).stdout, "2 runs matched, and 0 refused");
            all_are(status).await;
        }
        assert_eq!(db.cli(&["fork", "--status", "cancelled", "--at", "pay#1", "--yes", "--json"]).await.exits(0).lines().len(), 2);
        assert_eq!(client.show("bystander").await.unwrap().run.status, Status::Queued);
    }
}
