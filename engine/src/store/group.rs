//! Group commit: one statement carries whatever is ready. There is no timer, so a lone item goes
//! at once, and groups grow only because the senders are busy.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Appended, Chunk, Envelope, RunKey, Sent, Store, StoreError, Tail, Write};
use crate::log::{Commit, WorkerId};
use crate::{Cursor, Timestamp};

/// With two, one group is built while the other is in the database.
const SENDERS: usize = 2;
const GROUP_ITEMS: usize = 512;
const GROUP_BYTES: usize = 8 << 20;

/// One write's share of [`Appended`].
pub(crate) struct Receipt {
    pub key: Option<RunKey>,
    /// The run's count of messages, if one of them is urgent.
    pub urgent: Option<u64>,
    pub admin_seq: u64,
    /// The same for the writes that were committed together, or 0.
    pub group: u64,
}

impl Receipt {
    /// For a write after which anything may have been sent.
    pub fn stale(key: Option<RunKey>) -> Self {
        Self { key, urgent: Some(u64::MAX), admin_seq: u64::MAX, group: 0 }
    }
}

pub(crate) type GroupCommit = Group<Arc<Write>, Receipt>;
pub(crate) type GroupAdmin = Group<u64, Arc<(Vec<Commit>, Timestamp)>>;
pub(crate) type GroupEmit = Group<Chunk, ()>;
pub(crate) type GroupSend = Group<(Arc<str>, Envelope), Sent>;
pub(crate) type GroupTail = Group<(Arc<str>, Cursor), Option<Tail>>;

type Answers<A> = Result<Vec<A>, StoreError>;
type Call<T, A> = for<'a> fn(&'a dyn Store, Option<WorkerId>, &'a [T]) -> BoxFuture<'a, Answers<A>>;
type Asker<A> = oneshot::Sender<Result<A, StoreError>>;

pub(crate) struct Group<T, A> {
    store: Arc<dyn Store>,
    worker: Option<WorkerId>,
    call: Call<T, A>,
    bytes: fn(&T) -> usize,
    queue: Mutex<Queue<T, A>>,
}

struct Queue<T, A> {
    waiting: VecDeque<(T, Asker<A>)>,
    senders: usize,
}

impl GroupCommit {
    /// After an error, only the log can say whether a write was committed.
    pub fn commits(store: Arc<dyn Store>, worker: Option<WorkerId>) -> Arc<Self> {
        let append: Call<_, _> = |store, worker, writes| {
            Box::pin(async move {
                let Appended { keys, urgent, admin_seq } = store.append(worker, writes).await?;
                let group = writes
                    .first()
                    .and_then(|write| write.commit.hash.0.first_chunk())
                    .map_or(0, |bytes| u64::from_le_bytes(*bytes));
                let urgent =
                    |key| urgent.iter().find(|(run, _)| Some(*run) == key).map(|(_, messages)| *messages);
                Ok(keys
                    .into_iter()
                    .map(|key| Receipt { key, urgent: urgent(key), admin_seq, group })
                    .collect())
            })
        };
        Self::new(store, worker, append, |write| write.commit.bytes())
    }
}

impl GroupEmit {
    pub fn chunks(store: Arc<dyn Store>) -> Arc<Self> {
        let emit: Call<_, _> = |store, _, chunks| {
            Box::pin(async move { store.emit(chunks).await.map(|()| vec![(); chunks.len()]) })
        };
        Self::new(store, None, emit, |chunk| chunk.data.len())
    }
}

impl GroupAdmin {
    /// Each asker gets a read that began after it asked, so a revocation is never missed.
    pub fn admin_reads(store: Arc<dyn Store>) -> Arc<Self> {
        let read: Call<u64, _> = |store, _, known| {
            Box::pin(async move {
                let news = store.admin_log(known.iter().copied().min().unwrap_or(0)).await?;
                Ok(std::iter::repeat_n(Arc::new(news), known.len()).collect())
            })
        };
        Self::new(store, None, read, |_| 0)
    }
}

