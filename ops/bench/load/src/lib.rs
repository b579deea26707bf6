//! The workloads of `waypost bench`, for other engines. A driver implements [`Peer`] and calls [`measure`].

mod options;
mod workloads;

use std::process::ExitCode;

pub use options::{Options, Workload};
pub use workloads::measure;

/// Any error ends the measurement, so none needs a type of its own.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// An engine, with two workflows: a chain, whose steps each add 1 to a number that starts at 0, and a waiter,
/// which awaits a signal and adds 1 to it in a step.
pub trait Peer: Send + Sync + 'static {
    /// What it takes to signal a waiter and read its result.
    type Waiter: Send;

    /// The engine and how it starts runs, for the report.
    fn label(&self) -> &'static str;

    /// Starts a chain and awaits its result.
    fn run_chain(&self, id: &str, steps: u64) -> impl Future<Output = Result<u64>> + Send;

    /// Starts a waiter, and returns once the engine has accepted it.
    fn start_waiter(&self, id: &str) -> impl Future<Output = Result<Self::Waiter>> + Send;

    /// Signals a waiter and awaits its result.
    fn signal(&self, waiter: Self::Waiter, number: u64) -> impl Future<Output = Result<u64>> + Send;
}

/// Reads a variable that `compare` sets. None has a default, so a driver never loads a server by accident.
pub fn variable(name: &str) -> Result<String> {
    Ok(std::env::var(name).map_err(|_| format!("{name} is not set: run this through ops/bench/compare"))?)
}

/// Prints a driver's report, or its error with every cause, and gives the exit code.
pub fn finish(report: Result<String>) -> ExitCode {
    match report {
        Ok(report) => {
            println!("{report}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            for cause in std::iter::successors(error.source(), |cause| cause.source()) {
                eprintln!("  because: {cause}");
            }
            ExitCode::FAILURE
        }
    }
}
