//! Signals between runs, published state, questions, callbacks and heartbeats.

use std::time::Duration;

use waypost::log::Kind;
use waypost::{ClientError, Error, Need, Question, Registry, Result, Retry, Run, Signal, Status, Step};

use crate::crashes::{at_each_moment, doomed};
use crate::support::*;

const ADD: Signal<Question<u64, u64>> = Signal::new("add");

async fn counter(run: &Run, mut total: u64) -> Result<u64> {
    while total < 10 {
        let question = run.recv(ADD).await;
        total += question.value;
        run.publish(&total).await;
        run.reply(&question, &total).await;
    }
    Ok(total)
}

async fn call_back(run: &Run, patience_ms: u64) -> Result<Option<String>> {
    let callback = run.callback::<String>().await;
    run.publish(&callback.token()).await;
    let value = run.recv(callback).timeout(Duration::from_millis(patience_ms)).await;
    run.recv::<()>("end").await;
    Ok(value)
}

async fn tell(run: &Run, other: String) -> Result<()> {
    Ok(run.signal(&other, "end", &()).await?)
}

/// Each attempt does one more item and then fails, or on the second falls silent.
async fn import(step: Step, items: u64) -> Result<u64> {
    let done = step.saved::<u64>()?.unwrap_or(0) + 1;
    step.heartbeat(&done)?;
    match done {
        2 => std::future::pending().await,
        _ if done < items => Err(Error::retryable("again")),
        _ => Ok(done),
    }
}

fn registry() -> Registry {
    let registry = Registry::new(())
        .workflow("counter", counter)
        .workflow("call_back", call_back)
        .workflow("tell", tell);
    registry.workflow("take", async |run: &Run, (): ()| Ok(run.take_signals(&["go"]).await.len())).workflow(
        "import",
        async |run: &Run, items: u64| {
            let quick = Retry::attempts(9).backoff(Duration::from_millis(1), Duration::from_millis(1));

            Ok(run
                .step("import", &items, import)
                .idempotent()
                .retry(quick)
                .heartbeat_timeout(Duration::from_millis(50))
                .await?)
        },
    )
}

async fn token(client: &waypost::Client, id: &str) -> String {
    until(async || client.published::<String>(id).await.unwrap().is_some()).await;
    client.published(id).await.unwrap().unwrap()
}

#[tokio::test]
#[ignore = "not a test: the body of worker processes"]
async fn worker_process() {
    doomed(registry()).await;
}

