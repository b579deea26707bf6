//! The `waypost` command, with no workflows of its own beyond the demo's.

use std::process::ExitCode;

#[tokio::main]
async fn main() -> ExitCode {
    waypost::cli(waypost::Registry::new(())).await
}
