//! Declaring when runs may go: their terms, queues and schedules.

mod queue;
mod schedule;
mod terms;
mod ticks;

pub(crate) use queue::{DEFAULT_QUEUE, queue_name};
pub use queue::{Queue, QueueInfo};
pub use schedule::{Schedule, ScheduleInfo};
pub(crate) use terms::term_setters;
pub(crate) use ticks::{Calendar, LastRun, Verdict};
