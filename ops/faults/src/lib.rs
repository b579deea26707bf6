//! Tries to break Waypost's promises. The [simulation](simulate) and the [run with real faults](Chaos) share their
//! generated workflows, the people who use them, and a bank that judges by what it was really asked to do.

mod bank;
mod chaos;
mod dice;
mod people;
mod program;
mod sim;
mod workflow;

pub use chaos::{Chaos, Cluster, Fault, Proxy, work};
pub use sim::simulate;
