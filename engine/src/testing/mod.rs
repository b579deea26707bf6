//! Testing your workflows: in process, with no database, and with days passing in no time.
//!
//! ```
//! # use std::time::Duration;
//! # use waypost_engine::{testing::Kit, *};
//! async fn refund(run: &Run, cents: u64) -> Result<String> {
//!     run.sleep(Duration::from_secs(7 * 24 * 60 * 60)).await;
//!     let send = async |_: Step, _: u64| Err::<String, _>(Error::fatal("the real bank"));
//!     Ok(run.step("send", &cents, send).approval(Approval::by("finance")).await?)
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<()> {
//! let trial = Kit::new(|| Registry::new(()).workflow("refund", refund))
//!     .replace("send", |cents: u64| Ok(format!("sent {cents}")))
//!     .decide(TokenSpec::person("controller").role("finance"), Decision::Approve)
//!     .run("refund", &4200)
//!     .await?;
//! assert_eq!(trial.output::<String>()?, "sent 4200");
//! # Ok(())
//! # }
//! ```

mod stage;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use stage::Stage;

use crate::limits::{Invalid, MAX_PAYLOAD_BYTES, Problem};
use crate::log::{Event, Kind};
use crate::runtime::{Encoded, Function};
use crate::store::History;
use crate::{
    ClientError, Decision, Json, Need, Registry, RunInfo, Signal, Startable, TokenSpec, WorkerError,
    Workflows,
};

/// Runs a workflow on the real engine, against a script.
///
/// Each time the run is parked, the next line of the script is played. Time skips ahead to the next
/// timer when that line is a decision with no request open yet, or when the script has ended.
/// Step bodies run in real time.
#[must_use]
pub struct Kit<A> {
    registry: Box<dyn Fn() -> Registry<A> + Send + Sync>,
    replaced: HashMap<String, Function<Encoded>>,
    script: Vec<Cue>,
    starter: String,
}

#[derive(Clone)]
enum Cue {
    Decide(TokenSpec, Decision, Option<Result<Json, Problem>>),
    Signal(String, Result<Json, Problem>),
    Skip(Duration),
    Cancel,
}

/// A run that has ended, or that can go no further by itself.
#[non_exhaustive]
pub struct Trial<A> {
    /// Where it stands.
    pub info: RunInfo,
    /// Its log.
    pub events: Vec<Event>,
    /// The value that its steps shared.
    pub app: Arc<A>,
    /// How long it took, skipped time included.
    pub elapsed: Duration,
}

/// Why a test could not be carried out.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum KitError {
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Worker(#[from] WorkerError),
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("{0}")]
    Script(String),
    #[error("the run did not complete: {}", standing(.0))]
    NotCompleted(Box<RunInfo>),
    #[error("the saved log cannot be read: {0}")]
    SavedLog(String),
    #[error("the code does not fit the saved log: {0}")]
    Diverged(String),
}

