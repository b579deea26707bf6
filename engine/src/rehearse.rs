//! Replaying runs against code, with no effect and no write: the gate before a deploy.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use serde::Serialize;

use crate::runtime::{Execution, Link};
use crate::store::{History, Part, RunFilter};
use crate::{Client, ClientError, Flaw, Workflows};

/// What `check` found.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct Rehearsal {
    /// How many runs were replayed.
    pub runs: u64,
    /// Each run that the code does not fit, and why.
    pub problems: Vec<Flaw>,
}

impl Client {
    /// Replays every open run, or those of one workflow, against `workflows`. No step runs and
    /// nothing is written. A run whose workflow is missing is a problem too.
    pub async fn check(
        &self,
        workflows: impl Into<Workflows>,
        workflow: Option<&str>,
    ) -> Result<Rehearsal, ClientError> {
        let (workflows, mut found) = (workflows.into(), Rehearsal { runs: 0, problems: Vec::new() });
        workflows.mistake.clone().map_or(Ok(()), Err)?;
        let filter = RunFilter { workflow: workflow.map(String::from), open: true, ..RunFilter::default() };
        let mut batches = self.batches(filter).boxed();
        while let Some(rows) = batches.try_next().await? {
            for run in
                self.store().load(&Vec::from_iter(rows.into_iter().map(|row| row.id)), Part::Current).await?
            {
                let id = run.row.id.to_string();
                let problem = match History::read(run) {
                    Ok(history) if history.state.status.is_final() => continue,
                    Ok(history) => {
                        history.require_key().map(|()| rehearse(&workflows, history, self.max_payload))?
                    }
                    Err(error) => Some(error.to_string()),
                };
                found.runs += 1;
                found.problems.extend(problem.map(|problem| Flaw { id, problem }));
            }
        }
        Ok(found)
    }
}

/// Why the code does not fit the run, if it does not.
pub(crate) fn rehearse(workflows: &Workflows, history: History, max_payload: usize) -> Option<String> {
    let Some(code) = workflows.get(&history.row.workflow) else {
        return Some(format!("this program has no workflow {}", history.row.workflow));
    };
    let mut execution =
        Execution::new(Arc::clone(&history.row.id), Arc::clone(code), max_payload, Link::none(), history.now);
    execution.restore(history);
    execution.rehearse().map_or_else(|error| Some(error.to_string()), |()| execution.divergence())
}
