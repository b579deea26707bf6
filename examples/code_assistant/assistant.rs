//! The agent, and its tools over three ports.

use std::path::Path;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use waypost::agent::{Agent, Effects, Idempotency, Tool};
use waypost::{Error, Found, Result, Step};

use super::git::{Git, Repository};
use super::shell::{Ran, Sh, Shell};
use super::workspace::{Folder, Workspace};

/// A local edit is over quickly, and shows at once.
const EDIT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Ports {
    pub workspace: Box<dyn Workspace>,
    pub shell: Box<dyn Shell>,
    pub git: Box<dyn Git>,
}

impl Ports {
    pub fn real(folder: &Path) -> std::io::Result<Self> {
        let folder = folder.canonicalize()?;
        Ok(Self {
            workspace: Box::new(Folder::open(&folder)?),
            shell: Box::new(Sh(folder.clone())),
            git: Box::new(Repository(folder)),
        })
    }
}

#[derive(Deserialize, JsonSchema)]
struct Read {
    path: String,
}

#[derive(Deserialize, JsonSchema)]
struct Search {
    /// The text to find.
    query: String,
    /// Only files whose path fits this, such as `*.rs`.
    pattern: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct Status {}

#[derive(Deserialize, JsonSchema)]
struct Diff {
    path: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct Write {
    path: String,
    /// The file's whole new content.
    content: String,
}

#[derive(Deserialize, JsonSchema)]
struct Command {
    command: String,
}

#[derive(Deserialize, JsonSchema)]
struct Apply {
    /// A unified diff.
    patch: String,
}

pub fn agent() -> Agent<Ports> {
    let write =
        Tool::new("workspace.write", "Writes a file.", write).effects(Effects::WriteState).preview(preview);
    let apply = Tool::new("git.apply", "Applies a patch.", apply).effects(Effects::DestructiveAction);
    let command = Tool::new("shell.command", "Runs a shell command in the workspace.", command);
    Agent::new("code_assistant")
        .instructions(
            "You help with the code in the workspace. Read before you edit, and keep changes small.",
        )
        .tool(Tool::new("workspace.read", "Reads a file.", read).read_only())
        .tool(Tool::new("workspace.search", "Finds lines of text.", search).read_only())
        .tool(Tool::new("git.status", "Lists changed files.", status).read_only())
        .tool(Tool::new("git.diff", "Shows unstaged changes.", diff).read_only())
        .tool(write.check(Duration::ZERO, was_written).timeout(EDIT_TIMEOUT))
        .tool(apply.check(Duration::ZERO, was_applied).timeout(EDIT_TIMEOUT))
        .tool(command.effects(Effects::ExternalSideEffect).idempotency(Idempotency::NonIdempotent))
}

async fn read(step: Step<Ports>, Read { path }: Read) -> Result<String> {
    Ok(step.app().workspace.read(&path)?)
}

async fn search(step: Step<Ports>, Search { query, pattern }: Search) -> Result<String> {
    Ok(tokio::task::spawn_blocking(move || {
        step.app().workspace.search(&query, pattern.as_deref().unwrap_or("*"))
    })
    .await??)
}

async fn status(step: Step<Ports>, Status {}: Status) -> Result<String> {
    step.app().git.status().await
}

async fn diff(step: Step<Ports>, Diff { path }: Diff) -> Result<String> {
    step.app().git.diff(path.as_deref()).await
}

async fn write(step: Step<Ports>, Write { path, content }: Write) -> Result<String> {
    step.app().workspace.write(&path, &content).map(|()| "written".into()).map_err(Error::fatal)
}

async fn was_written(step: Step<Ports>, Write { path, content }: Write) -> Result<Found<String>> {
    Ok(if step.app().workspace.read(&path).is_ok_and(|now| now == content) {
        Found::Done("written".into())
    } else {
        Found::NotDone
    })
}

fn preview(ports: &Ports, Write { path, content }: Write) -> Option<String> {
    let before = match ports.workspace.read(&path) {
        Ok(before) => before,
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => String::new(),
        Err(error) => return Some(format!("What this would replace cannot be shown: {error}")),
    };
    Some(similar::TextDiff::from_lines(&before, &content).unified_diff().header(&path, &path).to_string())
}

async fn apply(step: Step<Ports>, Apply { patch }: Apply) -> Result<String> {
    step.app().git.apply(&patch, &[]).await.map(|_| "applied".into())
}

async fn was_applied(step: Step<Ports>, Apply { patch }: Apply) -> Result<Found<String>> {
    let git = &step.app().git;
    Ok(
        match (
            git.apply(&patch, &["--check"]).await.is_ok(),
            git.apply(&patch, &["--check", "--reverse"]).await.is_ok(),
        ) {
            (false, true) => Found::Done("applied".into()),
            (true, false) => Found::NotDone,
            _ => Found::Unknown,
        },
    )
}

async fn command(step: Step<Ports>, Command { command }: Command) -> Result<Ran> {
    step.app().shell.run(&command, Box::pin(step.cancellation().cancelled_owned())).await
}