impl<A: Send + Sync + 'static> Kit<A> {
    /// `registry` is called for each run, so that each has a fresh application.
    pub fn new(registry: impl Fn() -> Registry<A> + Send + Sync + 'static) -> Self {
        Self {
            registry: Box::new(registry),
            replaced: HashMap::new(),
            script: Vec::new(),
            starter: "app".into(),
        }
    }

    /// Runs `body` in place of each step with this name.
    pub fn replace<I: DeserializeOwned, O: Serialize>(
        mut self,
        name: &str,
        body: impl Fn(I) -> crate::Result<O> + Send + Sync + 'static,
    ) -> Self {
        let body: Function<Encoded> = Arc::new(move |_, input| {
            let result = body(input.decode()?).map(|result| Json::encode(&result));
            Ok(Box::pin(std::future::ready(result)))
        });
        self.replaced.insert(name.into(), body);
        self
    }

    /// Starts the run under this name.
    pub fn started_by(self, name: &str) -> Self {
        Self { starter: name.into(), ..self }
    }

    /// Next, this person decides the oldest open request.
    pub fn decide(self, person: TokenSpec, decision: Decision) -> Self {
        self.then(Cue::Decide(person, decision, None))
    }

    /// Next, this person modifies the oldest open request.
    pub fn modify(self, person: TokenSpec, input: &impl Serialize) -> Self {
        self.then(Cue::Decide(person, Decision::Modify, Some(Json::encode(input))))
    }

    /// Next, this signal is sent.
    pub fn signal<T: Serialize>(self, signal: impl Into<Signal<T>>, value: &T) -> Self {
        self.then(Cue::Signal(signal.into().name.into(), Json::encode(value)))
    }

    /// Next, this much time passes, with all that comes due in it.
    pub fn skip(self, duration: Duration) -> Self {
        self.then(Cue::Skip(duration))
    }

    /// Next, the run is cancelled.
    pub fn cancel(self) -> Self {
        self.then(Cue::Cancel)
    }

    fn then(mut self, cue: Cue) -> Self {
        self.script.push(cue);
        self
    }

    /// Plays the script. A line of it that is refused, or that the run ends before, is an error.
    pub async fn run<I: Serialize + ?Sized>(
        &self,
        workflow: impl Startable<I>,
        input: &I,
    ) -> Result<Trial<A>, KitError> {
        Ok(Stage::play(self, workflow.name(), &encode(input)?, None).await?.0)
    }

    /// Plays the script once as it is, and again with a crash just before and just after each
    /// commit. A step that is left in doubt gets the ruling that is true.
    ///
    /// `effects` lists what has been done to the application, such as each payment that a fake bank
    /// made. The result has a line for each crash after which an effect was repeated or the run
    /// diverged, so a sound workflow gives none.
    pub async fn crash_everywhere<I: Serialize + ?Sized>(
        &self,
        workflow: impl Startable<I>,
        input: &I,
        effects: impl Fn(&A) -> Vec<String>,
    ) -> Result<Vec<String>, KitError> {
        let tally = |trial: &Trial<A>| {
            let mut tally: BTreeMap<String, usize> = BTreeMap::new();
            effects(&trial.app).into_iter().for_each(|effect| *tally.entry(effect).or_default() += 1);
            tally
        };
        let (input, mut findings) = (encode(input)?, Vec::new());
        let (calm, _) = Stage::play(self, workflow.name(), &input, None).await?;
        let expected = tally(&calm);
        if !calm.info.run.status.is_final() {
            return Ok(vec![format!("with no crash, the run did not end: {}", standing(&calm.info))]);
        }
        for moment in 0.. {
            let (trial, Some(crash)) = Stage::play(self, workflow.name(), &input, Some(moment)).await? else {
                break;
            };
            findings.extend(
                trial.divergence().map(|why| format!("after a crash {crash}, the run diverged: {why}")),
            );
            let repeated = tally(&trial)
                .into_iter()
                .filter(|(effect, times)| times > expected.get(effect).unwrap_or(&1));
            findings.extend(
                repeated.map(|(effect, times)| {
                    format!("after a crash {crash}, {effect:?} happened {times} times")
                }),
            );
        }
        Ok(findings)
    }
}

fn standing(RunInfo { run, error, .. }: &RunInfo) -> String {
    let (reason, error) =
        (run.reason.map(|reason| format!(" ({reason})")), error.as_ref().map(|error| format!(": {error}")));
    format!("it is {}{}{}", run.status, reason.unwrap_or_default(), error.unwrap_or_default())
}

fn encode(input: &(impl Serialize + ?Sized)) -> Result<Json, Invalid> {
    Json::encode(input).map_err(|problem| problem.of("the input"))
}

impl<A> Trial<A> {
    /// The output of a run that has completed.
    pub fn output<O: DeserializeOwned>(&self) -> Result<O, KitError> {
        let output =
            self.info.output.as_ref().ok_or_else(|| KitError::NotCompleted(Box::new(self.info.clone())))?;
        Ok(output.decode().map_err(|problem| problem.of("the output"))?)
    }

    fn divergence(&self) -> Option<&String> {
        self.info
            .needs
            .iter()
            .find_map(|need| if let Need::Code { why, .. } = need { Some(why) } else { None })
    }
}

/// Replays a log that `log ID --json` saved, open or ended, against today's code. No step runs.
///
/// Give it the run's id if the workflow uses that.
pub fn replay(workflows: impl Into<Workflows>, run_id: &str, saved: &str) -> Result<(), KitError> {
    let lines =
        saved.trim_start_matches('\u{feff}').lines().enumerate().filter(|(_, line)| !line.trim().is_empty());
    let unreadable =
        |at| KitError::SavedLog(format!("line {} is not an event as `log --json` prints it", at + 1));
    let mut events = lines
        .map(|(at, line)| Event::from_json(line).ok_or_else(|| unreadable(at)))
        .collect::<Result<Vec<_>, _>>()?;
    events.pop_if(|last| matches!(last.kind, Kind::Completed | Kind::Failed | Kind::Cancelled));
    let history =
        History::of_events(run_id, events).map_err(|error| KitError::SavedLog(error.to_string()))?;
    crate::rehearse::rehearse(&workflows.into(), history, MAX_PAYLOAD_BYTES)
        .map_or(Ok(()), |why| Err(KitError::Diverged(why)))
}
