//! Workflows that start over.

use std::collections::HashSet;

use waypost::log::Kind;
use waypost::store::Part;
use waypost::{Registry, Result, Run, Status};

use crate::crashes::{at_each_moment, doomed};
use crate::exports::verdicts;
use crate::support::*;

/// Takes `each` signals and starts over, until it has `wanted`.
async fn collect(run: &Run<World>, (each, wanted, mut seen): (usize, usize, Vec<u64>)) -> Result<Vec<u64>> {
    run.accept_only(&["n"]);
    for _ in 0..each {
        seen.push(run.recv("n").await);
    }
    run.step("note", &(), echo).idempotent().await?;
    if seen.len() < wanted { run.continue_as_new(&(each, wanted, seen)) } else { Ok(seen) }
}

async fn parent(run: &Run<World>, (): ()) -> Result<waypost::Json> {
    Ok(run.child("countdown", &2).await?)
}

async fn countdown(run: &Run<World>, left: u64) -> Result<&'static str> {
    run.child("leaf", &left).await?;
    if left > 0 { run.continue_as_new(&(left - 1)) } else { Ok("done") }
}

fn registry(world: &World) -> Registry<World> {
    let registry = Registry::new(world.clone()).workflow("collect", collect).workflow("parent", parent);
    registry
        .workflow("countdown", countdown)
        .workflow("leaf", async |run: &Run<World>, n: u64| Ok(run.step("leaf", &n, echo).await?))
}

#[tokio::test]
#[ignore = "not a test: the body of worker processes"]
async fn worker_process() {
    doomed(registry(&World::default())).await;
}

on_both_stores! {
    async fn a_thousand_signals_arrive_once_and_in_order_across_ten_new_starts(db: Db) {
        let (world, client) = (World::default(), db.client().await);
        let _worker = db.worker(registry(&world)).await;
        client.start("collect", &(91, 1001, [0; 0])).id("r").subject("someone").await.unwrap();
        for number in 0..1000_u64 {
            assert!(client.signal("r", "n", &number).id(number).await.unwrap());
            assert!(number % 50 > 0 || !client.signal("r", "n", &0).id(0).await.unwrap());
        }
        world.called("note", 10).await;
        until_status(&client, "r", Status::Waiting).await;
        assert_contains(client.signal("r", "other", &0).await.unwrap_err(), "does not accept");
        assert_verifies(&client).await;
        let (store, id) = (db.store().await, ["r".into()]);
        let [current, all] = [store.load(&id, Part::Current).await.unwrap(), store.load(&id, Part::ALL).await.unwrap()];
        assert!(current[0].inbox.len() < 1000 && current[0].commits.len() < all[0].commits.len());
        assert_eq!(client.show("r").await.unwrap().subject.unwrap(), "someone");

        client.signal("r", "n", &1000).await.unwrap();
        assert_eq!(client.result::<Vec<u64>>("r").await.unwrap(), Vec::from_iter(0..=1000));
        assert_eq!(count_events(&client, "r", |kind| matches!(kind, Kind::Continued { .. })).await, 10);
        assert_eq!(HashSet::<_>::from_iter(world.keys("note")).len(), 11);
        db.cli(&["export", "r", "--out", "bundle"]).await.exits(0);
        assert_eq!(verdicts(&db, "bundle", &[]).await, [true; 2]);
        db.cli(&["erase", "r", "--yes"]).await.exits(0);
        assert_eq!(client.show("r").await.unwrap().input, None);
        assert_verifies(&client).await;
    }

    async fn a_child_that_starts_over_has_new_children_and_still_answers_its_parent(db: Db) {
        let world = World::default();
        let worker = db.worker(registry(&world)).await;
        let result = worker.client().start("parent", &()).await.unwrap().result().await.unwrap();
        assert_eq!((result.as_str(), world.keys("leaf").len()), ("\"done\"", 3));
        assert_verifies(&worker.client()).await;
    }

    async fn a_worker_that_dies_at_any_commit_loses_no_signal(db: Db) {
        at_each_moment(&db, "continuing::worker_process", async |db| {
            let client = db.client().await;
            for number in 0..4_u64 {
                client.signal("r", "n", &number).or_start(client.start("collect", &(2, 4, [0; 0]))).await.unwrap();
            }
            assert_eq!(client.result::<Vec<u64>>("r").await.unwrap(), [0, 1, 2, 3]);
            assert_verifies(&client).await;
        })
        .await;
    }
}
