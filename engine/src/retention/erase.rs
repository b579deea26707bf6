//! Erasing runs' payloads. Their headers and digests stay, so their logs still verify.

use std::collections::HashSet;
use std::sync::Arc;

use serde::Serialize;

use super::{Guard, Scope};
use crate::audit::Examined;
use crate::client::{send_on_await, unreadable};
use crate::log::{Actor, AdminChange, Commit, Held, Kind};
use crate::store::{History, Loaded, Part, Removal, Removing, tags};
use crate::{Client, ClientError, Flaw};

/// An erasure about to be made. Await it.
#[must_use = "nothing is erased until this is awaited"]
pub struct Erase<'client> {
    client: &'client Client,
    scope: Scope,
    comment: Option<String>,
    dry_run: bool,
}

/// What an erasure did, or would do.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct Erased {
    /// The runs whose payloads are gone.
    pub erased: Vec<Arc<str>>,
    /// Those among their children and forks that had been pruned. Their archives still hold their payloads.
    pub archived: Vec<Arc<str>>,
    /// The runs that must be kept, and why. Nothing of their families was erased.
    pub refused: Vec<Flaw>,
}

impl Client {
    /// Removes the payloads of a final run, or of a subject's, and of their children and forks: from
    /// logs, inboxes, requests and streams. It cannot be undone. Who ordered it, and why, is logged.
    pub fn erase(&self, scope: Scope) -> Erase<'_> {
        Erase { client: self, scope, comment: None, dry_run: false }
    }
}

send_on_await!(Erase => Erased);

impl Erase<'_> {
    /// Says why. This is kept, so leave the person's data out of it.
    pub fn comment(self, comment: impl Into<String>) -> Self {
        Self { comment: Some(comment.into()), ..self }
    }

    /// Gives the answer, but changes nothing.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    async fn send(self) -> Result<Erased, ClientError> {
        let Self { client, scope, comment, dry_run } = self;
        let (roots, named) = match scope.held()? {
            Held::Run(id) => (vec![Arc::clone(&id)], Some(id)),
            Held::Subject(digest) => (client.tagged(tags::subject(digest)).await?, None),
            Held::Workflow(_) => {
                return Err(crate::limits::Problem::Impossible.of("an erasure of a whole workflow").into());
            }
        };
        let (by, mut guard, mut outcome) =
            (client.actor().await?, Guard::read(client).await?, Erased::default());
        // Again and again, since a run can be forked until it has been erased.
        while outcome.refused.is_empty() {
            let (mut seen, mut doomed) = (HashSet::new(), Vec::new());
            outcome = Erased::default();
            // Oldest first, so that a parent comes before its children.
            for root in roots.iter().rev() {
                if !seen.contains(root) {
                    let family = client.family(Arc::clone(root)).await?;
                    doomed.push(outcome.consider(client, &guard, &family).await?);
                    seen.extend(family);
                }
            }
            let runs = doomed.iter().map(Vec::len).sum::<usize>() as u64;
            if dry_run || runs == 0 {
                outcome.erased.extend(doomed.concat());
                break;
            }
            let change = AdminChange::ErasureOrdered { run: named.clone(), runs };
            let order = client.administer(comment.as_deref(), |_, _| Some(change.clone())).await?;
            for family in doomed {
                // Children first, so that an erasure which is cut short can be ordered again.
                for id in family.into_iter().rev() {
                    if let Some(problem) =
                        erase_one(client, &mut guard, &id, (&by, order.unwrap_or_default())).await?
                    {
                        outcome.refused.push(Flaw { id: id.to_string(), problem });
                        break;
                    }
                    outcome.erased.push(id);
                }
            }
        }
        // Even if nothing was left to erase, since an earlier erasure may have stopped just short of this.
        if !dry_run {
            client.store().vault()?.scrub().await?;
        }
        Ok(outcome)
    }
}

impl Erased {
    /// The runs of a family that are still to be erased, unless any of it must be kept.
    async fn consider(
        &mut self,
        client: &Client,
        guard: &Guard,
        family: &[Arc<str>],
    ) -> Result<Vec<Arc<str>>, ClientError> {
        let (mut doomed, mut gone, refused) = (Vec::new(), Vec::new(), self.refused.len());
        for id in family {
            let (examined, history) = Examined::stored(client.load(id, Part::ALL).await?);
            let history = match history {
                Ok(history) => client.broken_seal(&history.row, &examined).await?.map_or(Ok(history), Err),
                unsound => unsound,
            };
            let problem = match (history, examined.removed) {
                (Err(problem), _) => {
                    Some(format!("it does not verify, and erasing it would hide that: {problem}"))
                }
                (Ok(_), Some(Removal::Pruned)) => {
                    self.archived.push(Arc::clone(id));
                    None
                }
                (Ok(_), Some(Removal::Erased)) => {
                    gone.push(Arc::clone(id));
                    None
                }
                (Ok(history), None) => {
                    doomed.push(Arc::clone(id));
                    guard.keeps(client, &history).await?.or(held_by_parent(client, &history, family).await?)
                }
            };
            self.refused.extend(problem.map(|problem| Flaw { id: id.to_string(), problem }));
        }
        self.erased.extend(gone);
        Ok(if self.refused.len() == refused { doomed } else { Vec::new() })
    }
}

async fn held_by_parent(
    client: &Client,
    history: &History,
    family: &[Arc<str>],
) -> Result<Option<String>, ClientError> {
    let Some(parent) = history.state.parent.as_ref().filter(|_| family.first() == Some(&history.row.id))
    else {
        return Ok(None);
    };
    let remains = client.load(&parent.id, Part::ROW).await?.row.removed.is_none();
    Ok(remains.then(|| format!("its parent {} holds its input and output too, so erase that", parent.id)))
}

/// Returns why not, if it has come to be kept since it was considered.
async fn erase_one(
    client: &Client,
    guard: &mut Guard,
    id: &str,
    (by, order): (&Actor, u64),
) -> Result<Option<String>, ClientError> {
    loop {
        let run = client.load(id, Part::ALL).await?;
        let Loaded { row, commits, now, .. } = &run;
        let commits = commits.iter().map(Commit::erased).collect::<Result<_, _>>().map_err(unreadable(id))?;
        let (key, inbox, now) = (row.key, row.inbox, *now);
        let (examined, mut history) = match Examined::stored(run) {
            (Examined { removed: Some(_), .. }, _) => return Ok(None),
            (_, Ok(History { row, .. })) if row.removed.is_some() || !row.status.is_final() => {
                return Ok(Some("its row does not match its log; `rebuild` puts that right".into()));
            }
            (examined, Ok(history)) => (examined, history),
            (_, Err(problem)) => return Ok(Some(problem)),
        };
        if let Some(why) = guard.keeps(client, &history).await? {
            return Ok(Some(why));
        }
        let last =
            history.chain.close(now, Kind::Erased { by: by.clone(), order }).map_err(unreadable(id))?;
        let tags = examined.tags.into_iter().filter(|tag| !tags::is_subject(tag)).collect();
        let removing = Removing { run: key, was: None, inbox, commits, last, tags };
        if client.store().vault()?.remove(guard.admin_seq, Removal::Erased, &[removing]).await? {
            return Ok(None);
        }
        *guard = Guard::read(client).await?;
    }
}
