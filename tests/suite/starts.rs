//! Starting runs, and what a worker takes on.

use futures::future::join_all;
use waypost::log::Kind;
use waypost::{ClientError, Json, Need, Reason, Registry, Ruling, Run, Status, Workflow};

use crate::support::*;

const ECHO: Workflow<u64, u64> = Workflow::new("echo");

fn registry(world: &World) -> Registry<World> {
    Registry::new(world.clone())
        .workflow(ECHO, async |run: &Run<World>, n: u64| Ok(run.step("echo", &n, echo).await?))
        .workflow("gated", async |run: &Run<World>, n: u64| Ok(run.step("gated", &n, gated).await?))
        .workflow("waiter", async |run: &Run<World>, (): ()| Ok(run.recv::<u64>("go").await))
}

on_both_stores! {
    async fn fifty_starts_with_one_id_while_a_worker_boots_make_one_run(db: Db) {
        let (world, client) = (World::default(), db.client().await);
        let beside_a_worker = async {
            let worker = db.worker(registry(&world)).await;
            let client = worker.client();
            (join_all((0..25).map(|_| client.start(ECHO, &7).id("r").into_future())).await, worker)
        };
        let from_afar = join_all((0..25).map(|_| client.start(ECHO, &7).id("r").into_future()));
        let ((near, worker), far) = tokio::join!(beside_a_worker, from_afar);
        let runs: Vec<_> = near.into_iter().chain(far).map(Result::unwrap).collect();
        assert_eq!(runs.iter().filter(|run| run.created()).count(), 1);
        assert!(join_all(runs.into_iter().map(|run| run.result())).await.iter().all(|result| *result == Ok(7)));
        assert_eq!(world.keys("echo").len(), 1);
        assert_eq!(count_events(&client, "r", |kind| matches!(kind, Kind::Claimed { .. })).await, 1);

        for client in [client, worker.client()] {
            assert_contains(client.start(ECHO, &8).id("r").await.unwrap_err(), "another input: the value was 7, is now 8");
            assert_contains(client.start("gated", &7).id("r").await.unwrap_err(), "as a run of echo");
        }
        assert!(world.keys("gated").is_empty());
    }

    async fn a_run_that_no_worker_has_is_kept_and_says_so(db: Db) {
        let _other = db.worker(Registry::new(()).workflow("other", async |_: &Run, (): ()| Ok(()))).await;
        let client = db.client().await;
        let run = client.start(ECHO, &7).await.unwrap();
        let info = client.show(run.id()).await.unwrap();
        assert_eq!((info.run.status, info.needs), (Status::Queued, vec![Need::Worker]));
        let _worker = db.worker(registry(&World::default())).await;
        assert_eq!(run.result().await, Ok(7));
    }

    async fn an_input_of_the_wrong_type_blocks_the_run_with_the_cause(db: Db) {
        let worker = db.worker(registry(&World::default())).await;
        let client = worker.client();
        client.start("echo", "seven").id("r").await.unwrap();
        assert_contains(interrupted(&client, "r", Reason::Diverged).await.error.unwrap(), "invalid type: string \"seven\"");
        client.resolve("r", Ruling::Retry).await.unwrap();
        interrupted(&client, "r", Reason::Diverged).await;
        client.resolve("r", Ruling::Fail).await.unwrap();
        assert!(matches!(client.result::<Json>("r").await, Err(ClientError::RunFailed { .. })));
        assert_verifies(&client).await;
    }

    async fn what_cannot_be_stored_is_refused_by_name(db: Db) {
        let client = db.client().await.max_payload(10);
        assert_contains(client.start("w", "123456789").await.unwrap_err(), "the input is 11 bytes, over the limit of 10");
        assert_contains(client.start("w", &f64::NAN).await.unwrap_err(), "contains NaN");
        assert_contains(client.start("w", &1).id("x".repeat(256)).await.unwrap_err(), "the run id is 256 bytes");
        assert_contains(client.start("w", &1).id("a\0b").await.unwrap_err(), "the run id contains '\\0'");
        assert_contains(client.start("", &1).await.unwrap_err(), "the workflow's name is empty");
        assert_contains(client.result::<u8>("absent").await.unwrap_err(), "there is no run absent");
        assert_eq!(client.verify(None).await.unwrap().runs, 0);

        let twice = registry(&World::default()).workflow("echo", async |_: &Run<World>, (): ()| Ok(()));
        assert_contains(db.builder(twice).await.start().await.err().unwrap(), "\"echo\" is used twice");
    }

    async fn concurrency_bounds_the_runs_held_and_parked_runs_hold_no_slot(db: Db) {
        let world = World::default();
        let worker = db.builder(registry(&world)).await.concurrency(2).start().await.unwrap();
        let client = worker.client();
        for id in ["a", "b", "c"] {
            client.start("waiter", &()).id(id).await.unwrap();
            until_status(&client, id, Status::Waiting).await;
        }
        let runs = join_all((0..6).map(|n| client.start("gated", &n).into_future())).await;
        world.called("gated", 2).await;
        assert_eq!(db.sql("select id from @runs where status = 'queued'").await.unwrap().len(), 4);
        assert_eq!(world.keys("gated").len(), 2);
        world.open_gate();
        assert!(join_all(runs.into_iter().map(|run| run.unwrap().result())).await.iter().all(Result::is_ok));
    }
}
