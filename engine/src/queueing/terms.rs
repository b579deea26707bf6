//! Choosing and checking a run's terms.

use std::sync::Arc;

use crate::client::identifier;
use crate::limits::{self, Invalid, LABELS, PRIORITY, Problem};
use crate::log::Terms;

impl Terms {
    /// The same terms in the form that is logged, or nothing if they are the default.
    pub(crate) fn checked(mut self) -> Result<Option<Arc<Self>>, Invalid> {
        for (what, name) in [("the queue's name", &self.queue), ("the queue key", &self.queue_key)] {
            name.as_deref().map(|name| identifier(what, name)).transpose()?;
        }
        self.queue.take_if(|name| **name == *super::DEFAULT_QUEUE);
        limits::between(self.priority.into(), 0, PRIORITY.into())
            .map_err(|problem| problem.of("the priority"))?;
        if self.queue.is_none() && (self.queue_key.is_some() || self.priority > 0) {
            return Err(Problem::NeedsQueue.of("a priority or a queue key"));
        }
        if self.deadline_ms == Some(0) {
            return Err(Problem::Impossible.of("a deadline of no time"));
        }
        limits::between(self.labels.len() as u64, 0, LABELS as u64)
            .map_err(|problem| problem.of("the number of labels"))?;
        self.labels.sort();
        for (at, (name, value)) in self.labels.iter().enumerate() {
            let is_repeated = self.labels.get(at + 1).is_some_and(|(next, _)| next == name);
            let problem = name
                .contains('=')
                .then_some(Problem::Character('='))
                .or(is_repeated.then_some(Problem::Repeated));
            problem
                .map_or_else(|| limits::identifier(name), Err)
                .map_err(|problem| problem.of("the name of a label"))?;
            identifier(&format!("the label {name}"), value)?;
        }
        Ok((self != Self::default()).then(|| Arc::new(self)))
    }
}

/// As in `queue mail, priority 2, team=a`.
impl std::fmt::Display for Terms {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let span = |ms| humantime::format_duration(std::time::Duration::from_millis(ms));
        let parts = [
            self.queue.as_ref().map(|name| format!("queue {name}")),
            self.queue_key.as_ref().map(|key| format!("key {key}")),
            (self.priority > 0).then(|| format!("priority {}", self.priority)),
            (self.delay_ms > 0).then(|| format!("delay {}", span(self.delay_ms))),
            self.deadline_ms.map(|ms| format!("deadline {}", span(ms))),
        ];
        let labels = self.labels.iter().map(|(name, value)| format!("{name}={value}"));
        f.write_str(&Vec::from_iter(parts.into_iter().flatten().chain(labels)).join(", "))
    }
}

/// The options of whatever starts runs. The builder has `with_terms`.
macro_rules! term_setters {
    () => {
        /// Makes the run wait its turn in a [`Queue`](crate::Queue).
        pub fn queue(self, name: &str) -> Self {
            self.with_terms(|terms| terms.queue = Some(name.into()))
        }

        /// Says whose run it is in its queue. Keys take turns, and each has the queue's limits per key.
        pub fn queue_key(self, key: impl ToString) -> Self {
            self.with_terms(|terms| terms.queue_key = Some(key.to_string().into()))
        }

        /// Its priority in its queue, from 0, the default, to 9. Higher goes first.
        pub fn priority(self, priority: u32) -> Self {
            self.with_terms(|terms| terms.priority = priority)
        }

        /// Puts off its beginning.
        pub fn delay(self, delay: std::time::Duration) -> Self {
            self.with_terms(|terms| terms.delay_ms = crate::time::millis(delay))
        }

        /// Cancels it, with its compensations, if it has not ended this long after it was due to begin.
        pub fn deadline(self, limit: std::time::Duration) -> Self {
            self.with_terms(|terms| terms.deadline_ms = Some(crate::time::millis(limit)))
        }

        /// Adds a label to find it by. Like its id, a label is neither encrypted nor erased.
        pub fn label(self, name: &str, value: impl ToString) -> Self {
            self.with_terms(|terms| terms.labels.push((name.into(), value.to_string().into())))
        }

        /// Replaces all of those at once.
        pub fn terms(self, all: crate::log::Terms) -> Self {
            self.with_terms(|terms| *terms = all)
        }
    };
}
pub(crate) use term_setters;
