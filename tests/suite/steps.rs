//! What becomes of a step's errors, doubts, approvals and rulings.

use std::time::Duration;

use futures::TryStreamExt;
use waypost::log::{Finding, Kind};
use waypost::{
    Approval, ClientError, Decision, Error, Found, Reason, Registry, Result, Retry, Ruling, Run, Status,
    Step, StepError,
};

use crate::support::*;

const BRIEF: Duration = Duration::from_millis(1);
const QUICK: Retry = Retry::attempts(3).backoff(BRIEF, BRIEF);

/// Fails with an unknown outcome on its first call.
async fn cut_off_once(step: Step<World>, (): ()) -> Result<u64> {
    if note(&step) == 1 { Err(std::io::Error::other("connection reset"))? } else { Ok(7) }
}

async fn always_busy(step: Step<World>, (): ()) -> Result<u64> {
    Err(Error::retryable(format_args!("busy {}", note(&step))))
}

on_both_stores! {
    async fn an_error_a_panic_and_a_timeout_each_leave_an_undeclared_step_in_doubt(db: Db) {
        let (world, client, _worker) = begin(&db, async |run: &Run<World>, (): ()| {
            let panics = async |step: Step<World>, ()| -> Result<u64> { panic!("call {}", note(&step)) };
            let hangs = run.step("hangs", &0, gated).timeout(Duration::from_millis(500));
            let (a, b, c) = tokio::join!(run.step("errs", &(), cut_off_once), run.step("panics", &(), panics), hangs);
            Ok((a?, b.unwrap_err().to_string(), c?))
        })
        .await;
        let needs = format!("{:?}", interrupted(&client, "r", Reason::RecoveryRequiresHitl).await.needs);
        ["connection reset", "panicked: call 1", "timed out"].iter().for_each(|error| assert_contains(&needs, error));

        assert_contains(client.resolve("r", Ruling::Retry).await.unwrap_err(), "3 actions await a ruling");
        client.resolve("r", Ruling::Retry).action("errs#1").await.unwrap();
        client.resolve("r", Ruling::Fail).action("panics").comment("no use").await.unwrap();
        client.resolve("r", Ruling::Done).action("hangs").result(&9).await.unwrap();
        assert_eq!(client.result("r").await, Ok((7, "panics#1 failed: ruled failed by app: no use".to_owned(), 9)));
        assert_eq!(["errs", "panics", "hangs"].map(|name| world.keys(name).len()), [2, 1, 1]);
        assert_verifies(&client).await;
    }

    async fn an_idempotent_step_is_retried_with_its_key_until_the_key_expires(db: Db) {
        let (world, client, _worker) = begin(&db, async |run: &Run<World>, (): ()| {
            run.step("kept", &(), cut_off_once).idempotent().retry(QUICK).await?;
            Ok(run.step("forgotten", &(), cut_off_once).idempotent_for(BRIEF).await?)
        })
        .await;
        assert_contains(format!("{:?}", interrupted(&client, "r", Reason::RecoveryRequiresHitl).await.needs), "key has expired");
        let (kept, forgotten) = (world.keys("kept"), world.keys("forgotten"));
        assert!(kept.len() == 2 && kept[0] == kept[1] && forgotten.len() == 1 && forgotten[0] != kept[0]);
    }

    async fn used_up_attempts_block_the_run_unless_the_policy_hands_over_the_error(db: Db) {
        let (world, client, _worker) = begin(&db, async |run: &Run<World>, (): ()| {
            let fatal = run.step("fatal", &(), async |_, ()| Err::<(), _>(Error::fatal("no such account"))).idempotent().await;
            assert!(matches!(fatal, Err(StepError::Failed { message, .. }) if message == "no such account"));
            let handed = run.step("handed", &(), always_busy).retry(QUICK.then_fail()).await;
            assert!(matches!(handed, Err(StepError::Exhausted { message, .. }) if message == "busy 3"));
            Ok(run.step("blocked", &(), always_busy).retry(QUICK).await?)
        })
        .await;
        assert_eq!(interrupted(&client, "r", Reason::RetriesExhausted).await.error.unwrap(), "busy 3");
        client.resolve("r", Ruling::Retry).await.unwrap();
        assert_eq!(interrupted(&client, "r", Reason::RetriesExhausted).await.error.unwrap(), "busy 6");
        assert_eq!(world.keys("handed").len(), 3);
    }

    async fn a_check_decides_before_a_person_is_asked(db: Db) {
        let (world, client, _worker) = begin(&db, async |run: &Run<World>, (): ()| {
            let checked = |name, found: Found<u64>| {
                let check = move |step: Step<World>, ()| {
                    let (calls, found) = (step.app().note(&format!("check {name}"), step.idempotency_key()), found.clone());
                    async move { if calls == 1 { Err(Error::unknown("the bank is down")) } else { Ok(found) } }
                };
                let step = run.step(name, &(), cut_off_once).check(check).retry(QUICK);
                step.timeout(Duration::from_millis(500)).settling_time(Duration::from_millis(100))
            };
            assert_eq!((checked("done", Found::Done(1)).await?, checked("not done", Found::NotDone).await?), (1, 7));
            Ok(checked("unknown", Found::Unknown).await?)
        })
        .await;
        assert_contains(format!("{:?}", interrupted(&client, "r", Reason::RecoveryRequiresHitl).await.needs), "visible by");
        assert_eq!(["done", "not done", "unknown"].map(|name| world.keys(name).len()), [1, 2, 1]);
        assert_eq!(world.keys("check done")[0], world.keys("done")[0]);

        let log: Vec<_> = events(&client, "r").await.into_iter().filter(|e| e.kind.key().is_some_and(|k| k.name() == "not done")).collect();
        let retry = log.iter().position(|event| matches!(event.kind, Kind::AttemptStarted { attempt: 2, .. })).unwrap();
        assert!(matches!(log[retry - 1].kind, Kind::Checked { finding: Finding::NotDone, began, .. } if began.0 >= log[0].time.0 + 600));
    }

    async fn a_result_one_byte_over_the_limit_blocks_its_step_and_does_not_repeat_it(db: Db) {
        let (world, client, _worker) = begin(&db, async |run: &Run<World>, (): ()| {
            let text = async |step: Step<World>, length: usize| Ok((note(&step), "x".repeat(length)).1);
            run.step("fits", &98, text).await?;
            Ok(run.step("report", &99, text).idempotent().await?)
        })
        .await;
        let error = interrupted(&client, "r", Reason::RecoveryRequiresHitl).await.error.unwrap();
        assert_eq!(error, "the result of report#1 is 101 bytes, over the limit of 100");

        client.resolve("r", Ruling::Done).result(&5).await.unwrap();
        assert_contains(interrupted(&client, "r", Reason::RecoveryRequiresHitl).await.error.unwrap(), "has the wrong type");
        client.resolve("r", Ruling::Done).result("short").await.unwrap();
        assert_eq!((client.result("r").await, world.keys("report").len()), (Ok("short".to_owned()), 1));
    }

    async fn nobody_can_rule_on_a_step_that_is_still_running(db: Db) {
        let (world, client, _worker) = begin(&db, async |run: &Run<World>, (): ()| Ok(run.step("gated", &1, gated).await?)).await;
        world.called("gated", 1).await;
        assert_contains(client.resolve("r", Ruling::Retry).await.unwrap_err(), "gated#1 may still be running");
        assert_eq!(client.show("r").await.unwrap().needs, []);
        world.open_gate();
        assert_eq!((client.result("r").await, world.keys("gated").len()), (Ok(1), 1));
    }

    async fn a_decision_is_final_at_once_with_no_worker_running(db: Db) {
        let workflow = async |run: &Run<World>, (): ()| {
            let pay = |amount: u64| run.step("pay", &amount, echo).approval(Approval::plain());
            let (first, second) = tokio::join!(pay(1), pay(2));
            Ok((first.unwrap_err().to_string(), second?))
        };
        let (world, client, worker) = begin(&db, workflow).await;
        interrupted(&client, "r", Reason::ApprovalRequired).await;
        worker.drain().await.unwrap();
        let open = async || client.approvals(Some("r")).try_collect::<Vec<_>>().await.unwrap();
        let [first, second] = &open().await[..] else { panic!("two requests should be open") };
        assert_eq!((second.action.as_str(), second.input.as_str()), ("pay#2", "2"));

        let approve = || client.decide(second.id, Decision::Approve).into_future();
        assert!(matches!(tokio::join!(approve(), approve()), (Ok(_), Ok(_))));
        assert!(matches!(client.decide(second.id, Decision::Reject).await, Err(ClientError::DecisionRefused { .. })));
        client.clone().acting_as("auditor").decide(first.id, Decision::Reject).comment("too small").await.unwrap();
        assert!(open().await.is_empty());
        assert_eq!(client.show("r").await.unwrap().run.status, Status::Queued);
        let decisions = db.sql("select action || ' ' || decision || ' ' || actor from @decisions order by action").await.unwrap();
        assert_eq!(decisions, ["pay#1 reject auditor", "pay#2 approve app"]);

        let _worker = db.worker(Registry::new(world.clone()).workflow("w", workflow)).await;
        assert_eq!(client.result("r").await, Ok(("pay#1 was rejected by auditor: too small".to_owned(), 2)));
        assert_eq!(world.keys("pay").len(), 1);
    }

    async fn a_request_that_loses_a_race_is_withdrawn(db: Db) {
        let (world, client, _worker) = begin(&db, async |run: &Run<World>, (): ()| {
            tokio::select! {
                _ = run.step("pay", &1, echo).approval(Approval::plain()) => {}
                () = run.recv("never mind") => {}
            }
            Ok(run.recv::<u8>("end").await)
        })
        .await;
        interrupted(&client, "r", Reason::ApprovalRequired).await;
        let request = Box::pin(client.approvals(None)).try_next().await.unwrap().unwrap();
        client.signal("r", "never mind", &()).await.unwrap();
        until_status(&client, "r", Status::Waiting).await;
        assert_eq!(Box::pin(client.approvals(None)).try_next().await, Ok(None));
        assert_contains(client.decide(request.id, Decision::Approve).await.unwrap_err(), "no longer awaits it");
        assert!(world.keys("pay").is_empty());
    }
}
