use std::collections::BTreeMap;
use std::time::Duration;

use super::*;
use crate::log::{Decision, Key, Ruling};

async fn two_steps(run: &Run, names: [&str; 2], amount: u64) -> Result<u64> {
    run.step(names[0], &BTreeMap::from([("amount".to_owned(), amount)]), echo).await?;
    run.step(names[1], &(), echo).await?;
    Ok(run.recv("end").await)
}

/// A run that has done steps `a` and `b`, and is waiting.
fn parked() -> Bench {
    let mut bench = Bench::start(code(async |run: &Run, (): ()| two_steps(run, ["a", "b"], 1).await), &());
    bench.finish_all();
    bench
}

#[track_caller]
fn assert_diverged(bench: &Bench, expected: &str) {
    let why = bench.divergence().expect("no divergence");
    assert!(why.contains(expected), "{why}");
    assert!(bench.jobs.is_empty());
    assert_eq!(bench.execution.closing().unwrap().change.reason, Some(crate::Reason::Diverged));
}

#[test]
fn a_changed_input_is_shown_field_by_field_and_history_can_be_accepted() {
    let changed = code(async |run: &Run, (): ()| two_steps(run, ["a", "b"], 2).await);
    let mut bench = parked().resume(Arc::clone(&changed));
    assert_diverged(&bench, "the input of a#1 has changed: .amount was 1, is now 2");

    bench.post(
        Message::Ruling {
            key: Some(Key::nth("a", 1)),
            attempt: 0,
            ruling: Ruling::AcceptHistory,
            seconds: false,
        },
        &(),
    );
    bench.advance();
    assert_eq!(
        bench.execution.closing().unwrap().change.status,
        Status::Queued,
        "the ruling needs a fresh replay"
    );
    let mut bench = bench.resume(changed);
    bench.signal("end", &5);
    assert_eq!(bench.output().unwrap(), "5");
}

#[test]
fn a_new_step_before_a_logged_one_does_not_run_and_the_old_code_still_can() {
    let diverged = parked().resume(code(async |run: &Run, (): ()| two_steps(run, ["a", "new"], 1).await));
    assert_diverged(&diverged, "the log has b#1 next, but the code calls new#1");

    let mut rolled_back =
        diverged.resume(code(async |run: &Run, (): ()| two_steps(run, ["a", "b"], 1).await));
    rolled_back.signal("end", &5);
    assert_eq!(rolled_back.output().unwrap(), "5");
}

#[test]
fn returning_before_a_logged_step_does_not_end_the_run() {
    assert_diverged(&parked().resume(code(async |_: &Run, (): ()| Ok(0))), "the log has a#1 next");
    assert_diverged(
        &parked().resume(code(async |_: &Run, (): ()| Err::<(), _>(Error::fatal("no")))),
        "the log has a#1 next",
    );
}

#[test]
fn a_changed_type_blocks_the_run_instead_of_failing_it() {
    assert_diverged(
        &parked().resume(code(async |_: &Run, _: u8| Ok(0))),
        "the run's input has the wrong type",
    );
    let retyped = code(async |run: &Run, (): ()| {
        Ok(run.step("a", &BTreeMap::from([("amount".to_owned(), 1)]), async |_, _| Ok(true)).await?)
    });
    assert_diverged(&parked().resume(retyped), "the logged result of a#1 has the wrong type");
}

#[test]
fn mistakes_in_the_workflow_block_it_with_their_cause() {
    let start = |workflow| Bench::start(workflow, &());
    assert_diverged(&start(code(async |_: &Run, (): ()| -> Result<()> { panic!("oops") })), "panicked: oops");
    assert_diverged(
        &start(code(async |run: &Run, (): ()| Ok(run.step("a", &f64::NAN, echo).await?))),
        "contains NaN",
    );
    assert_diverged(
        &start(code(async |run: &Run, (): ()| Ok(run.step("a#1", &1, echo).await?))),
        "contains '#'",
    );
    let big = code(async |run: &Run, (): ()| Ok(run.step("a", &"x".repeat(1 << 20), echo).await?));
    assert_diverged(&start(big), "the input of a#1 is 1048578 bytes, over the limit of 1048576");
    let twice =
        code(async |run: &Run, (): ()| Ok((run.random().key("k").await, run.random().key("k").await)));
    assert_diverged(&start(twice), "is used twice");
}

#[test]
fn awaiting_a_foreign_future_is_reported() {
    let alone = code(async |_: &Run, (): ()| Ok(std::future::pending::<u8>().await));
    assert_diverged(&Bench::start(alone, &()), "does not come from `run`");

    static BELL: tokio::sync::Notify = tokio::sync::Notify::const_new();
    let racing = code(async |run: &Run, (): ()| {
        Ok(tokio::select! { () = BELL.notified() => 1, () = run.sleep(Duration::from_secs(1)) => 2 })
    });
    let mut bench = Bench::start(racing, &());
    BELL.notify_one();
    bench.advance();
    assert_diverged(&bench, "does not come from `run`");
}

