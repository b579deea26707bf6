//! What a store keeps for audits and for removing data. None of it is on the path of a run.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use serde::Serialize;

use super::{Decided, Listing, Opened, RunKey, StoreError};
use crate::log::{Commit, Digest};
use crate::{Reason, Status, Timestamp};

/// The Merkle log, the derived tables, removal, and wrapped keys. Each call is atomic.
#[async_trait]
pub trait Vault: Send + Sync {
    /// Where sealing stands, if it has begun.
    async fn sealing(&self) -> Result<Option<Sealing>, StoreError>;

    /// From now on each commit queues its run, in its own transaction. The runs that exist are queued too.
    async fn begin_sealing(&self) -> Result<(), StoreError>;

    /// The oldest part of that queue.
    async fn unsealed(&self) -> Result<Unsealed, StoreError>;

    /// Adds leaves and their checkpoint, and takes `marks` off the queue. Returns false, having
    /// done nothing, unless the tree had `size` leaves.
    async fn seal(
        &self,
        size: u64,
        leaves: &[LeafRow],
        note: &str,
        marks: &[i64],
    ) -> Result<bool, StoreError>;

    /// Some leaves, by position.
    async fn leaves(&self, wanted: Leaves<'_>) -> Result<Vec<LeafRow>, StoreError>;

    /// What the derived tables hold for each of these runs.
    async fn derived(&self, runs: &[RunKey]) -> Result<Vec<Derived>, StoreError>;

    /// Replaces what is derived for a run. Returns false if it has an owner, or has changed.
    async fn restore(&self, restoration: &Restoration) -> Result<bool, StoreError>;

    /// Erases or prunes final runs. Returns false, having done nothing, if the administrative log's
    /// last commit is not at `admin_seq`, or one of them has changed.
    async fn remove(&self, admin_seq: u64, removal: Removal, runs: &[Removing]) -> Result<bool, StoreError>;

    /// Overwrites what has been removed, where the store's files would still hold it.
    async fn scrub(&self) -> Result<(), StoreError>;

    /// How many bytes the log of each of these runs takes, in any order.
    async fn sizes(&self, runs: &[RunKey]) -> Result<Vec<(RunKey, u64)>, StoreError>;

    /// The wrapped data keys, oldest first. While there are any, a write that is not encrypted
    /// fails with [`StoreError::Locked`].
    async fn data_keys(&self) -> Result<Vec<Vec<u8>>, StoreError>;

    /// Replaces them with a list that has one more. Returns false if another was added meanwhile.
    async fn add_data_key(&self, all: &[Vec<u8>]) -> Result<bool, StoreError>;
}

/// Where sealing stands.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sealing {
    /// How many leaves there are.
    pub size: u64,
    /// The latest checkpoint, once there is one.
    pub note: Option<String>,
    /// When the oldest commit in the queue was made.
    pub waiting_since: Option<Timestamp>,
    /// The database's time.
    pub now: Timestamp,
}

/// Part of the queue of runs to seal.
#[derive(Debug, Clone, Default)]
pub struct Unsealed {
    /// The store's numbers for these entries.
    pub marks: Vec<i64>,
    /// Whether the queue may have more.
    pub more: bool,
    /// Each of their runs once, as it was after they were read.
    pub heads: Vec<HeadRow>,
}

/// The end of a run's log.
#[derive(Debug, Clone)]
pub struct HeadRow {
    /// The run.
    pub run: RunKey,
    /// Its id.
    pub id: Arc<str>,
    /// Its last commit, without payloads.
    pub commit: Commit,
    /// The entry of its latest leaf.
    pub sealed: Option<Vec<u8>>,
}

/// A leaf of the Merkle log.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LeafRow {
    /// Its place, from 0.
    pub position: u64,
    /// The run that it is filed under, or [`RunKey::ADMIN_LOG`]. No hash covers this.
    pub run: RunKey,
    /// What is hashed.
    pub entry: Vec<u8>,
    /// Its own hash, and that of each subtree which it completes.
    pub hashes: Vec<Digest>,
}

/// Which leaves to read.
#[derive(Debug, Clone)]
pub enum Leaves<'a> {
    /// Those at these places.
    At(&'a [u64]),
    /// Those in this range.
    Between(Range<u64>),
    /// Those filed under these runs.
    Of(&'a [RunKey]),
    /// The last that is filed under this run.
    LastOf(RunKey),
}

/// One run's rows in the derived tables.
#[derive(Debug, Clone, Default)]
pub struct Derived {
    /// Its tags.
    pub tags: Vec<String>,
    /// Its requests, each with its listing while it is open.
    pub requests: Vec<(Opened, Option<Listing>)>,
    /// The messages that are spelled out as decisions, by number. Their actors have no roles.
    pub decisions: Vec<(u64, Decided)>,
}

/// What a run's log and inbox say that the other tables should hold.
#[derive(Debug, Clone)]
pub struct Restoration {
    /// The run.
    pub run: RunKey,
    /// Its count of messages, and the seq of its last commit, when they were read.
    pub as_of: (u64, u64),
    /// Its workflow.
    pub workflow: Arc<str>,
    /// Its status and reason. An open run also becomes due.
    pub standing: (Status, Option<Reason>),
    /// The seq of the commit that last changed its row.
    pub tail: u64,
    /// When it was created, and last changed.
    pub times: (Timestamp, Timestamp),
    /// The only signals that it accepts, one to a line.
    pub signals: Option<String>,
    /// What has been removed of it.
    pub removed: Option<Removal>,
    /// The rest. The inbox is append-only, so its decisions stay as they are.
    pub derived: Derived,
}

/// What has been removed of a run.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Serialize,
    schemars::JsonSchema,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Removal {
    /// Its payloads.
    Erased,
    /// Its log, which is in an archive.
    Pruned,
}

/// One run's part in a removal. Its progress goes, and every tag but those in `tags`. Of its
/// messages and requests, erasing takes the payloads and pruning the rows.
#[derive(Debug, Clone)]
pub struct Removing {
    /// The run.
    pub run: RunKey,
    /// What had been removed of it when it was read.
    pub was: Option<Removal>,
    /// Its count of messages then.
    pub inbox: u64,
    /// For erasing, its commits with their new payloads. Pruning deletes them all.
    pub commits: Vec<Commit>,
    /// The commit that logs the removal.
    pub last: Commit,
    /// The tags that it keeps.
    pub tags: Vec<String>,
}
