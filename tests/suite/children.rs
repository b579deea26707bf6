//! Child runs, and progress in plain workflows.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use waypost::{Cursor, Entry, Error, Registry, Result, Run, Status, Step, Worker, Workflow};

use crate::support::*;

const SQUARE: Workflow<u64, u64> = Workflow::new("square");

async fn square(run: &Run<World>, n: u64) -> Result<u64> {
    match n {
        13 => Err(Error::fatal("unlucky")),
        100.. => Ok(run.recv("never").await),
        _ => Ok(run.step("square", &(n * n), echo).idempotent().await?),
    }
}

async fn sum(run: &Run<World>, count: u64) -> Result<u64> {
    Ok(stream::iter(0..count)
        .map(|n| run.child(SQUARE, &n))
        .buffer_unordered(5)
        .fold(0, async |sum, square| sum + square.unwrap_or(0))
        .await)
}

fn registry(world: &World) -> Registry<World> {
    Registry::new(world.clone()).workflow(SQUARE, square).workflow("sum", sum)
}

on_both_stores! {
    async fn a_fan_out_finishes_on_one_slot_and_a_childs_failure_is_the_parents_to_handle(db: Db) {
        let worker = db.builder(registry(&World::default())).await.concurrency(1).start().await.unwrap();
        let client = worker.client();
        assert_eq!(client.start("sum", &20).await.unwrap().result().await.unwrap().as_str(), (2470 - 169).to_string());
        assert_verifies(&client).await;
    }

    async fn a_crash_at_any_commit_starts_each_child_once_and_loses_no_result(db: Db) {
        for freeze_at in 0..18 {
            let (db, world, moments, frozen) = (db.sibling(), World::default(), AtomicUsize::new(0), World::default());
            let noted = frozen.clone();
            let store = Tap::on(db.store().await, move |moment| {
                let freezes = !matches!(moment, Moment::AfterClaim(_)) && moments.fetch_add(1, SeqCst) >= freeze_at;
                freezes.then(|| noted.note("frozen", ""));
                async move { if freezes { std::future::pending().await } else { Ok(()) } }
            });
            let doomed = Worker::builder(store, registry(&world)).poll_interval(Duration::from_millis(10)).drain_timeout(Duration::ZERO);
            let (client, doomed) = (db.client().await, doomed.start().await.unwrap());
            client.start("sum", &3).id("r").await.unwrap();
            frozen.called("frozen", 1).await;
            let _ = doomed.drain().await;
            let worker = db.worker(registry(&world)).await;
            assert_eq!(worker.client().result("r").await, Ok(5));
            until(async || db.sql("select status from @runs").await.unwrap() == ["completed"; 4]).await;
            assert_verifies(&client).await;
        }
    }

    async fn a_child_that_loses_a_race_is_cancelled_and_a_detached_one_is_left_alone(db: Db) {
        let racing = async |run: &Run<World>, (): ()| {
            let detached = run.child(SQUARE, &100).detached().await;
            tokio::select! { _ = run.child(SQUARE, &101) => {}, _ = run.child(SQUARE, &2) => {} }
            Ok(detached)
        };
        let worker = db.worker(registry(&World::default()).workflow("racing", racing)).await;
        let client = worker.client();
        let detached: String = client.start("racing", &()).await.unwrap().result().await.unwrap().decode().unwrap();
        until(async || db.sql("select status from @runs order by 1").await.unwrap() == ["cancelled", "completed", "completed", "waiting"]).await;
        assert_eq!(client.show(&detached).await.unwrap().run.status, Status::Waiting);
    }

    async fn a_parent_that_is_ruled_failed_cancels_its_children(db: Db) {
        let broken = async |run: &Run<World>, (): ()| {
            tokio::select! { _ = run.child(SQUARE, &100) => Ok(()), () = run.recv("go") => panic!("a bug") }
        };
        let worker = db.worker(registry(&World::default()).workflow("broken", broken)).await;
        let client = worker.client();
        client.start("broken", &()).id("r").await.unwrap();
        until(async || db.sql("select status from @runs").await.unwrap() == ["waiting"; 2]).await;
        client.signal("r", "go", &()).await.unwrap();
        interrupted(&client, "r", waypost::Reason::Diverged).await;
        client.resolve("r", waypost::Ruling::Fail).await.unwrap();
        until(async || db.sql("select status from @runs order by 1").await.unwrap() == ["cancelled", "failed"]).await;
    }

    async fn a_plain_steps_progress_reaches_another_client_while_it_runs(db: Db) {
        let (world, _, _worker) = begin(&db, async |run: &Run<World>, (): ()| {
            let body = async |step: Step<World>, ()| {
                (1..=3).for_each(|percent| step.progress(&percent));
                gated(step, ()).await
            };
            Ok(run.step("import", &(), body).await?)
        })
        .await;
        let reader = db.client().await;
        let entries = reader.stream("r", Cursor::default()).inspect_ok(|(cursor, _)| if cursor.number == 3 { world.open_gate() });
        let label = |(cursor, entry): (Cursor, Entry)| match entry {
            Entry::Event(_) => cursor.seq.to_string(),
            Entry::Progress(progress) => format!("{}%", progress.data),
        };
        assert_eq!(entries.map_ok(label).try_collect::<Vec<_>>().await.unwrap().join(" "), "1 2 3 1% 2% 3% 4 5");
        assert_eq!(reader.stream("r", "3.2".parse().unwrap()).map_ok(label).try_collect::<Vec<_>>().await.unwrap().join(" "), "3% 4 5");
    }
}
