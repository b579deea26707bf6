//! A coding agent with seven tools on a real directory, shell and git repository.
//!
//! `WORKSPACE` names the directory. It follows a script unless `MODEL` names a model, with
//! `MODEL_PROVIDER`, `MODEL_URL` and `MODEL_API_KEY` as needed. `docs/agents.md` walks through it.

mod assistant;
mod git;
mod shell;
mod workspace;

use std::env::var;
use std::process::ExitCode;

use serde_json::json;
use waypost::agent::{self, Endpoint, Reply, ScriptedModel, Secret};
use waypost::{Error, Registry, Result};

fn script() -> ScriptedModel {
    ScriptedModel::new([
        Reply::say("Let me look around. ")
            .and_call("git.status", json!({}))
            .and_call("workspace.search", json!({"query": "TODO"})),
        Reply::say("I will leave a note. ")
            .and_call("workspace.write", json!({"path": "NOTES.md", "content": "Looked for TODOs.\n"})),
        Reply::call("workspace.read", json!({"path": "NOTES.md"})),
        Reply::call("shell.command", json!({"command": "wc -l NOTES.md"})),
        Reply::say("I looked for TODOs and left a note in NOTES.md."),
    ])
}

fn registry() -> Result<Registry<assistant::Ports>> {
    let folder = var("WORKSPACE").map_err(|_| Error::fatal("set WORKSPACE to the directory to work in"))?;
    let ports = assistant::Ports::real(folder.as_ref())
        .map_err(|error| Error::fatal(format_args!("{folder}: {error}")))?;
    let agent = match var("MODEL") {
        Ok(name) => {
            let provider =
                serde_json::from_value(var("MODEL_PROVIDER").unwrap_or_else(|_| "openai".into()).into())?;
            let api_key = var("MODEL_API_KEY").ok().map(|_| Secret::env("MODEL_API_KEY"));
            assistant::agent().model(Endpoint {
                url: var("MODEL_URL").ok(),
                api_key,
                ..Endpoint::new(provider, &name)
            })
        }
        Err(_) => assistant::agent().model(script()),
    };
    Ok(agent::register(Registry::new(ports), [agent])?)
}

#[tokio::main]
async fn main() -> ExitCode {
    match registry() {
        Ok(registry) => waypost::cli(registry).await,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(2)
        }
    }
}
