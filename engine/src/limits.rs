//! Limits on what callers bring.

/// The default cap on one payload: an input, a result, a signal or a piece of evidence.
pub const DEFAULT_PAYLOAD_BYTES: usize = 8 << 20;
/// The highest cap that can be configured. Postgres refuses a statement near 1 GiB.
pub const MAX_PAYLOAD_BYTES: usize = 256 << 20;
/// The cap on a run id, a name, a key or an actor.
pub const IDENTIFIER_BYTES: usize = 255;
/// The deepest nesting of arrays and objects in a payload.
pub const JSON_DEPTH: usize = 100;
/// An error message is cut to this length.
pub const MESSAGE_BYTES: usize = 64 << 10;
/// The most bodies that one run has in flight. Further steps wait their turn.
pub const STEPS_IN_FLIGHT: usize = 1024;

/// How deep child runs can nest.
pub const CHILD_DEPTH: u32 = 100;

/// The most labels on one run.
pub const LABELS: usize = 32;
/// The highest priority in a queue.
pub const PRIORITY: u32 = 9;
/// The cap on a schedule's input, which every process keeps in memory.
pub const SCHEDULE_INPUT_BYTES: usize = 64 << 10;

/// A value that Waypost cannot store.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{what} {problem}")]
pub struct Invalid {
    /// The value, such as "the run id".
    pub what: String,
    /// What is wrong with it.
    pub problem: Problem,
}

/// Why a value is [`Invalid`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum Problem {
    #[error("is empty")]
    Empty,
    #[error("contains {0:?}, which is not allowed there")]
    Character(char),
    #[error("can never be met")]
    Impossible,
    #[error("begins with {0:?}, which is reserved")]
    Reserved(&'static str),
    #[error("has the form that is kept for the ids of child runs")]
    ChildId,
    #[error("ends in @ and a time, a form that is kept for the runs of schedules")]
    TickId,
    #[error(
        "is none of decision, ruling, signal, cancel, pause, resume, evidence, evidence.NAME or a kind that `log` shows"
    )]
    UnknownKind,
    #[error("is not like 2027-01-31, 2027-01-31T09:00:00Z or 7d")]
    NotATime,
    #[error("must be from {0} to {1}")]
    OutOfRange(u64, u64),
    #[error("means nothing without a queue")]
    NeedsQueue,
    #[error("cannot be used: {0}")]
    Unusable(String),
    #[error("is used twice")]
    Repeated,
    #[error("is {size} bytes, over the limit of {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("is nested deeper than the limit of {JSON_DEPTH}")]
    TooDeep,
    #[error("is not valid JSON: {0}")]
    Malformed(String),
    #[error("cannot be written as JSON: {0}")]
    Unserializable(String),
    #[error("has the wrong type: {0}")]
    WrongType(String),
}

impl Problem {
    /// Names the value that has this problem.
    pub fn of(self, what: impl Into<String>) -> Invalid {
        Invalid { what: what.into(), problem: self }
    }
}

pub(crate) fn within(size: usize, limit: usize) -> Result<(), Problem> {
    if size > limit { Err(Problem::TooLarge { size, limit }) } else { Ok(()) }
}

pub(crate) fn between(value: u64, least: u64, most: u64) -> Result<(), Problem> {
    if (least..=most).contains(&value) { Ok(()) } else { Err(Problem::OutOfRange(least, most)) }
}

/// Identifiers are printed, indexed and sent one to a line, so they hold no control characters.
pub(crate) fn identifier(text: &str) -> Result<(), Problem> {
    within(text.len(), IDENTIFIER_BYTES)?;
    match text.chars().find(|c| c.is_control()) {
        Some(control) => Err(Problem::Character(control)),
        None if text.is_empty() => Err(Problem::Empty),
        None => Ok(()),
    }
}
