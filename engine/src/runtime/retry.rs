//! A step's retry policy.

use std::time::Duration;

/// How often a step is tried, and how long it waits in between.
///
/// A step is tried again only when that is safe: after [`Error::retryable`](crate::Error::retryable),
/// or when it is declared read-only or idempotent. The default is 10 attempts, with a pause that
/// doubles from half a second to a minute.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Retry {
    pub(super) attempts: u32,
    first: Duration,
    longest: Duration,
    pub(super) gives_up: bool,
}

impl Default for Retry {
    fn default() -> Self {
        Self::attempts(10)
    }
}

impl Retry {
    /// At most this many attempts, counted across crashes, and never fewer than one.
    pub const fn attempts(attempts: u32) -> Self {
        let attempts = if attempts == 0 { 1 } else { attempts };
        Self {
            attempts,
            first: Duration::from_millis(500),
            longest: Duration::from_secs(60),
            gives_up: false,
        }
    }

    /// Pauses for `first`, then twice as long each time up to `longest`, less up to a fifth at random.
    pub const fn backoff(self, first: Duration, longest: Duration) -> Self {
        Self { first, longest, ..self }
    }

    /// When the attempts are used up, gives the workflow [`StepError::Exhausted`](crate::StepError::Exhausted).
    /// Without this the run is blocked for repair, since an outage should not fail a week-old run.
    pub const fn then_fail(self) -> Self {
        Self { gives_up: true, ..self }
    }

    pub(super) fn pause_after(&self, failures: u32) -> Duration {
        let full =
            self.first.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1))).min(self.longest);
        full - full / 1000 * (crate::chance::random::<u32>() % 200)
    }
}
