//! Generated workflows under random timing: every prefix of the log must replay to what was seen live.

use std::cell::RefCell;
use std::time::Duration;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::Deserialize;

use super::*;

#[derive(Debug, Clone, Serialize, Deserialize)]
enum Program {
    Step,
    Sleep(u64),
    Recv(bool, Option<u64>),
    Random,
    Then(Box<[Program; 2]>),
    Join(Box<[Program; 2]>),
    Select(Box<[Program; 2]>),
    Unordered(Box<[Program; 2]>),
    /// Begins the first, leaves it unpolled during the second, and then races it with a step.
    Neglect(Box<[Program; 2]>),
}

thread_local! {
    /// Every result that the workflow has seen, in order.
    static SEEN: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

fn seen() -> Vec<String> {
    SEEN.with_borrow(Clone::clone)
}

fn interpret<'a>(run: &'a Run, program: &'a Program, path: String) -> BoxFuture<'a, String> {
    Box::pin(async move {
        let both = |[a, b]: &'a [Program; 2]| {
            (interpret(run, a, format!("{path}a")), interpret(run, b, format!("{path}b")))
        };
        let result = match program {
            Program::Step => run.step("step", &path, echo).idempotent().await.unwrap(),
            Program::Sleep(millis) => {
                format!("{:?}", run.sleep(Duration::from_millis(*millis)).key(&path).await)
            }
            Program::Recv(name, None) => run.recv::<u8>(&*name.to_string()).key(&path).await.to_string(),
            Program::Recv(name, Some(millis)) => {
                format!(
                    "{:?}",
                    run.recv::<u8>(&*name.to_string())
                        .key(&path)
                        .timeout(Duration::from_millis(*millis))
                        .await
                )
            }
            Program::Random => run.random().key(&path).await.to_string(),
            Program::Then(parts) => {
                let (a, b) = both(parts);
                a.await + &b.await
            }
            Program::Join(parts) => {
                let (a, b) = both(parts);
                format!("{:?}", tokio::join!(a, b))
            }
            Program::Select(parts) => {
                let (a, b) = both(parts);
                tokio::select! { a = a => a, b = b => b }
            }
            Program::Unordered(parts) => {
                FuturesUnordered::from_iter(<[_; 2]>::from(both(parts))).collect().await
            }
            Program::Neglect(parts) => {
                let (mut a, b) = both(parts);
                assert!(futures::poll!(&mut a).is_pending());
                b.await;
                tokio::select! { a = a => a, c = interpret(run, &Program::Step, format!("{path}c")) => c }
            }
        };
        SEEN.with_borrow_mut(|seen| seen.push(format!("{path}={result}")));
        result
    })
}

fn workflow() -> Arc<Code> {
    SEEN.take();
    code(async |run: &Run, program: Program| Ok(interpret(run, &program, "/".into()).await))
}

fn programs() -> impl Strategy<Value = Program> {
    let leaf = prop_oneof![
        4 => Just(Program::Step),
        2 => (1..30_u64).prop_map(Program::Sleep),
        3 => (any::<bool>(), prop::option::of(1..30_u64)).prop_map(|(name, timeout)| Program::Recv(name, timeout)),
        1 => Just(Program::Random),
    ];
    leaf.prop_recursive(4, 24, 2, |part| {
        let shapes = [Program::Then, Program::Join, Program::Select, Program::Unordered, Program::Neglect];
        (0..shapes.len(), [part.clone(), part]).prop_map(move |(shape, parts)| shapes[shape](Box::new(parts)))
    })
}

/// The first `count` events as a log of their own.
fn prefix(live: &Bench, events: &[Event], count: usize) -> Bench {
    let mut chain = Chain::new("run");
    events[..count]
        .iter()
        .for_each(|event| drop(chain.append(event.time, event.kind.clone(), event.payload.clone())));
    let arrived = events[..count].iter().filter(|event| matches!(event.kind, Kind::Arrived(_))).count();
    Bench::restore(
        workflow(),
        Vec::from_iter(chain.take()),
        live.inbox[..arrived].to_vec(),
        events[count - 1].time,
    )
}

fn keys(jobs: &[Job]) -> Vec<String> {
    let mut keys: Vec<_> = jobs.iter().map(|job| format!("{} {}", job.context.key, job.input)).collect();
    keys.sort();
    keys
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_prefix_replays_cold_to_what_happened_live(program in programs(), script in prop::collection::vec(any::<(u8, u8)>(), 40)) {
        let mut live = Bench::start(workflow(), &program);
        let mut rests = vec![(live.execution.events() as usize, seen(), keys(&live.jobs))];
        for (what, which) in script {
            match what % 4 {
                _ if live.output().is_some() => break,
                0 => live.post(Message::Signal { name: (which % 2 == 0).to_string().into() }, &which),
                1 => live.now.0 += i64::from(which % 16),
                _ if live.jobs.is_empty() => {}
                _ => live.finish_job(usize::from(which) % live.jobs.len()),
            }
            // Sometimes several things happen before the run next gets to move.
            if what % 3 > 0 {
                live.advance();
                rests.push((live.execution.events() as usize, seen(), keys(&live.jobs)));
            }
        }
        prop_assert_eq!(live.divergence(), None);

        let events = live.events();
        for count in 2..=events.len() {
            let replayed = prefix(&live, &events, count);
            prop_assert_eq!(replayed.divergence(), None);
            let Some((rested_at, seen_live, jobs_live)) = rests.iter().rfind(|(at, ..)| *at <= count) else { continue };
            prop_assert!(seen().starts_with(seen_live), "after {count} events: {:?}, live {seen_live:?}", seen());
            if *rested_at == count {
                prop_assert_eq!((&seen(), &keys(&replayed.jobs)), (seen_live, jobs_live));
                let added = &replayed.events()[count + 1..];
                prop_assert!(added.iter().all(|event| matches!(event.kind, Kind::AttemptStarted { attempt: 2, .. })), "{added:?}");
            }
        }
    }
}
