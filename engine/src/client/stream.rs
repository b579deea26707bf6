//! A run as one resumable sequence: its events, with its steps' progress in between.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};

use futures::{Stream, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::watch::POLL_INTERVAL;
use super::{Client, ClientError, identifier, unreadable};
use crate::log::{Chain, Event, Key, LogError};
use crate::store::{self, Hint, Store, Tail};
use crate::{Clock, Json, time};

/// Something that a body reported while it ran. It is not part of the log: it is not hashed, a
/// crash can lose the last of it, and the attempt's logged outcome supersedes it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// The step.
    pub key: Key,
    /// Its attempt. A later one starts over.
    pub attempt: u32,
    /// What it reported.
    pub data: Json,
}

/// A place in a run's stream. It prints as `12.3`, the third piece of progress after event 12.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor {
    /// The last event.
    pub seq: u64,
    /// How many pieces of progress after it.
    pub number: u64,
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.seq, self.number)
    }
}

impl std::str::FromStr for Cursor {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (seq, number) = text.split_once('.').unwrap_or((text, "0"));
        Ok(Self { seq: seq.parse()?, number: number.parse()? })
    }
}

/// One item of a run's stream.
#[derive(Debug, Clone, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "items are passed on, not kept")]
pub enum Entry {
    /// An event of its log.
    Event(Event),
    /// A step's progress.
    Progress(Progress),
}

/// Wakes each run's readers when it moves. One task listens for them all, while there are any.
#[derive(Default)]
pub(super) struct Bells(Mutex<Option<HashMap<Arc<str>, Weak<Notify>>>>);

impl Bells {
    fn of(self: &Arc<Self>, id: &Arc<str>, store: &dyn Store, clock: &Arc<dyn Clock>) -> Arc<Notify> {
        let mut bells = self.0.lock();
        if bells.is_none() {
            tokio::spawn(Arc::clone(self).ring(store.hints(), Arc::clone(clock)));
        }
        let slot = bells.get_or_insert_default().entry(Arc::clone(id)).or_default();
        let bell = slot.upgrade().unwrap_or_default();
        *slot = Arc::downgrade(&bell);
        bell
    }

    async fn ring(self: Arc<Self>, mut hints: tokio::sync::broadcast::Receiver<Hint>, clock: Arc<dyn Clock>) {
        loop {
            let listen = async {
                loop {
                    if let Hint::Moved(id) | Hint::Settled(id) = store::next_hint(&mut hints).await {
                        self.0
                            .lock()
                            .as_ref()
                            .and_then(|bells| bells.get(&id)?.upgrade())
                            .inspect(|bell| bell.notify_waiters());
                    }
                }
            };
            time::timeout::<()>(&*clock, POLL_INTERVAL, listen).await;
            let is_idle = |bells: &mut HashMap<_, Weak<Notify>>| {
                bells.retain(|_, bell| bell.strong_count() > 0);
                bells.is_empty()
            };
            if self.0.lock().take_if(is_idle).is_some() {
                return;
            }
        }
    }
}

struct Reader {
    id: Arc<str>,
    chain: Chain,
    read: Cursor,
    bell: Arc<Notify>,
}

impl Client {
    /// Everything in a run after `after`, and then whatever comes until it ends. Any process can
    /// read it, and can take up again from the cursor of the last item that it got.
    pub fn stream(
        &self,
        id: &str,
        after: Cursor,
    ) -> impl Stream<Item = Result<(Cursor, Entry), ClientError>> + Send + use<'_> {
        self.entries(id, after, true)
    }

    /// The same, but it ends with what the run has now.
    pub fn stream_so_far(
        &self,
        id: &str,
        after: Cursor,
    ) -> impl Stream<Item = Result<(Cursor, Entry), ClientError>> + Send + use<'_> {
        self.entries(id, after, false)
    }

    fn entries(
        &self,
        id: &str,
        after: Cursor,
        follow: bool,
    ) -> impl Stream<Item = Result<(Cursor, Entry), ClientError>> + Send + use<'_> {
        let shared = &self.shared;
        let reader = identifier("the run id", id).map(|id| Reader {
            chain: Chain::new(&id),
            read: Cursor::default(),
            bell: shared.bells.of(&id, self.store(), &shared.clock),
            id,
        });
        let reads = stream::try_unfold(Some(reader), move |reader| async move {
            let Some(mut reader) = reader.transpose()? else { return Ok::<_, ClientError>(None) };
            if reader.chain.len() == 0 && after.seq > 0 {
                // What the reader has had is not read again.
                reader.chain = self.chain_before(&reader.id, after.seq, 1).await?.0;
                reader.read.seq = reader.chain.len();
            }
            loop {
                let bell = Arc::clone(&reader.bell);
                let rung = bell.notified();
                let tail = shared.tails.send((Arc::clone(&reader.id), reader.read)).await?;
                let tail = tail.ok_or_else(|| ClientError::UnknownRun { id: Arc::clone(&reader.id) })?;
                let (is_final, more, mut entries) = (tail.status.is_final(), tail.more, Vec::new());
                // The events ahead of a bad one are still given.
                let flaw = reader.merge(tail, &mut entries).map_err(unreadable(&reader.id)).err();
                let ended = ((is_final || !follow) && !more) || flaw.is_some();
                entries.retain(|(cursor, _)| *cursor > after);
                if ended || more || !entries.is_empty() {
                    let entries = stream::iter(entries.into_iter().map(Ok).chain(flaw.map(Err)));
                    return Ok(Some((entries, (!ended).then_some(Ok(reader)))));
                }
                time::timeout(&*shared.clock, POLL_INTERVAL, rung).await;
            }
        });
        reads.try_flatten()
    }
}

impl Reader {
    fn merge(
        &mut self,
        Tail { commits, chunks, .. }: Tail,
        entries: &mut Vec<(Cursor, Entry)>,
    ) -> Result<(), LogError> {
        for commit in &commits {
            entries.extend(
                self.chain
                    .follow(commit)?
                    .into_iter()
                    .map(|event| (Cursor { seq: event.seq, number: 0 }, Entry::Event(event))),
            );
        }
        for (Cursor { seq, number }, data) in chunks {
            let items: Vec<Progress> = serde_json::from_slice(&data).unwrap_or_default();
            self.read = self.read.max(Cursor { seq, number });
            entries.extend(
                (number..).zip(items).map(|(number, item)| (Cursor { seq, number }, Entry::Progress(item))),
            );
        }
        entries.sort_by_key(|(cursor, _)| *cursor);
        self.read = entries.last().map_or(self.read, |(cursor, _)| self.read.max(*cursor));
        Ok(())
    }
}
