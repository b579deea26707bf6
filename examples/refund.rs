//! A refund that waits for approval and is never sent twice.

use std::process::ExitCode;

use waypost::{Approval, Registry, Result, Run, Step};

async fn refund(run: &Run, order: String) -> Result<String> {
    let cents = run.step("look_up", &order, look_up).read_only().await?;
    let receipt = run.step("send", &cents, send).approval(Approval::plain()).await?;
    Ok(receipt)
}

async fn look_up(_: Step, _order: String) -> Result<u64> {
    Ok(4200)
}

async fn send(step: Step, cents: u64) -> Result<String> {
    Ok(format!("sent {cents} cents under key {}", step.idempotency_key()))
}

#[tokio::main]
async fn main() -> ExitCode {
    waypost::cli(Registry::new(()).workflow("refund", refund)).await
}
