//! The code that wrote the fixtures. It must keep fitting their logs.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use waypost::agent::{self, Agent, Reply, ScriptedModel, Tool};
use waypost::{Approval, Error, Registry, Result, Retry, Run, Step, Undo};

use crate::support::*;

pub const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

async fn undo(step: Step<World>, _: String, _: String) -> Result<()> {
    step.app().note("undo", step.run_id());
    Ok(())
}

async fn noted(step: Step<World>, text: String) -> Result<String> {
    step.app().note(step.key().name(), step.run_id());
    Ok(text)
}

/// Its first attempt goes wrong in the way that the run's id names.
async fn risky(step: Step<World>, (): ()) -> Result<()> {
    step.app().note("risky", step.run_id());
    match (step.attempt(), step.run_id()) {
        (1, "doubted") => Err(Error::unknown("no answer")),
        (1, "exhausted") => Err(Error::retryable("busy")),
        (1, _) => std::future::pending().await,
        _ => Ok(()),
    }
}

/// Stops halfway, in the state that the run's id names. It returns its input, as the log kept that.
async fn stops(run: &Run<World>, text: String) -> Result<String> {
    if run.id() == "continued" && text.is_empty() {
        return run.continue_as_new("continued é");
    }
    let text = run.step("before", &text, noted).compensate(Undo::with(undo)).await?;
    run.patched("new");
    run.evidence("note", "halfway", &run.now().await).await;
    match run.id() {
        "sleeping" => run.sleep(Duration::from_secs(10)).await,
        "approving" => run.approval("sign", &(), Approval::by("finance").quorum(2).title("Sign")).await?,
        "doubted" | "exhausted" | "cut-off" => {
            run.step("risky", &(), risky).retry(Retry::attempts(1)).await?
        }
        "retrying" => run.step("risky", &(), risky).idempotent().timeout(CENTURY).await?,
        "halted" => run.step("forbidden", &(), echo).await?,
        "parent" => drop(run.child("stops", "child é").await?),
        "called-back" => {
            let callback = run.callback::<()>().await;
            run.publish(&callback.token()).await;
            run.recv(callback).await;
        }
        "failed" => return Err(Error::fatal("on purpose")),
        "completed" | "erased" | "queued" | "in-line" | "delayed" => {}
        _ => drop(run.recv::<()>("go").timeout(CENTURY).await),
    }
    Ok(run.step("after", &text, noted).await?)
}

async fn drifts<const BROKEN: bool>(run: &Run<World>, text: String) -> Result<String> {
    let text = run.step(if BROKEN { "renamed" } else { "before" }, &text, noted).await?;
    run.recv::<()>("go").await;
    Ok(run.step("after", &text, noted).await?)
}

#[derive(Deserialize, JsonSchema)]
struct Payment {
    to: String,
}

/// The broken build no longer fits the logs of `drifts`.
pub fn registry<const BROKEN: bool>(world: &World) -> Registry<World> {
    let model = ScriptedModel::with(|request| {
        Ok(match request.messages.len() {
            1 => Reply::call("pay", json!({"to": "shop"})),
            _ => Reply::say("paid"),
        })
    });
    let pay = Tool::new("pay", "Pays.", |step, Payment { to }| noted(step, to));
    let registry = Registry::new(world.clone()).workflow("stops", stops).workflow("drifts", drifts::<BROKEN>);
    agent::register(registry, [Agent::new("agent").model(model).tool(pay)]).unwrap()
}
