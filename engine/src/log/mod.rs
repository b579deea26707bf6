//! The log: what an event is, and how events are chained and stored. `docs/format.md` gives the bytes.

mod admin;
mod chain;
mod event;
mod ids;
mod message;
mod policy;
mod terms;
mod view;

pub(crate) use admin::ADMIN_LOG;
pub use admin::{AdminChange, Held};
pub use policy::{Approvers, Policy, Stage};

pub(crate) use chain::{CIPHERTEXT, Chain, put};
pub use chain::{Commit, FORMAT, LogError};
pub use event::{CallType, Declaration, Event, Finding, Inheritance, Kind, Outcome, Repeat};
pub use ids::{Actor, Digest, Key, RequestId, WorkerId};
pub use message::{Arrival, Decision, Message, Ruling};
pub(crate) use message::{Bequest, Proposal, Remarks};
pub use terms::{Missed, Overlap, QueueLimits, Rate, Terms, Timetable};
