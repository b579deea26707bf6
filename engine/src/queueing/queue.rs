//! Declaring queues. Their limits are in the administrative log, so all workers have the same.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use crate::client::identifier;
use crate::limits::{self, Invalid, Problem};
use crate::log::{AdminChange, QueueLimits, Rate, Terms};
use crate::time::millis;
use crate::{Client, ClientError};

/// What workers call the runs that are in no queue.
pub(crate) const DEFAULT_QUEUE: &str = "default";
const MOST_COUNTED: u64 = 10_000;
const MOST_RUNS: u64 = 1_000_000;
const LONGEST_PERIOD_MS: u64 = 31 * 24 * 60 * 60 * 1000;

/// A queue to declare. With no limits it still gives priorities, turns by key, and a name for workers to choose.
#[derive(Debug, Clone)]
#[must_use]
pub struct Queue {
    name: String,
    limits: QueueLimits,
}

/// A queue that has been declared.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct QueueInfo {
    /// Its name.
    pub name: Arc<str>,
    /// Its limits.
    pub limits: QueueLimits,
    /// How many of its runs workers hold.
    pub running: u64,
    /// How many await their turn, counting no further than 10,000.
    pub queued: u64,
}

impl Queue {
    /// A queue with no limits.
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), limits: QueueLimits::default() }
    }

    /// How many of its runs all workers together may hold. A parked run holds no slot.
    pub fn concurrency(mut self, runs: u32) -> Self {
        self.limits.concurrency = Some(runs);
        self
    }

    /// The same, for each key. Runs with no key count as one key.
    pub fn key_concurrency(mut self, runs: u32) -> Self {
        self.limits.key_concurrency = Some(runs);
        self
    }

    /// How many of its runs may begin in any one `period`. Resuming a run does not count.
    pub fn rate(mut self, runs: u32, period: Duration) -> Self {
        self.limits.rate = Some(Rate { runs, per_ms: millis(period) });
        self
    }

    /// The same, for each key.
    pub fn key_rate(mut self, runs: u32, period: Duration) -> Self {
        self.limits.key_rate = Some(Rate { runs, per_ms: millis(period) });
        self
    }

    /// Replaces all of those at once.
    pub fn limits(self, limits: QueueLimits) -> Self {
        Self { limits, ..self }
    }
}

impl QueueLimits {
    fn check(&self) -> Result<(), Invalid> {
        let counts = [
            ("the concurrency", self.concurrency),
            ("the concurrency of a key", self.key_concurrency),
            ("the runs of the rate", self.rate.map(|rate| rate.runs)),
            ("the runs of a key's rate", self.key_rate.map(|rate| rate.runs)),
        ];
        for (what, runs) in counts {
            limits::between(runs.map_or(1, u64::from), 1, MOST_RUNS).map_err(|problem| problem.of(what))?;
        }
        let mut periods = [self.rate, self.key_rate].into_iter().flatten();
        periods
            .try_for_each(|rate| limits::between(rate.per_ms, 1, LONGEST_PERIOD_MS))
            .map_err(|problem| problem.of("the period of a rate, in milliseconds,"))
    }
}

/// As in `5 at once, 10/1s for each key`.
impl fmt::Display for QueueLimits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rate = |Rate { runs, per_ms }| {
            format!("{runs}/{}", humantime::format_duration(Duration::from_millis(per_ms)))
        };
        let parts = [
            self.concurrency.map(|runs| format!("{runs} at once")),
            self.key_concurrency.map(|runs| format!("{runs} at once for each key")),
            self.rate.map(rate),
            self.key_rate.map(|limit| format!("{} for each key", rate(limit))),
        ];
        f.write_str(
            &parts
                .into_iter()
                .flatten()
                .reduce(|all, part| format!("{all}, {part}"))
                .unwrap_or("none".into()),
        )
    }
}

pub(crate) fn queue_name(name: &str) -> Result<Arc<str>, Invalid> {
    if name == DEFAULT_QUEUE {
        return Err(Problem::Unusable("it is no queue, and stands for the runs that are in none".into())
            .of("the name default"));
    }
    identifier("the queue's name", name)
}

impl Client {
    /// Declares a queue, or replaces all its limits. Returns false if it had just those already.
    pub async fn set_queue(&self, Queue { name, limits }: Queue) -> Result<bool, ClientError> {
        let name = queue_name(&name)?;
        limits.check()?;
        let change = AdminChange::QueueSet { name: Arc::clone(&name), limits: limits.clone() };
        let set = self
            .administer(None, |admin, _| (admin.queues.get(&name) != Some(&limits)).then(|| change.clone()));
        Ok(set.await?.is_some())
    }

    /// The queues that have been declared.
    pub async fn queues(&self) -> Result<Vec<QueueInfo>, ClientError> {
        let mut queues = Vec::new();
        for (name, limits) in self.read_admin(|admin, _| admin.queues.clone()).await? {
            let (running, queued) = match self.store().queues() {
                Some(store) => store.count(&name, MOST_COUNTED).await?,
                None => (0, 0),
            };
            queues.push(QueueInfo { name, limits, running, queued });
        }
        Ok(queues)
    }

    /// A run would wait for ever in a queue whose name is misspelt.
    pub(crate) async fn require_queue(&self, terms: Option<&Terms>) -> Result<(), ClientError> {
        match terms.and_then(|terms| terms.queue.as_ref()) {
            Some(name)
                if !self.knows_queue(name)
                    && !self.read_admin(|admin, _| admin.queues.contains_key(name)).await? =>
            {
                Err(ClientError::UnknownQueue { name: Arc::clone(name) })
            }
            _ => Ok(()),
        }
    }
}
