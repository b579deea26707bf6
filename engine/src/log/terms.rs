//! When and where runs go: the terms of one, the limits of a queue, and schedules.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a run was started with, besides its input.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Terms {
    /// The queue that it waits in.
    pub queue: Option<Arc<str>>,
    /// What it counts against there, such as a customer. Keys take turns.
    pub queue_key: Option<Arc<str>>,
    /// From 0 to 9. Higher goes first.
    pub priority: u32,
    /// It begins no sooner than this many milliseconds after it was started.
    pub delay_ms: u64,
    /// It is cancelled if it is still going this many milliseconds after that.
    pub deadline_ms: Option<u64>,
    /// Names and values to find it by.
    pub labels: Vec<(Arc<str>, Arc<str>)>,
}

/// The limits of a queue, across all workers.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct QueueLimits {
    /// How many of its runs workers may hold at once. Parked runs do not count.
    pub concurrency: Option<u32>,
    /// The same, for each key.
    pub key_concurrency: Option<u32>,
    /// How fast its runs may begin.
    pub rate: Option<Rate>,
    /// The same, for each key.
    pub key_rate: Option<Rate>,
}

/// At most so many runs in any period of this length.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rate {
    /// How many.
    pub runs: u32,
    /// The period, in milliseconds.
    pub per_ms: u64,
}

/// When a schedule ticks, and what it starts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Timetable {
    /// The workflow.
    pub workflow: Arc<str>,
    /// Five fields, or six with seconds first.
    pub cron: Arc<str>,
    /// An IANA time zone.
    pub zone: Arc<str>,
    /// What becomes of a tick while the last run is open.
    pub overlap: Overlap,
    /// What becomes of ticks that no worker saw in time.
    pub missed: Missed,
    /// The terms of each run.
    pub terms: Terms,
}

/// What becomes of a tick that comes while the schedule's last run is open.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Overlap {
    /// It starts no run.
    #[default]
    Skip,
    /// It waits for that run to end, and then counts as missed.
    Wait,
    /// It starts its run.
    Allow,
}

/// What becomes of ticks that could not start their runs in time.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Missed {
    /// The latest starts its run.
    #[default]
    Latest,
    /// Each does, oldest first.
    All,
    /// The latest does if it is less than a minute late.
    Skip,
}
