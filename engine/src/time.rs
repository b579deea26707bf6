//! Instants as the log stores them, and the clock that a test can replace.

use std::fmt;
use std::ops::Add;
use std::time::Duration;

use chrono::{DateTime, SecondsFormat, Utc};
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize, Serializer};

/// Milliseconds since the Unix epoch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(pub i64);

impl Timestamp {
    /// The end of the year 9999, where sums stop so that every instant can be printed.
    const LATEST: Self = Self(253_402_300_799_999);

    /// The time from `earlier` to this instant, or zero if it is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(u64::try_from(self.0.saturating_sub(earlier.0)).unwrap_or(0))
    }
}

/// Whole milliseconds, rounded up so that nothing fires early.
pub(crate) fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX)
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add_unsigned(millis(duration))).min(Self::LATEST)
    }
}

impl From<Timestamp> for DateTime<Utc> {
    fn from(time: Timestamp) -> Self {
        Self::from_timestamp_millis(time.0).unwrap_or_default()
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&DateTime::from(*self).to_rfc3339_opts(SecondsFormat::Millis, true))
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let readable = |time: DateTime<Utc>| time.timestamp_millis();
        if from.is_human_readable() {
            DateTime::deserialize(from).map(readable)
        } else {
            i64::deserialize(from)
        }
        .map(Self)
    }
}

/// A process's own sense of time. Workers use it to measure intervals; deadlines are set by the
/// database's clock.
pub trait Clock: Send + Sync + 'static {
    /// The current time. It never goes back.
    fn now(&self) -> Timestamp;

    /// Completes after `duration`.
    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()>;

    /// Whether time is simulated. A worker then renews its lease on the caller's runtime, since
    /// another thread would not share the simulation.
    fn is_virtual(&self) -> bool {
        false
    }
}

/// The wall clock at the moment of creation, carried forward by tokio's monotonic clock.
#[derive(Debug)]
pub(crate) struct SystemClock {
    wall: Timestamp,
    anchor: tokio::time::Instant,
}

impl Default for SystemClock {
    fn default() -> Self {
        Self { wall: Timestamp::wall_clock(), anchor: tokio::time::Instant::now() }
    }
}

impl Timestamp {
    /// The time by this machine's wall clock.
    pub fn wall_clock() -> Self {
        Self(Utc::now().timestamp_millis())
    }
}

impl Clock for SystemClock {
    fn now(&self) -> Timestamp {
        self.wall + self.anchor.elapsed()
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        Box::pin(tokio::time::sleep(duration))
    }
}

/// Runs `work` for at most `limit`.
pub(crate) async fn timeout<T>(
    clock: &dyn Clock,
    limit: Duration,
    work: impl Future<Output = T>,
) -> Option<T> {
    tokio::select! {
        biased;
        done = work => Some(done),
        () = clock.sleep(limit) => None,
    }
}
