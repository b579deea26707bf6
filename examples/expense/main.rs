//! An expense claim that needs a manager and then two of three people in finance.
//! `docs/approvals.md` walks through it on the command line.

mod claim;

use std::process::ExitCode;

#[tokio::main]
async fn main() -> ExitCode {
    waypost::cli(claim::registry()).await
}
