//! A payout with one step of each kind, written on the public API alone.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use waypost::{Approval, Error, Registry, Result, Run, Step};

const NEEDS_APPROVAL_FROM: u64 = 1000;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Order {
    pub payee: String,
    pub amount: u64,
}

#[derive(Serialize, Deserialize)]
struct Paid {
    payee: String,
    amount: u64,
    receipt: String,
}

/// The outside world: a ledger of every call that it got, and how slow it is.
pub struct Bank {
    pub ledger: Option<File>,
    pub pauses: Vec<(String, Duration)>,
}

pub fn registry(name: &str, bank: Bank) -> Registry<Bank> {
    Registry::new(bank).workflow(name, payout)
}

async fn payout(run: &Run<Bank>, order: Order) -> Result<Paid> {
    run.step("quote", &order, call_bank).read_only().await?;
    run.step("reserve", &order, call_bank).idempotent().await?;
    let mut paying = run.step("transfer", &order, transfer);
    if order.amount >= NEEDS_APPROVAL_FROM {
        paying = paying.approval(Approval::plain().title(format!("Pay {} to {}", order.amount, order.payee)));
    }
    let receipt = paying.await?;
    run.step("notify", &order, call_bank).idempotent().await?;
    Ok(Paid { payee: order.payee, amount: order.amount, receipt })
}

async fn transfer(step: Step<Bank>, order: Order) -> Result<String> {
    let receipt = receipt(step.idempotency_key());
    call_bank(step, order).await.map(|()| receipt)
}

pub fn receipt(idempotency_key: &str) -> String {
    format!("receipt-{idempotency_key:.8}")
}

async fn call_bank(step: Step<Bank>, order: Order) -> Result<()> {
    let name = step.key().name();
    if let Some(mut ledger) = step.app().ledger.as_ref() {
        // One write, so that the lines of several workers do not mix.
        let line = format!("{} {name} {} {}\n", step.run_id(), step.idempotency_key(), order.amount);
        ledger.write_all(line.as_bytes()).map_err(Error::retryable)?;
    }
    for (_, pause) in step.app().pauses.iter().filter(|(paused, _)| paused == name) {
        tokio::time::sleep(*pause).await;
    }
    Ok(())
}
