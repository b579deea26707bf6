//! The build that is deployed: it screens each order before charging for it.

mod common;

use common::effect;
use waypost::{Registry, Result, Run};

async fn order(run: &Run, order: u64) -> Result<()> {
    run.step("reserve", &order, effect).await?;
    if run.patched("screen") {
        run.step("screen", &order, effect).await?;
    }
    run.step("charge", &order, effect).await?;
    run.recv::<()>("ship").await;
    Ok(run.step("ship", &order, effect).await?)
}

#[tokio::main]
async fn main() -> std::process::ExitCode {
    waypost::cli(Registry::new(()).workflow("order", order)).await
}
