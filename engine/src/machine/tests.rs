use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::log::*;
use crate::{Json, Timestamp};

const DEADLINE: i64 = 50;
const SETTLE: i64 = 30;

/// A written history. Refused events leave it unchanged.
#[derive(Clone)]
struct Log {
    chain: Chain,
    state: State,
    now: i64,
}

fn key() -> Key {
    Key::nth("pay", 1)
}

fn declared(repeat: Repeat, check: bool) -> Declaration {
    Declaration {
        repeat,
        settle_ms: check.then_some(SETTLE as u64),
        attempts: 3,
        gives_up: false,
        compensated: false,
    }
}

impl Log {
    fn new() -> Self {
        let mut log = Self { chain: Chain::new("run"), state: State::default(), now: 1000 };
        log.add(Kind::Created { workflow: "w".into(), by: Actor::asserted("a") }).unwrap();
        log.claim(1);
        log
    }

    fn add(&mut self, kind: Kind) -> Result<Event, LogError> {
        let mut next = self.clone();
        let event = next.chain.append(Timestamp(self.now), kind, Some(Json::number(0)));
        next.state.apply(&event)?;
        *self = next;
        Ok(event)
    }

    fn claim(&mut self, worker: i64) {
        self.add(Kind::Claimed { worker: WorkerId(worker), build: "b".into() }).unwrap();
    }

    fn attempt(&self) -> u32 {
        self.state.actions().next().map_or(0, |(.., action)| action.attempt())
    }

    fn start(&mut self, declaration: Declaration, approved: Option<Digest>) -> Result<Event, LogError> {
        let deadline = declaration.settle_ms.map(|_| Timestamp(self.now + DEADLINE));
        self.add(Kind::AttemptStarted {
            key: key(),
            attempt: self.attempt() + 1,
            declaration,
            deadline,
            approved,
        })
    }

    fn end(&mut self, outcome: Outcome) {
        self.add(Kind::AttemptEnded { key: key(), attempt: self.attempt(), outcome, retry_at: None })
            .unwrap();
    }

    fn check(&mut self, finding: Finding, began: i64) {
        let (attempt, began) = (self.attempt(), Timestamp(began));
        self.add(Kind::Checked { key: key(), attempt, finding, began, retry_at: None }).unwrap();
    }

    fn arrive(&mut self, message: Message) {
        let arrival =
            Arrival { id: "m".into(), sent: Timestamp(self.now), by: Actor::asserted("p"), message };
        self.add(Kind::Arrived(arrival)).unwrap();
    }

    fn rule(&mut self, ruling: Ruling) {
        self.arrive(Message::Ruling { key: Some(key()), attempt: self.attempt(), ruling, seconds: false });
    }

    fn late(&mut self, attempt: u32, worker: i64, outcome: Outcome) {
        self.arrive(Message::LateOutcome { key: key(), attempt, worker: WorkerId(worker), outcome });
    }

    fn plan(&self) -> Resume {
        self.state.plan(Timestamp(self.now)).action
    }

    fn next(&self) -> Next {
        self.state.calls[&key()].next(Timestamp(self.now))
    }

    /// An undeclared attempt by worker 1, and then a takeover.
    fn in_doubt() -> Self {
        let mut log = Self::new();
        log.start(declared(Repeat::Undeclared, false), None).unwrap();
        log.claim(2);
        log
    }
}

/// The resume table, told from the action's story instead of from the machine's state.
#[derive(Default)]
struct Story {
    finished: bool,
    attempts: u32,
    running: bool,
    /// For each attempt that may have had its effect: when it began, and what was declared then or since.
    unknown: Vec<(i64, Vec<Declaration>)>,
    check_gave_up: bool,
}

impl Story {
    fn declarations(&self) -> impl Iterator<Item = &Declaration> {
        self.unknown.iter().flat_map(|(_, declarations)| declarations)
    }

    fn repeatable(&self, now: i64) -> bool {
        self.declarations().all(|declared| match declared.repeat {
            Repeat::ReadOnly | Repeat::Idempotent | Repeat::Transactional => true,
            Repeat::IdempotentFor(window) => now - self.unknown[0].0 < window as i64,
            Repeat::Undeclared => false,
        })
    }

    fn checkable(&self) -> bool {
        !self.check_gave_up && self.declarations().all(|declared| declared.settle_ms.is_some())
    }

    fn may_run(&self, now: i64) -> bool {
        !self.finished && self.repeatable(now) && self.attempts < 3
    }

    fn plan(&self, now: i64) -> Resume {
        match () {
            () if self.finished => Resume::SkipCompleted,
            () if self.may_run(now) || (!self.repeatable(now) && self.checkable()) => Resume::Retry,
            () => Resume::RequireHitl,
        }
    }
}