#[test]
fn a_step_that_is_no_longer_declared_idempotent_is_not_repeated() {
    let bench =
        Bench::start(code(async |run: &Run, (): ()| Ok(run.step("a", &1, echo).idempotent().await?)), &());
    let stricter = bench.resume(code(async |run: &Run, (): ()| Ok(run.step("a", &1, echo).await?)));
    assert!(stricter.jobs.is_empty());
    assert_eq!(
        stricter.execution.closing().unwrap().change.reason,
        Some(crate::Reason::RecoveryRequiresHitl)
    );
}

#[test]
fn a_changed_input_voids_an_approval_and_a_rejection_stands() {
    let old =
        code(async |run: &Run, (): ()| Ok(run.step("pay", &1, echo).approval(Approval::plain()).await?));
    let new = code(async |run: &Run, (): ()| Ok(run.step("pay", &2, echo).await?));
    let decided = |decision| {
        let (mut bench, key) = (Bench::start(Arc::clone(&old), &()), Key::nth("pay", 1));
        let request = bench.execution.state.open_request(&key).unwrap();
        bench.post(Message::Decision { key, request, decision, successor: None }, &());
        bench.resume(Arc::clone(&new))
    };
    let asked_again = decided(Decision::Approve);
    assert!(asked_again.jobs.is_empty());
    assert!(
        asked_again.events().last().unwrap().payload.as_ref().unwrap().as_str().starts_with(r#"{"input":2,"#)
    );
    assert!(asked_again.resume(Arc::clone(&old)).jobs.is_empty(), "the first approval is void for good");
    assert_eq!(decided(Decision::Reject).output().unwrap(), r#""pay#1 was rejected by a""#);
}

async fn patching(run: &Run, version: u8) -> Result<Vec<String>> {
    let mut steps = Vec::new();
    for _ in 0..2 {
        run.recv::<()>("next").await;
        if version == 3 {
            run.retire_patch("p");
        }
        let name = if version > 2 || (version == 2 && run.patched("p")) { "new" } else { "old" };
        steps.push(run.step(name, &name.to_owned(), echo).await?);
    }
    Ok(steps)
}

#[test]
fn a_patch_keeps_each_run_on_one_side_and_can_be_retired() {
    let versions = [
        code(async |run: &Run, (): ()| patching(run, 1).await),
        code(async |run: &Run, (): ()| patching(run, 2).await),
        code(async |run: &Run, (): ()| patching(run, 3).await),
        code(async |run: &Run, (): ()| patching(run, 4).await),
    ];
    let (old, new) = (Some(r#"["old","old"]"#), Some(r#"["new","new"]"#));
    let table =
        [[old, old, None, None], [None, new, new, None], [None, new, new, new], [None, None, new, new]];
    for (first, row) in table.into_iter().enumerate() {
        for (second, expected) in row.into_iter().enumerate() {
            let mut bench = Bench::start(Arc::clone(&versions[first]), &());
            for version in [first, second] {
                bench = bench.resume(Arc::clone(&versions[version]));
                bench.signal("next", &());
                bench.finish_all();
            }
            assert_eq!(bench.output().as_deref(), expected, "begun on {first}, resumed on {second}");
            assert_eq!(bench.resume(Arc::clone(&versions[second])).output().as_deref(), expected);
        }
    }
}

#[test]
fn a_repeat_that_is_logged_in_time_does_not_begin_once_its_key_has_expired() {
    let workflow = code(async |run: &Run, (): ()| {
        Ok(run.step("a", &1, echo).idempotent_for(Duration::from_secs(1)).await?)
    });
    let mut bench = Bench::start(Arc::clone(&workflow), &()).resume(workflow);
    bench.now.0 += 1000;
    bench.finish("a#1");
    assert_eq!(bench.execution.closing().unwrap().change.reason, Some(crate::Reason::RecoveryRequiresHitl));
}

#[test]
fn a_reader_that_panics_on_a_signal_only_leaves_it_unread() {
    struct Fragile;
    impl<'de> serde::Deserialize<'de> for Fragile {
        fn deserialize<D: serde::Deserializer<'de>>(_: D) -> std::result::Result<Self, D::Error> {
            panic!("fragile")
        }
    }
    let mut bench =
        Bench::start(code(async |run: &Run, (): ()| Ok((run.recv::<Fragile>("go").await, 1).1)), &());
    bench.signal("go", &1);
    assert!(matches!(bench.events().last().unwrap().kind, Kind::SignalPassedOver { .. }));
}
