//! The workflow, and a set of books in memory for it to change.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use waypost::{Approval, Approvers, Registry, Result, Run, Step, StepError, Undo, Workflow};

pub const EXPENSE: Workflow<Claim, Outcome> = Workflow::new("expense");
pub const DAY: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Claim {
    pub employee: String,
    pub purpose: String,
    pub cents: u64,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Paid { cents: u64 },
    Rejected { by: String },
    Expired,
}

#[derive(Default)]
pub struct Books {
    /// Budget that is set aside, by run.
    pub held: BTreeMap<String, u64>,
    pub payments: Vec<String>,
}

pub type App = Mutex<Books>;

pub fn registry() -> Registry<App> {
    Registry::new(App::default()).workflow(EXPENSE, expense)
}

async fn expense(run: &Run<App>, claim: Claim) -> Result<Outcome> {
    run.step("hold", &claim.cents, hold).idempotent().compensate(Undo::with(release).idempotent()).await?;
    let approval = Approval::by("manager")
        .escalate(3 * DAY, "director")
        .then(Approvers::people(["controller", "treasurer", "accountant"]))
        .quorum(2)
        .requested_by(&claim.employee)
        .modifiable(["cents"])
        .remind_every(2 * DAY)
        .expires_in(14 * DAY)
        .title(format!("{} claims for {}", claim.employee, claim.purpose));
    let outcome = match run.step("pay", &claim, pay).approval(approval).await {
        Ok(cents) => Outcome::Paid { cents },
        Err(StepError::Rejected { by, .. }) => Outcome::Rejected { by: by.name.to_string() },
        Err(StepError::Expired { .. }) => Outcome::Expired,
        Err(other) => return Err(other.into()),
    };
    run.step("release", &claim.cents, |step, cents| release(step, cents, ())).idempotent().await?;
    Ok(outcome)
}

async fn hold(step: Step<App>, cents: u64) -> Result<()> {
    books(step.app()).held.insert(step.run_id().into(), cents);
    Ok(())
}

async fn release(step: Step<App>, _cents: u64, (): ()) -> Result<()> {
    books(step.app()).held.remove(step.run_id());
    Ok(())
}

async fn pay(step: Step<App>, claim: Claim) -> Result<u64> {
    books(step.app()).payments.push(format!("{} to {}", claim.cents, claim.employee));
    Ok(claim.cents)
}

pub fn books(app: &App) -> MutexGuard<'_, Books> {
    app.lock().unwrap_or_else(PoisonError::into_inner)
}
