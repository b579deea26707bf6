//! Reading the two ends of a run, at a cost that does not grow with its length.

use std::sync::Arc;

use super::{Client, ClientError, RunSummary, unreadable};
use crate::Json;
use crate::log::{Actor, Chain, Commit, Event, Kind, LogError};
use crate::store::Part;

/// How a run began.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// Where it stands now.
    pub run: RunSummary,
    /// Who started it.
    pub by: Actor,
    /// Its input.
    pub input: Option<Json>,
    /// The run that it is a child of.
    pub parent: Option<Arc<str>>,
    /// The run that it is a fork of.
    pub forked_from: Option<Arc<str>>,
}

impl Client {
    /// Reads how a run began.
    #[doc(hidden)]
    pub async fn origin(&self, id: &str) -> Result<Origin, ClientError> {
        let (row, events) = self.first_events(id).await?;
        let mut events = events.into_iter();
        let Some(Event { kind: Kind::Created { by, .. }, payload: input, .. }) = events.next() else {
            return Err(unreadable(id)(LogError::Missing { seq: 1 }));
        };
        let (parent, forked_from) = match events.next().map(|event| event.kind) {
            Some(Kind::Adopted { parent, .. }) => (Some(parent), None),
            Some(Kind::Forked { from, .. }) => (None, Some(from)),
            _ => (None, None),
        };
        Ok(Origin { run: row.into(), by, input, parent, forked_from })
    }

    /// The last `count` events whose seq is at most `up_to`. They are checked against each other
    /// and the hash stored before them, not against the whole log.
    #[doc(hidden)]
    pub async fn excerpt(&self, id: &str, up_to: u64, count: u64) -> Result<Vec<Event>, ClientError> {
        let (mut chain, commits) = self.chain_before(id, up_to, count).await?;
        let mut events = Vec::new();
        for commit in &commits {
            events.extend(chain.follow(commit).map_err(unreadable(id))?);
        }
        events.retain(|event| event.seq <= up_to);
        Ok(events.split_off(events.len().saturating_sub(usize::try_from(count).unwrap_or(usize::MAX))))
    }

    /// At least the last `count` commits that begin by `up_to`, and the end of the chain before them.
    pub(super) async fn chain_before(
        &self,
        id: &str,
        up_to: u64,
        count: u64,
    ) -> Result<(Chain, Vec<Commit>), ClientError> {
        let mut commits =
            self.load(id, Part::Last { up_to, commits: count.saturating_add(1) }).await?.commits;
        if commits.first().is_none_or(|first| first.seq == 1) {
            return Ok((Chain::new(id), commits));
        }
        Ok((Chain::after(&commits.remove(0).last().map_err(unreadable(id))?), commits))
    }
}
