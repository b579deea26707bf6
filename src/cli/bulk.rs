//! Applying a command to one run, or to all that match the filters of `runs`.

use std::io::IsTerminal;

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::args::Selection;
use super::context::Context;
use super::failure::{Exit, Failure};
use super::text::{count, escape};
use crate::{Client, ClientError, RunFilter};

const AT_ONCE: usize = 16;
const PROGRESS_EVERY: usize = 1000;

/// What was done to a run, or would be: as JSON, and in words.
pub type Done = Vec<(Value, String)>;

impl Selection {
    pub fn is_filtered(&self) -> bool {
        self.filter.status.is_some()
            || self.filter.reason.is_some()
            || self.filter.workflow.is_some()
            || self.filter.subject.is_some()
            || self.filter.queue.is_some()
            || !self.filter.label.is_empty()
    }

    pub fn check(&self) -> Result<(), Failure> {
        let usage = || {
            Failure::Usage(
                "give either a run's id, or at least one of --status, --reason, --workflow, --subject, --label and --queue"
                    .into(),
            )
        };
        (self.id.is_some() != self.is_filtered()).then_some(()).ok_or_else(usage)
    }
}

/// The runs are chosen first, so that changing them does not change the choice.
pub async fn select(client: &Client, selection: &Selection, open: bool) -> Result<Vec<String>, Failure> {
    if let Some(id) = &selection.id {
        return Ok(vec![id.clone()]);
    }
    let runs = client
        .runs(RunFilter { open, ..selection.filter.clone().into() })
        .take(selection.filter.limit.unwrap_or(usize::MAX));
    Ok(runs.map_ok(|run| run.id.to_string()).try_collect().await?)
}

pub async fn apply(
    context: &Context,
    selection: &Selection,
    ids: &[String],
    act: impl AsyncFn(&str) -> Result<Done, ClientError>,
) -> Result<Exit, Failure> {
    let print = |done: Done| {
        done.into_iter().try_for_each(|(mut value, text)| {
            value["dry_run"] = selection.dry_run.into();
            context.print(&value, |_| {
                escape(&if selection.dry_run {
                    format!("Not done, as this is a dry run: {text}")
                } else {
                    text
                })
            })
        })
    };
    if let Some(id) = &selection.id {
        return print(act(id).await?).map(|()| Exit::Done);
    }
    let (mut results, mut refused) =
        (stream::iter(ids).map(async |id| (id, act(id).await)).buffered(AT_ONCE).enumerate(), 0);
    while let Some((at, (id, result))) = results.next().await {
        match result {
            Ok(done) => print(done)?,
            Err(error @ (ClientError::Store(_) | ClientError::BadToken { .. })) => return Err(error.into()),
            Err(error) => {
                refused += 1;
                context.print(&json!({"id": id, "error": error.to_string()}), |_| {
                    escape(&format!("Refused: {error}"))
                })?;
            }
        }
        // At a terminal the lines themselves are the progress.
        if (at + 1) % PROGRESS_EVERY == 0 && !std::io::stdout().is_terminal() {
            context.warn(format_args!("{} of {}", at + 1, ids.len()));
        }
    }
    let changed = if selection.dry_run { "; nothing was changed" } else { "" };
    context
        .say(format_args!("{} matched, and {refused} refused{changed}.", count(ids.len() as u64, "run")))?;
    Ok(if refused == 0 { Exit::Done } else { Exit::Refused })
}
