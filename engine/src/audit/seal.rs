//! Putting the heads of logs into the Merkle log, and signing it.
//!
//! A commit queues its run in its own transaction. So one that commits late is sealed when it does,
//! and one that rolls back is never waited for.

use super::tree::{Hashes, Head};
use super::{Checkpoint, SealKey};
use crate::log::{ADMIN_LOG, Commit};
use crate::store::{HeadRow, Leaves, RunKey, Sealing, Vault};
use crate::{Client, ClientError, Timestamp};

/// Makes checkpoints. Any number can work on one database.
pub struct Sealer {
    client: Client,
    key: SealKey,
    last: Option<Checkpoint>,
}

fn refused(why: impl ToString) -> ClientError {
    ClientError::SealRefused { why: why.to_string() }
}

impl Sealer {
    /// A sealer for this client's database.
    pub fn new(client: Client, key: SealKey) -> Self {
        Self { client, key, last: None }
    }

    /// Signs nothing that does not extend this checkpoint, which was kept outside the database.
    pub fn after(&mut self, kept: Checkpoint) {
        if self.last.as_ref().is_none_or(|last| last.size() <= kept.size()) {
            self.last = Some(kept);
        }
    }

    /// Seals everything that was committed before the call, and gives the checkpoint that covers it.
    /// It refuses a log that is not the one which it signed before.
    pub async fn seal(&mut self) -> Result<Checkpoint, ClientError> {
        let client = self.client.clone();
        let (vault, mut began) = (client.store().vault()?, None);
        loop {
            let Some(sealing) = vault.sealing().await? else {
                self.require_continuity(vault, None).await?;
                vault.begin_sealing().await?;
                continue;
            };
            let began = *began.get_or_insert(sealing.now);
            let (checkpoint, more) = self.seal_part(vault, &sealing).await?;
            self.last = checkpoint.clone().or(self.last.take());
            // Under a load that never lets the queue empty, what came after the call is left for the next.
            if let Some(checkpoint) =
                checkpoint.filter(|_| !more || sealing.waiting_since.is_some_and(|since| since > began))
            {
                return Ok(checkpoint);
            }
        }
    }

    /// Halts effects if the database does not continue the last checkpoint, as after a restore. It
    /// does so once for each checkpoint.
    pub async fn guard(&self) -> Result<(), ClientError> {
        let (Some(last), vault) = (&self.last, self.client.store().vault()?) else { return Ok(()) };
        let stored = vault.sealing().await?.map(|sealing| sealing.checkpoint()).transpose()?.flatten();
        if let Some(stored) = stored
            && stored.follows(last, vault).await?
        {
            return Ok(());
        }
        let sign =
            format!("it does not continue the checkpoint of size {} and root {}", last.size(), last.root);
        self.client.halt_for(&sign, crate::client::Sign::Lasting).await
    }

    async fn require_continuity(
        &self,
        vault: &dyn Vault,
        stored: Option<&Checkpoint>,
    ) -> Result<(), ClientError> {
        match (&self.last, stored) {
            (_, Some(stored)) if !self.key.public_key().signed(stored) => Err(refused(
                "the database's checkpoint is signed by another key; if this one replaces it, add that public key to this key's file",
            )),
            (None, _) => Ok(()),
            (Some(last), Some(stored)) if stored.follows(last, vault).await? => Ok(()),
            (Some(last), _) => Err(refused(format_args!(
                "the database does not continue the earlier checkpoint of size {}: it was rewritten or restored, or is another. After a restore, seal with a new checkpoint file",
                last.size()
            ))),
        }
    }

    /// The checkpoint, unless another sealer got in first, and whether there is more to seal.
    async fn seal_part(
        &self,
        vault: &dyn Vault,
        sealing: &Sealing,
    ) -> Result<(Option<Checkpoint>, bool), ClientError> {
        let (stored, size, mut hashes) = (sealing.checkpoint()?, sealing.size, Hashes::default());
        self.require_continuity(vault, stored.as_ref()).await?;
        let root = hashes.with(vault, |hashes| hashes.root(size)).await?;
        if stored.as_ref().map_or(size > 0, |stored| (stored.size(), stored.root) != (size, root)) {
            return Err(refused("the database's leaves do not match its own checkpoint; `verify` says more"));
        }
        let unsealed = vault.unsealed().await?;
        let (admin, now) = (self.admin_head(vault).await?, Timestamp::wall_clock());
        let news =
            unsealed.heads.into_iter().chain(admin).filter_map(|HeadRow { run, id, commit, sealed }| {
                let head = Head { seq: commit.last_seq(), time: now, hash: commit.hash, id };
                let is_sealed = sealed
                    .and_then(|entry| Head::read(&entry))
                    .is_some_and(|sealed| sealed.hash == head.hash);
                (!is_sealed).then(|| (run, head.entry()))
            });
        let leaves: Vec<_> =
            (size..).zip(news).map(|(position, (run, entry))| hashes.grow(position, run, entry)).collect();
        let grown = size + leaves.len() as u64;
        let checkpoint =
            self.key.sign(grown, hashes.root(grown)).ok_or_else(|| refused("the key would not sign"))?;
        let is_idle = stored.is_some() && leaves.is_empty() && unsealed.marks.is_empty();
        let sealed = is_idle || vault.seal(size, &leaves, &checkpoint.to_string(), &unsealed.marks).await?;
        Ok((sealed.then_some(checkpoint), unsealed.more))
    }

    async fn admin_head(&self, vault: &dyn Vault) -> Result<Option<HeadRow>, ClientError> {
        let sealed = vault.leaves(Leaves::LastOf(RunKey::ADMIN_LOG)).await?.pop().map(|leaf| leaf.entry);
        let known = sealed.as_deref().and_then(Head::read).map_or(0, |head| head.seq);
        let row = |commit: Commit| HeadRow { run: RunKey::ADMIN_LOG, id: ADMIN_LOG.into(), commit, sealed };
        Ok(self.client.store().admin_log(known).await?.0.pop().map(row))
    }
}

impl Sealing {
    pub(super) fn checkpoint(&self) -> Result<Option<Checkpoint>, ClientError> {
        self.note
            .as_deref()
            .map(str::parse)
            .transpose()
            .map_err(|_| refused("the database's checkpoint cannot be read"))
    }
}

impl Client {
    /// Where sealing stands, if it has begun.
    #[doc(hidden)]
    pub async fn sealing(&self) -> Result<Option<Sealing>, ClientError> {
        Ok(self.store().vault()?.sealing().await?)
    }
}
