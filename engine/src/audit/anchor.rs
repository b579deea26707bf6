//! Holding the database's Merkle log to its checkpoints.

use std::hash::{BuildHasher, RandomState};

use super::tree::{Hashes, Head};
use super::{Anchor, Checkpoint, Tally};
use crate::log::ADMIN_LOG;
use crate::store::{LeafRow, Leaves, Part, RunKey, Vault};
use crate::{Client, ClientError};

pub(super) const SEALS: &str = "(the seals)";
pub(super) const ADMIN: &str = "(the administrative log)";
const LEAVES_PER_PAGE: u64 = 8192;

/// The checkpoint that runs are held to.
pub(super) struct Seals<'a> {
    pub vault: &'a dyn Vault,
    pub checkpoint: Checkpoint,
    /// The database says which leaves are a run's, and could leave one out. So the leaves that
    /// runs were held to are added up under a secret key, and must come to the sum of them all.
    secret: RandomState,
    sum: u64,
}

impl<'a> Seals<'a> {
    /// The database's latest checkpoint, checked against `anchor`.
    pub async fn of(
        client: &'a Client,
        anchor: Option<&Anchor>,
        tally: &mut Tally,
    ) -> Result<Option<Self>, ClientError> {
        let (vault, kept) =
            (client.store().vault().ok(), anchor.and_then(|anchor| anchor.checkpoint.as_ref()));
        let sealing = if let Some(vault) = vault { vault.sealing().await? } else { None };
        let stored = sealing
            .and_then(|sealing| sealing.checkpoint().inspect_err(|error| tally.flaw(SEALS, error)).ok()?);
        if anchor.zip(kept).is_some_and(|(anchor, kept)| !anchor.key.signed(kept)) {
            tally.flaw(SEALS, "the checkpoint that was given is not signed by that public key");
        }
        let Some((vault, checkpoint)) = vault.zip(stored) else {
            match anchor {
                Some(_) => tally.flaw(
                    SEALS,
                    "the database has no checkpoint: it was never sealed, or its seals were deleted",
                ),
                None => tally.unproved.push(
                    "nothing is sealed, so a run could have been rewritten whole, cut short or deleted"
                        .into(),
                ),
            }
            return Ok(None);
        };
        match (anchor, kept) {
            (Some(anchor), _) if !anchor.key.signed(&checkpoint) => tally.flaw(SEALS, "the database's checkpoint is not signed by that public key"),
            (_, Some(kept)) if !checkpoint.follows(kept, vault).await? => tally.flaw(SEALS, format_args!(
                "the database's checkpoint, of size {}, does not continue the one that was given, of size {}", checkpoint.size(), kept.size()
            )),
            (_, Some(_)) => {}
            (Some(_), None) => tally.unproved.push("no checkpoint kept elsewhere was given, so the database could have been put back to an earlier one".into()),
            (None, _) => tally.unproved.push("no public key and checkpoint kept elsewhere were given, so the seals could have been rewritten with the runs".into()),
        }
        Ok(Some(Self { vault, checkpoint, secret: RandomState::new(), sum: 0 }))
    }

    fn mark(&self, leaf: &LeafRow) -> u64 {
        self.secret.hash_one((leaf.position, &leaf.entry))
    }

    /// Notes that a run has been held to these leaves.
    pub fn account(&mut self, leaves: &[LeafRow]) {
        self.sum = leaves.iter().fold(self.sum, |sum, leaf| sum.wrapping_add(self.mark(leaf)));
    }

    /// Whether the checkpoint includes the last of a run's leaves. This is for when the whole tree is not read.
    pub async fn includes(&self, leaves: &[LeafRow]) -> Result<bool, ClientError> {
        let checkpoint = &self.checkpoint;
        let holds = |hashes: &Hashes, leaf: &LeafRow| {
            checkpoint.includes(leaf.position, &leaf.entry, hashes.inclusion(leaf.position, checkpoint))
        };
        Ok(Hashes::default()
            .with(self.vault, |hashes| leaves.last().is_none_or(|leaf| holds(hashes, leaf)))
            .await?)
    }

    async fn page(&self, start: u64) -> Result<Vec<LeafRow>, ClientError> {
        Ok(self
            .vault
            .leaves(Leaves::Between(start..self.checkpoint.size().min(start + LEAVES_PER_PAGE)))
            .await?)
    }

    /// Computes the tree again from its leaves, and makes sure that every one was accounted for.
    pub async fn check_whole(&self, client: &Client, tally: &mut Tally) -> Result<(), ClientError> {
        let (mut hashes, mut sum, mut size) = (Hashes::default(), 0_u64, 0);
        while size < self.checkpoint.size() {
            let (page, before) = (self.page(size).await?, size);
            for leaf in page {
                sum = sum.wrapping_add(self.mark(&leaf));
                if hashes.grow(size, leaf.run, leaf.entry.clone()) != leaf {
                    tally.flaw(SEALS, format_args!("leaf {size} is missing, or does not match its hashes"));
                    return Ok(());
                }
                size += 1;
            }
            if size == before {
                tally.flaw(SEALS, format_args!("leaf {size} is missing"));
                return Ok(());
            }
            hashes.trim(size);
        }
        if hashes.root(size) != self.checkpoint.root {
            tally.flaw(SEALS, "the leaves are not those that the checkpoint signs");
        } else if sum != self.sum {
            self.name_the_missing(client, tally).await?;
        }
        Ok(())
    }

    async fn name_the_missing(&self, client: &Client, tally: &mut Tally) -> Result<(), ClientError> {
        for start in (0..self.checkpoint.size()).step_by(LEAVES_PER_PAGE as usize) {
            let heads: Vec<_> = self
                .page(start)
                .await?
                .into_iter()
                .filter_map(|leaf| Some((leaf.run, Head::read(&leaf.entry)?)))
                .collect();
            let ids: Vec<_> = heads
                .iter()
                .filter(|(_, head)| &*head.id != ADMIN_LOG)
                .map(|(_, head)| head.id.clone())
                .collect();
            let rows =
                client.store().load(&ids, Part::ROW).await?.into_iter().map(|run| (run.row.id, run.row.key));
            let keys: std::collections::HashMap<_, _> =
                rows.chain([(ADMIN_LOG.into(), RunKey::ADMIN_LOG)]).collect();
            for (filed, Head { id, seq, time, .. }) in heads {
                let (found, id) = (keys.get(&id), if &*id == ADMIN_LOG { ADMIN } else { &id });
                if found != Some(&filed)
                    && tally
                        .problems
                        .iter()
                        .all(|flaw| flaw.id != id || !flaw.problem.starts_with("it was sealed"))
                {
                    let fate = if found.is_some() {
                        "its seal has been filed under another run"
                    } else {
                        "it has been deleted"
                    };
                    tally.flaw(id, format_args!("it was sealed at {time} with {seq} events, and {fate}"));
                }
            }
        }
        if tally.problems.is_empty() {
            tally.flaw(SEALS, "the database left out a run or a leaf that the checkpoint covers");
        }
        Ok(())
    }
}
