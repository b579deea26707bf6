//! The demo: a payout workflow, a worker that hosts it, and a tour that crashes that worker.

mod payout;
mod tour;

use std::fs::OpenOptions;

use super::args::{DemoHost, DemoWorker};
use super::context::Context;
use super::failure::{Exit, Failure};
use super::worker;

pub async fn run(context: &mut Context, host: Option<DemoHost>) -> Result<Exit, Failure> {
    let (DemoWorker { settings, ledger, pause, workflow }, access) = match host {
        None => return tour::run(context).await,
        Some(DemoHost::Worker(demo)) => (demo, None),
        #[cfg(feature = "server")]
        Some(DemoHost::Serve { demo, access }) => (demo, Some(access)),
    };
    let open = |path: std::path::PathBuf| {
        OpenOptions::new()
            .create(true)
            .append(true)
            .open(&path)
            .map_err(Failure::io(format!("open {}", path.display())))
    };
    let bank = payout::Bank { ledger: ledger.map(open).transpose()?, pauses: pause };
    worker::run(context, settings, access, payout::registry(&workflow, bank).into()).await
}