on_both_stores! {
    async fn a_question_is_answered_once_and_its_state_is_read_with_no_worker(db: Db) {
        let (worker, client) = (db.worker(registry()).await, db.client().await);
        client.start("counter", &0).id("r").await.unwrap();
        assert_eq!(client.published::<u64>("r").await.unwrap(), None);
        assert_eq!(client.ask("r", ADD, &2).id("a").await.unwrap(), 2);
        assert_eq!(db.cli(&["ask", "r", "add", "--payload", "3"]).await.exits(0).stdout.trim(), "5");
        assert_eq!(client.ask("r", ADD, &2).id("a").await.unwrap(), 2);
        assert!(matches!(client.ask("r", ADD, &1).id("a").await, Err(ClientError::SignalConflict { .. })));
        worker.drain().await.unwrap();
        assert_eq!(db.cli(&["show", "r", "--json"]).await.exits(0).json()["published"], 5);
        db.cli(&["ask", "r", "add", "--payload", "9", "--timeout", "500ms"]).await.refuses(3, "no reply yet");
        let late = async {
            until(async || db.sql("select cast(inbox as text) from @run").await.unwrap() == ["4"]).await;
            db.worker(registry()).await
        };
        assert!(matches!(tokio::join!(client.ask("r", ADD, &1), late).0, Err(ClientError::NoReply { .. })));
        assert_eq!(client.published::<u64>("r").await.unwrap(), Some(14));
    }

    async fn a_token_works_once_and_only_while_it_is_awaited(db: Db) {
        let (_worker, client) = (db.worker(registry()).await, db.client().await);
        client.start("call_back", &600_000).id("r").await.unwrap();
        let secret = token(&client, "r").await;
        assert_contains(client.complete("wpc_guess", "x").await.unwrap_err(), "no run has that token");
        assert_eq!(db.cli(&["complete", &secret, "--payload", "\"paid\"", "--json"]).await.exits(0).json()["sent"], true);
        assert_contains(client.complete(&secret, "other").await.unwrap_err(), "has been used");
        client.start("tell", "r").await.unwrap().result().await.unwrap();
        assert_eq!(client.result::<String>("r").await.unwrap(), "paid");
        assert!(!client.complete(&secret, "paid").await.unwrap());
        assert_contains(client.start("tell", "r").await.unwrap().result().await.unwrap_err(), "run r has ended");

        client.start("call_back", &1).id("late").await.unwrap();
        let secret = token(&client, "late").await;
        until_status(&client, "late", Status::Waiting).await;
        assert_contains(client.complete(&secret, "x").await.unwrap_err(), "no longer awaits");
        assert_verifies(&client).await;
    }

    async fn a_fork_never_has_its_sources_token(db: Db) {
        let (world, client, _worker) = begin(&db, async |run: &Run<World>, (): ()| {
            let callback = run.callback::<u64>().await;
            let hand_out = async |step: Step<World>, token: String| Ok(step.app().note("token", &token));
            run.step("ask", &callback.token(), hand_out).await?;
            run.step("later", &(), echo).await?;
            Ok(run.recv(callback).await)
        })
        .await;
        assert!(matches!(until_status(&client, "r", Status::Waiting).await.needs[..], [Need::Callback { .. }]));
        assert_contains(client.fork("r", "later").await.unwrap_err(), "fork at ask#1 or before");
        client.fork("r", "ask").id("fork").await.unwrap();
        world.called("token", 2).await;
        for (number, (id, token)) in ["r", "fork"].into_iter().zip(world.keys("token")).enumerate() {
            client.complete(&token, &number).await.unwrap();
            assert_eq!(client.result::<usize>(id).await.unwrap(), number);
        }
        assert_contains(client.signal("r", "callback.0", &1).await.unwrap_err(), "reserved");
    }

    async fn a_run_that_is_started_for_a_signal_begins_with_it(db: Db) {
        let (_worker, client) = (db.worker(registry()).await, db.client().await);
        for id in (0..20).map(|number| number.to_string()) {
            client.signal(&id, "go", &1).or_start(client.start("take", &())).await.unwrap();
            assert_eq!(client.result::<usize>(&id).await.unwrap(), 1);
        }
        db.cli(&["signal", "c", "go", "--payload", "1", "--or-start", "take", "--input", "null", "--label", "a=b"]).await.exits(0);
        assert_eq!(client.result::<usize>("c").await.unwrap(), 1);
    }

    async fn a_retry_starts_from_the_last_heartbeat_and_silence_ends_an_attempt(db: Db) {
        let worker = db.worker(registry()).await;
        assert_eq!(worker.client().start("import", &4).id("r").await.unwrap().result().await.unwrap().as_str(), "4");
        assert_eq!(count_events(&worker.client(), "r", |kind| matches!(kind, Kind::AttemptStarted { .. })).await, 4);
        assert_contains(db.cli(&["log", "r"]).await.stdout, "its heartbeats stopped");
    }

    async fn a_worker_that_dies_at_any_commit_repeats_and_loses_nothing(db: Db) {
        at_each_moment(&db, "talking::worker_process", async |db| {
            let client = db.client().await;
            client.start("counter", &9).id("c").await.unwrap();
            assert_eq!(client.ask("c", ADD, &2).await.unwrap(), 11);
            client.start("call_back", &600_000).id("b").await.unwrap();
            assert!(client.complete(&token(&client, "b").await, "paid").await.unwrap());
            client.start("tell", "b").await.unwrap().result().await.unwrap();
            assert_eq!(client.result::<String>("b").await.unwrap(), "paid");
            assert_eq!(client.start("import", &3).id("i").await.unwrap().result().await.unwrap().as_str(), "3");
            assert_eq!(count_events(&client, "i", |kind| matches!(kind, Kind::Heartbeat { .. })).await, 3);
            assert_verifies(&client).await;
        })
        .await;
    }
}
