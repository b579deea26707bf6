//! Waiting for runs. One task serves all of a client's waiters, a query at a time, and exists only
//! while there are any.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::broadcast::error::TryRecvError;
use tokio::sync::{Notify, oneshot};

use super::ClientError;
use crate::store::{self, Hint, Loaded, Part, Store, StoreError};
use crate::{Clock, Status};

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(250);
const RUNS_PER_QUERY: usize = 512;
/// The poll is for lost hints. It slows by up to this many times, so that many waiters do not load the database.
const SLOWEST_POLL: usize = 8;

#[derive(Clone, Copy)]
pub(super) enum Until {
    Final,
    FinalOrInterrupted,
}

pub(super) struct Watcher {
    store: Arc<dyn Store>,
    clock: Arc<dyn Clock>,
    board: Mutex<Board>,
    joined: Notify,
}

/// It is answered with `None` if there is no such run.
type Waiter = (Until, oneshot::Sender<Option<Loaded>>);

#[derive(Default)]
struct Board {
    waiters: HashMap<Arc<str>, Vec<Waiter>>,
    /// The runs to look at next.
    suspected: BTreeSet<Arc<str>>,
    watching: bool,
}

impl Board {
    fn heed(&mut self, hint: Hint) {
        match hint {
            Hint::Settled(id) if self.waiters.contains_key(&id) => drop(self.suspected.insert(id)),
            Hint::Rescan => {
                self.waiters.retain(|_, waiters| {
                    waiters.retain(|(_, answer)| !answer.is_closed());
                    !waiters.is_empty()
                });
                self.suspected.extend(self.waiters.keys().cloned());
            }
            _ => {}
        }
    }
}

impl Watcher {
    pub fn new(store: Arc<dyn Store>, clock: Arc<dyn Clock>) -> Arc<Self> {
        Arc::new(Self { store, clock, board: Mutex::default(), joined: Notify::new() })
    }

    /// The run's row, and its last commit if it is final. An outage of the database is waited out.
    pub async fn wait(self: &Arc<Self>, id: Arc<str>, until: Until) -> Result<Loaded, ClientError> {
        let (answer, answered) = oneshot::channel();
        let watching = {
            let mut board = self.board.lock();
            board.waiters.entry(Arc::clone(&id)).or_default().push((until, answer));
            board.suspected.insert(Arc::clone(&id));
            std::mem::replace(&mut board.watching, true)
        };
        if watching {
            self.joined.notify_one();
        } else {
            tokio::spawn(Arc::clone(self).watch());
        }
        let answer =
            answered.await.map_err(|_| StoreError::Unreachable("the runtime is shutting down".into()))?;
        answer.ok_or(ClientError::UnknownRun { id })
    }

    async fn watch(self: Arc<Self>) {
        let (mut hints, mut tick, mut failing) = (self.store.hints(), self.clock.sleep(POLL_INTERVAL), false);
        loop {
            let ids: Vec<_> = {
                let mut board = self.board.lock();
                loop {
                    match hints.try_recv() {
                        Ok(hint) => board.heed(hint),
                        Err(TryRecvError::Lagged(_)) => board.heed(Hint::Rescan),
                        Err(TryRecvError::Empty | TryRecvError::Closed) => break,
                    }
                }
                if board.waiters.is_empty() {
                    board.watching = false;
                    return;
                }
                std::mem::take(&mut board.suspected).into_iter().collect()
            };
            for ids in ids.chunks(RUNS_PER_QUERY) {
                let looked = self.look(ids).await;
                if let (Err(error), false) = (&looked, std::mem::replace(&mut failing, looked.is_err())) {
                    tracing::warn!(%error, "waiting for the database");
                }
            }
            let hint = tokio::select! {
                biased;
                () = &mut tick => {
                    let queries = self.board.lock().waiters.len().div_ceil(RUNS_PER_QUERY);
                    tick = self.clock.sleep(POLL_INTERVAL * queries.clamp(1, SLOWEST_POLL) as u32);
                    Hint::Rescan
                }
                () = self.joined.notified() => continue,
                hint = store::next_hint(&mut hints) => hint,
            };
            self.board.lock().heed(hint);
        }
    }

    async fn look(&self, ids: &[Arc<str>]) -> Result<(), StoreError> {
        let runs = self.store.load(ids, Part::Ending).await?;
        let runs: HashMap<_, _> = runs.into_iter().map(|run| (Arc::clone(&run.row.id), run)).collect();
        let mut board = self.board.lock();
        for id in ids {
            // A waiter that came during the query may have just changed the run, so it needs a newer look.
            if board.suspected.contains(id) {
                continue;
            }
            let (run, Some(waiters)) = (runs.get(id), board.waiters.get_mut(id)) else { continue };
            let reached = |(until, _): &mut (Until, _)| match (run.map(|run| run.row.status), until) {
                (Some(Status::Interrupted), Until::FinalOrInterrupted) | (None, _) => true,
                (Some(status), _) => status.is_final(),
            };
            waiters.extract_if(.., reached).for_each(|(_, answer)| drop(answer.send(run.cloned())));
            if waiters.is_empty() {
                board.waiters.remove(id);
            }
        }
        Ok(())
    }
}