impl GroupSend {
    /// Messages to one run would otherwise queue for its row, a commit each.
    pub fn messages(store: Arc<dyn Store>) -> Arc<Self> {
        let send: Call<(Arc<str>, Envelope), _> = |store, _, messages| {
            Box::pin(async move {
                let mut by_run = BTreeMap::<_, Vec<_>>::new();
                messages
                    .iter()
                    .for_each(|(run, envelope)| by_run.entry(run).or_default().push(envelope.clone()));
                let sends = by_run.iter().map(|(run, envelopes)| store.send_all(run, envelopes));
                let answers = futures::future::try_join_all(sends).await?;
                let mut answers =
                    BTreeMap::from_iter(by_run.keys().zip(answers.into_iter().map(Vec::into_iter)));
                Ok(messages.iter().filter_map(|(run, _)| answers.get_mut(&run)?.next()).collect())
            })
        };
        Self::new(store, None, send, |(_, envelope)| envelope.payload.as_ref().map_or(0, Vec::len))
    }
}

impl GroupTail {
    pub fn tails(store: Arc<dyn Store>) -> Arc<Self> {
        Self::new(store, None, |store, _, wanted| store.tails(wanted), |_| 0)
    }
}

impl<T: Send + Sync + 'static, A: Send + 'static> Group<T, A> {
    fn new(
        store: Arc<dyn Store>,
        worker: Option<WorkerId>,
        call: Call<T, A>,
        bytes: fn(&T) -> usize,
    ) -> Arc<Self> {
        Arc::new(Self {
            store,
            worker,
            call,
            bytes,
            queue: Mutex::new(Queue { waiting: VecDeque::new(), senders: 0 }),
        })
    }

    pub async fn send(self: &Arc<Self>, item: T) -> Result<A, StoreError> {
        let (answer, answered) = oneshot::channel();
        let needs_sender = {
            let mut queue = self.queue.lock();
            // While the database is stalled, callers that give up and try again must not fill memory.
            if queue.waiting.len() == queue.waiting.capacity() {
                queue.waiting.retain(|(_, asker)| !asker.is_closed());
                let live = queue.waiting.len();
                queue.waiting.reserve(live);
            }
            queue.waiting.push_back((item, answer));
            let needs_sender = queue.senders < SENDERS;
            queue.senders += usize::from(needs_sender);
            needs_sender
        };
        if needs_sender {
            tokio::spawn(Arc::clone(self).work());
        }
        answered.await.unwrap_or_else(|_| Err(StoreError::Unreachable("the runtime is shutting down".into())))
    }

    async fn work(self: Arc<Self>) {
        while let Some((items, askers)) = self.next_group() {
            match (self.call)(&*self.store, self.worker, &items).await {
                // The database refused the statement, so nothing was written: find the item at fault.
                Err(StoreError::Failed(_)) if items.len() > 1 => {
                    for (item, asker) in items.into_iter().zip(askers) {
                        hand_out((self.call)(&*self.store, self.worker, &[item]).await, vec![asker]);
                    }
                }
                answers => hand_out(answers, askers),
            }
        }
    }

    fn next_group(&self) -> Option<(Vec<T>, Vec<Asker<A>>)> {
        let mut queue = self.queue.lock();
        let mut bytes = 0;
        let fits = |(item, _): &&(T, _)| {
            let fits = bytes < GROUP_BYTES;
            bytes += (self.bytes)(item);
            fits
        };
        let count = queue.waiting.iter().take(GROUP_ITEMS).take_while(fits).count();
        if count == 0 {
            queue.senders -= 1;
            return None;
        }
        Some(queue.waiting.drain(..count).unzip())
    }
}

fn hand_out<A>(answers: Answers<A>, askers: Vec<Asker<A>>) {
    match answers {
        Ok(answers) => {
            askers.into_iter().zip(answers).for_each(|(asker, answer)| drop(asker.send(Ok(answer))))
        }
        Err(error) => askers.into_iter().for_each(|asker| drop(asker.send(Err(error.clone())))),
    }
}
