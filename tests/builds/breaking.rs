//! A build that must not be deployed: it swaps two steps with no patch.

mod common;

use common::effect;
use waypost::{Registry, Result, Run};

async fn order(run: &Run, order: u64) -> Result<()> {
    run.step("charge", &order, effect).await?;
    run.step("reserve", &order, effect).await?;
    run.recv::<()>("ship").await;
    Ok(run.step("ship", &order, effect).await?)
}

#[tokio::main]
async fn main() -> std::process::ExitCode {
    waypost::cli(Registry::new(()).workflow("order", order)).await
}
