use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::*;
use crate::limits::STEPS_IN_FLIGHT;

/// `tokio::select!` polls in random order, so each replay that involves it is tried many times.
const REPLAYS: usize = 40;

async fn branch(run: &Run, name: &str) -> Result<String> {
    let first = run.step(name, &name.to_owned(), echo).read_only().await?;
    let key = async |step: Step, input: String| Ok(format!("{input}:{}", step.key()));
    Ok(run.step("then", &first, key).read_only().await?)
}

#[test]
fn futures_unordered_keeps_its_pairing_after_a_crash() {
    let workflow = code(async |run: &Run, (): ()| {
        Ok(FuturesUnordered::from_iter([branch(run, "x"), branch(run, "y")])
            .map(Result::unwrap)
            .collect::<Vec<_>>()
            .await)
    });
    let mut live = Bench::start(Arc::clone(&workflow), &());
    live.finish("y#1");
    live.finish("x#1");
    let mut resumed = live.resume(workflow);
    resumed.finish_all();
    assert_eq!(resumed.output().unwrap(), r#"["y:then#1","x:then#2"]"#);
}

#[test]
fn tokio_select_keeps_its_pairing_and_its_winner_after_a_crash() {
    let workflow = code(async |run: &Run, (): ()| {
        let winner = tokio::select! { x = branch(run, "x") => x?, y = branch(run, "y") => y? };
        Ok((winner, run.recv::<u8>("end").await))
    });
    let mut live = Bench::start(Arc::clone(&workflow), &());
    ["y#1", "x#1", "then#2", "then#1"].into_iter().for_each(|key| live.finish(key));
    for _ in 0..REPLAYS {
        let mut resumed = live.resume(Arc::clone(&workflow));
        resumed.signal("end", &0);
        assert_eq!(resumed.output().unwrap(), r#"["x:then#2",0]"#);
    }
}

#[test]
fn namesakes_in_racing_branches_are_told_apart_by_input() {
    let workflow = code(async |run: &Run, (): ()| {
        let ask =
            async |bank: u8| run.step("quote", &bank, echo).read_only().await.map(|echoed| (bank, echoed));
        Ok(tokio::select! { one = ask(1) => one?, two = ask(2) => two?, three = ask(3) => three? })
    });
    let mut live = Bench::start(Arc::clone(&workflow), &());
    live.finish("quote#2");
    for _ in 0..REPLAYS {
        assert_eq!(live.resume(Arc::clone(&workflow)).output().unwrap(), live.output().unwrap());
    }
}

#[test]
fn a_losing_step_is_awaited_and_its_outcome_is_logged() {
    let workflow = code(async |run: &Run, (): ()| {
        futures::select! { _ = run.step("pay", &1, echo) => Ok("paid"), () = run.sleep(Duration::from_secs(1)) => Ok("late") }
    });
    let mut bench = Bench::start(Arc::clone(&workflow), &());
    bench.pass(1000);
    assert_eq!(bench.output(), None);
    assert_eq!(bench.resume(workflow).execution.closing().unwrap().change.status, Status::Interrupted);
    bench.finish("pay#1");
    assert_eq!(bench.output().unwrap(), r#""late""#);
    assert!(matches!(bench.events().last().unwrap().kind, Kind::AttemptEnded { .. }));
}

#[test]
fn a_signal_that_was_never_seen_goes_to_the_next_wait() {
    let workflow = code(async |run: &Run, (): ()| {
        let mut first = run.recv::<u8>("go");
        assert!(futures::poll!(&mut first).is_pending());
        run.sleep(Duration::from_secs(1)).await;
        drop(first);
        Ok(run.recv::<u8>("go").await)
    });
    let mut bench = Bench::start(Arc::clone(&workflow), &());
    bench.signal("go", &7);
    bench.pass(1000);
    assert_eq!(bench.output().unwrap(), "7");
    assert_eq!(bench.resume(workflow).output().unwrap(), "7");
}

#[test]
fn a_deadline_is_judged_by_when_the_signal_was_sent_however_late_the_worker() {
    let workflow =
        code(async |run: &Run, (): ()| Ok(run.recv::<u8>("go").timeout(Duration::from_secs(1)).await));
    for (sent, expected) in [(1000, "7"), (1001, "null")] {
        let mut bench = Bench::start(Arc::clone(&workflow), &());
        bench.now = Timestamp(sent);
        bench.post(Message::Signal { name: "go".into() }, &7);
        bench.now = Timestamp(9999);
        assert_eq!(bench.resume(Arc::clone(&workflow)).output().unwrap(), expected);
    }
}

#[test]
fn a_signal_of_the_wrong_type_is_left_for_a_wait_that_wants_it() {
    let workflow =
        code(async |run: &Run, (): ()| Ok((run.recv::<u8>("go").await, run.recv::<String>("go").await)));
    let mut bench = Bench::start(Arc::clone(&workflow), &());
    bench.signal("go", &"word");
    let mut bench = bench.resume(workflow);
    bench.signal("go", &7);
    assert_eq!(bench.output().unwrap(), r#"[7,"word"]"#);
    assert_eq!(
        bench.events().iter().filter(|event| matches!(event.kind, Kind::SignalPassedOver { .. })).count(),
        1
    );
}

#[test]
fn time_randomness_and_ids_are_the_same_on_replay() {
    let workflow = code(async |run: &Run, (): ()| {
        run.evidence("note", "drawn", &1).await;
        Ok(futures::join!(run.now(), run.random(), run.random(), run.uuid()))
    });
    let mut live = Bench::start(Arc::clone(&workflow), &());
    live.now.0 += 5000;
    assert_eq!(live.resume(workflow).output().unwrap(), live.output().unwrap());
}

#[test]
fn a_wide_join_has_a_bounded_number_of_steps_in_flight() {
    let workflow = code(async |run: &Run, count: usize| {
        let steps = (0..count).map(|n| run.step("n", &n, echo));
        Ok(futures::future::try_join_all(steps).await? == Vec::from_iter(0..count))
    });
    let mut bench = Bench::start(workflow, &(STEPS_IN_FLIGHT + 5));
    assert_eq!(bench.jobs.len(), STEPS_IN_FLIGHT);
    (0..STEPS_IN_FLIGHT).rev().for_each(|at| bench.finish_job(at));
    bench.advance();
    bench.finish_all();
    assert_eq!(bench.output().unwrap(), "true");
}

#[tokio::test]
async fn a_spent_tokio_budget_does_not_change_what_a_workflow_sees() {
    let workflow = code(async |run: &Run, (): ()| {
        Ok(tokio::select! { n = run.random() => n > 0, n = run.recv("x") => n })
    });
    while tokio::task::coop::consume_budget().now_or_never().is_some() {}
    assert_eq!(Bench::start(workflow, &()).output().unwrap(), "true");
}