#[derive(Debug, Clone)]
enum Move {
    Start(Declaration),
    Redeclare(Declaration),
    End(Outcome),
    Crash,
    Check(Finding),
    Rule(Ruling),
    Pass(i64),
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    use prop::sample::select;
    let repeat =
        select(&[Repeat::Undeclared, Repeat::IdempotentFor(100), Repeat::Idempotent, Repeat::ReadOnly][..]);
    let declaration = (repeat, any::<bool>()).prop_map(|(repeat, check)| declared(repeat, check));
    let mostly_open = &[
        Outcome::Succeeded,
        Outcome::Fatal,
        Outcome::Retryable,
        Outcome::Retryable,
        Outcome::Unknown,
        Outcome::Unknown,
    ];
    let one = prop_oneof![
        5 => declaration.clone().prop_map(Move::Start),
        1 => declaration.prop_map(Move::Redeclare),
        3 => select(&mostly_open[..]).prop_map(Move::End),
        2 => Just(Move::Crash),
        3 => select(&[Finding::Done, Finding::NotDone, Finding::NotDone, Finding::Unknown][..]).prop_map(Move::Check),
        1 => select(&[Ruling::Retry, Ruling::Fail][..]).prop_map(Move::Rule),
        3 => (0..70_i64).prop_map(Move::Pass),
    ];
    prop::collection::vec(one, 1..30)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_plan_follows_the_resume_table(moves in moves()) {
        let (mut log, mut story) = (Log::new(), Story::default());
        for (worker, step) in (2..).zip(moves) {
            let now = log.now;
            match step {
                Move::Start(declaration) if !story.running => {
                    prop_assert_eq!(log.start(declaration, None).is_ok(), story.may_run(now));
                    if story.may_run(now) {
                        // Declarations only tighten while any attempt is unaccounted for.
                        story.unknown.iter_mut().for_each(|(_, since)| since.push(declaration));
                        story.unknown.push((now, vec![declaration]));
                        (story.attempts, story.running, story.check_gave_up) = (story.attempts + 1, true, false);
                    }
                }
                Move::Redeclare(declaration) if !story.unknown.is_empty() => {
                    log.add(Kind::Redeclared { key: key(), declaration }).unwrap();
                    story.unknown.iter_mut().for_each(|(_, since)| since.push(declaration));
                }
                Move::End(outcome) if std::mem::take(&mut story.running) => {
                    log.end(outcome);
                    story.finished = matches!(outcome, Outcome::Succeeded | Outcome::Fatal);
                    story.unknown.truncate(story.unknown.len() - usize::from(outcome == Outcome::Retryable));
                }
                Move::Crash => {
                    log.claim(worker);
                    story.running = false;
                }
                Move::Check(finding) if !story.running && !story.finished && !story.repeatable(now) && story.checkable() => {
                    log.check(finding, now);
                    (story.finished, story.check_gave_up) = (finding == Finding::Done, finding == Finding::Unknown);
                    if finding == Finding::NotDone && story.unknown.iter().all(|(began, _)| now >= began + DEADLINE + SETTLE) {
                        story.unknown.clear();
                    }
                }
                Move::Rule(ruling) if !story.running && story.plan(now) == Resume::RequireHitl => {
                    log.rule(ruling);
                    story = Story { finished: ruling == Ruling::Fail, ..Story::default() };
                }
                Move::Pass(time) => log.now += time,
                _ => {}
            }
            prop_assert_eq!(log.plan(), if log.attempt() == 0 { Resume::Start } else { story.plan(log.now) });
        }
    }
}

#[test]
fn a_gated_action_runs_only_with_the_input_that_was_approved() {
    let (mut log, undeclared) = (Log::new(), declared(Repeat::Undeclared, false));
    let first = log.add(Kind::Requested { key: key(), policy: Default::default() }).unwrap().digest;
    assert_eq!(log.plan(), Resume::RequireHitl);
    assert!(log.start(undeclared, first).is_err());

    let approve = |digest: Option<Digest>| Message::Decision {
        key: key(),
        request: digest.unwrap().into(),
        decision: Decision::Approve,
        successor: None,
    };
    log.arrive(approve(first));
    let second = log.add(Kind::Requested { key: key(), policy: Default::default() }).unwrap().digest;
    log.arrive(approve(first));
    assert!(log.start(undeclared, first).is_err() && log.start(undeclared, second).is_err());

    log.arrive(approve(second));
    assert!(log.start(undeclared, first).is_err() && log.start(undeclared, None).is_err());
    assert!(log.start(undeclared, second).is_ok());
}

#[test]
fn a_run_cannot_end_with_an_action_in_doubt_even_one_that_it_dropped() {
    let mut log = Log::in_doubt();
    log.add(Kind::Dropped { key: key() }).unwrap();
    assert!(log.add(Kind::Completed).is_err());
    log.rule(Ruling::Retry);
    log.add(Kind::Completed).unwrap();
    assert_eq!(log.plan(), Resume::NotResumable);
}

#[test]
fn a_check_that_began_too_early_is_not_believed_however_late_it_ends() {
    let mut log = Log::new();
    log.start(declared(Repeat::Undeclared, true), None).unwrap();
    let settled = log.now + DEADLINE + SETTLE;
    log.now += 10_000;
    log.check(Finding::NotDone, settled - 1);
    assert_eq!(log.next(), Next::Check { at: Timestamp(settled) });
    log.check(Finding::NotDone, settled);
    assert!(matches!(log.next(), Next::Run { .. }));
}

