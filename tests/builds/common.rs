//! What the three builds of the `order` workflow share.

use std::io::Write;
use std::time::Duration;

use waypost::{Result, Step};

/// Notes the call in the ledger, as the demo's bank does, and takes long enough to be in flight at a deploy.
pub async fn effect(step: Step, order: u64) -> Result<()> {
    let line = format!("{} {} {} {order}\n", step.run_id(), step.key().name(), step.idempotency_key());
    std::fs::OpenOptions::new().create(true).append(true).open("ledger")?.write_all(line.as_bytes())?;
    tokio::time::sleep(Duration::from_millis(50)).await;
    Ok(())
}
