//! The test kit finds what it says that it finds.

use std::sync::Mutex;
use std::time::Duration;

use waypost::testing::{Kit, KitError, replay};
use waypost::{Approval, Decision, Error, Registry, Result, Run, Status, Step, TokenSpec, Undo};

use crate::support::*;

type Effects = Mutex<Vec<String>>;

async fn effect(step: Step<Effects>, input: u64) -> Result<u64> {
    step.app().lock().unwrap().push(step.key().to_string());
    Ok(input)
}

async fn findings(registry: fn() -> Registry<Effects>) -> Vec<String> {
    Kit::new(registry).crash_everywhere("w", &(), |effects| effects.lock().unwrap().clone()).await.unwrap()
}

#[tokio::test]
async fn a_step_that_only_claims_to_be_idempotent_is_found() {
    let found = findings(|| {
        Registry::new(Effects::default()).workflow("w", async |run: &Run<Effects>, (): ()| {
            run.step("honest", &1, effect).await?;
            Ok(run.step("liar", &1, effect).idempotent().await?)
        })
    });
    assert_eq!(found.await, ["after a crash before the commit of completed, \"liar#1\" happened 2 times"]);
}

#[tokio::test]
async fn an_input_that_differs_on_replay_is_found() {
    let found = findings(|| {
        Registry::new(Effects::default()).workflow("w", async |run: &Run<Effects>, (): ()| {
            Ok(run.step("a", &uuid::Uuid::new_v4().as_u64_pair().1, effect).await?)
        })
    });
    assert_contains(&found.await[0], "the run diverged: the input of a#1 has changed");
}

#[tokio::test]
async fn a_sound_saga_with_parallel_steps_has_no_findings() {
    let found = findings(|| {
        Registry::new(Effects::default()).workflow("w", async |run: &Run<Effects>, (): ()| {
            let undo = || Undo::with(async |step, input, _| effect(step, input).await.map(drop));
            futures::future::try_join_all([1, 2].map(|n| run.step("book", &n, effect).compensate(undo())))
                .await?;
            run.sleep(Duration::from_secs(3600)).await;
            Err::<(), _>(Error::fatal("sold out"))
        })
    });
    assert_eq!(found.await, [""; 0]);
}

#[tokio::test]
async fn signals_and_skipped_time_follow_the_script() {
    const HOUR: Duration = Duration::from_secs(3600);
    let kit = || {
        Kit::new(|| {
            Registry::new(())
                .workflow("w", async |run: &Run, (): ()| Ok(run.recv::<u8>("go").timeout(2 * HOUR).await))
        })
    };
    assert_eq!(
        kit().skip(HOUR).signal("go", &7).run("w", &()).await.unwrap().output::<Option<u8>>().unwrap(),
        Some(7)
    );
    assert_eq!(kit().run("w", &()).await.unwrap().output::<Option<u8>>().unwrap(), None);
    assert_eq!(kit().cancel().run("w", &()).await.unwrap().info.run.status, Status::Cancelled);
    assert!(matches!(kit().skip(3 * HOUR).signal("go", &7).run("w", &()).await, Err(KitError::Script(_))));
}

#[tokio::test]
async fn a_log_saved_from_the_command_line_replays_against_the_code() {
    let db = Db::sqlite();
    let workflow = async |run: &Run<World>, (): ()| {
        Ok((run.step("a", &(), echo).await?, run.step("b", &1, echo).await?))
    };
    let (world, client, _worker) = begin(&db, workflow).await;
    client.wait("r").await.unwrap();
    let saved = db.cli(&["log", "r", "--json"]).await.stdout;

    for saved in [saved.clone(), format!("\u{feff}{}\r\n", saved.replace('\n', "\r\n"))] {
        replay(Registry::new(world.clone()).workflow("w", workflow), "r", &saved).unwrap();
    }
    let changed = Registry::new(world.clone())
        .workflow("w", async |run: &Run<World>, (): ()| Ok(run.step("b", &1, echo).await?));
    assert_contains(
        replay(changed, "r", &saved).unwrap_err(),
        "the log has a#1 next, but the code calls b#1",
    );
    assert_contains(
        replay(Registry::new(()), "r", &db.cli(&["log", "r"]).await.stdout).unwrap_err(),
        "line 1 is not an event",
    );
    assert_eq!(world.order(), ["a", "b"]);
}

#[tokio::test]
async fn a_mistake_in_the_test_itself_is_an_error_and_never_a_hang_or_a_pass() {
    let kit = || {
        Kit::new(|| {
            Registry::new(Effects::default()).workflow("w", async |run: &Run<Effects>, (): ()| {
                run.step("quote", &1, effect).await?;
                Ok(run
                    .step("pay", &1, effect)
                    .approval(waypost::Approval::plain().remind_every(Duration::from_secs(60)))
                    .await?)
            })
        })
    };
    assert_eq!(soon(kit().run("w", &())).await.unwrap().info.run.status, Status::Interrupted);
    assert_contains(
        kit().replace("qoute", |n: u64| Ok(n)).run("w", &()).await.err().unwrap(),
        "no step qoute ran",
    );
    for kit in [kit(), kit().replace("quote", |_: u64| Ok("a string"))] {
        assert_contains(
            &soon(kit.crash_everywhere("w", &(), |_| Vec::new())).await.unwrap()[0],
            "with no crash, the run did not end",
        );
    }
}

#[tokio::test]
async fn whoever_started_the_run_cannot_approve_it() {
    let kit = |starter| {
        let asks = async |run: &Run, (): ()| Ok(run.approval("ask", &(), Approval::by("finance")).await?);
        let kit = Kit::new(move || Registry::new(()).workflow("w", asks)).started_by(starter);
        kit.decide(TokenSpec::person("lead").role("finance"), Decision::Approve)
    };
    kit("clerk").run("w", &()).await.unwrap().output::<()>().unwrap();
    assert_contains(kit("lead").run("w", &()).await.err().unwrap(), "lead asked for it");
}