#[test]
fn a_late_outcome_settles_a_doubt() {
    for (outcome, plan) in [
        (Outcome::Succeeded, Resume::SkipCompleted),
        (Outcome::Fatal, Resume::SkipCompleted),
        (Outcome::Retryable, Resume::Retry),
        (Outcome::NotBegun, Resume::Retry),
        (Outcome::Unknown, Resume::RequireHitl),
        (Outcome::Unusable, Resume::RequireHitl),
    ] {
        let mut log = Log::in_doubt();
        log.late(1, 1, outcome);
        assert_eq!(log.plan(), plan, "{outcome:?}");
    }
}

#[test]
fn a_late_outcome_speaks_for_no_other_attempt() {
    let mut log = Log::in_doubt();
    log.late(1, 7, Outcome::NotBegun);
    assert_eq!(log.plan(), Resume::RequireHitl, "another worker's attempt 1 was never logged");

    log.rule(Ruling::Retry);
    log.start(declared(Repeat::Undeclared, false), None).unwrap();
    log.late(1, 1, Outcome::Succeeded);
    assert_eq!(log.plan(), Resume::RequireHitl, "attempt 2 is still unaccounted for");
}

#[test]
fn a_late_success_cancels_a_retry_that_has_not_started_and_overrides_no_other_ruling() {
    let mut log = Log::in_doubt();
    log.rule(Ruling::Retry);
    log.late(1, 1, Outcome::Succeeded);
    assert_eq!(log.plan(), Resume::SkipCompleted);

    let mut log = Log::in_doubt();
    log.rule(Ruling::Fail);
    log.late(1, 1, Outcome::Succeeded);
    assert!(matches!(log.state.calls[&key()].settled, Some((_, Settled::RuledFailed { .. }))));
}

#[test]
fn a_body_that_never_began_costs_no_attempt() {
    let mut log = Log::new();
    for _ in 0..10 {
        log.start(declared(Repeat::Undeclared, false), None).unwrap();
        log.end(Outcome::NotBegun);
    }
    assert_eq!(log.plan(), Resume::Retry);
}

#[test]
fn a_late_success_counts_once_the_ruling_ahead_of_it_is_refused() {
    let mut log = Log::in_doubt();
    log.rule(Ruling::Done);
    log.late(1, 1, Outcome::Succeeded);
    log.add(Kind::RulingRefused { key: key() }).unwrap();
    assert!(matches!(log.state.calls[&key()].settled, Some((_, Settled::Value { .. }))));
}

#[test]
fn a_rejection_stands_even_if_a_worker_asked_again_just_before_it() {
    let mut log = Log::new();
    let ask = Kind::Requested { key: key(), policy: Default::default() };
    let request = log.add(ask.clone()).unwrap().digest.unwrap().into();
    log.add(ask).unwrap();
    log.arrive(Message::Decision { key: key(), request, decision: Decision::Reject, successor: None });
    assert_eq!((log.plan(), log.state.open_requests()), (Resume::SkipCompleted, vec![]));
}

#[test]
fn neither_a_cancel_nor_a_ruling_on_the_run_hides_a_doubt() {
    for repeat in [Repeat::Undeclared, Repeat::Idempotent] {
        let mut log = Log::new();
        log.start(declared(repeat, false), None).unwrap();
        log.arrive(Message::Ruling { key: None, attempt: 0, ruling: Ruling::Fail, seconds: false });
        log.arrive(Message::Cancel);
        assert!(log.add(Kind::Failed).is_err() && log.add(Kind::Cancelled).is_err());
        assert!(log.start(declared(repeat, false), None).is_err());
        assert_eq!(log.plan(), Resume::RequireHitl);
    }
}

#[test]
fn a_decision_that_the_policy_does_not_allow_counts_for_nothing_even_in_the_log() {
    let stages = vec![Stage { approvers: "finance".into(), quorum: 1, escalation: None }];
    let mut log = Log::new();
    let asked = log
        .add(Kind::Requested { key: key(), policy: Policy { stages, ..Policy::default() }.into() })
        .unwrap()
        .digest;
    log.arrive(Message::Decision {
        key: key(),
        request: asked.unwrap().into(),
        decision: Decision::Approve,
        successor: None,
    });
    assert!(log.start(declared(Repeat::Undeclared, false), asked).is_err());
}

#[test]
fn a_cancel_hides_neither_a_result_that_cannot_be_stored_nor_a_doubt_behind_a_later_failure() {
    let mut log = Log::new();
    log.start(declared(Repeat::Undeclared, false), None).unwrap();
    log.end(Outcome::Unusable);
    log.arrive(Message::Cancel);
    assert_eq!(log.plan(), Resume::RequireHitl);

    let mut log = Log::new();
    log.start(declared(Repeat::Idempotent, false), None).unwrap();
    log.end(Outcome::Unknown);
    log.start(declared(Repeat::Idempotent, false), None).unwrap();
    log.arrive(Message::Cancel);
    log.end(Outcome::Fatal);
    assert_eq!(log.plan(), Resume::RequireHitl);
}
