//! Hints between processes, by NOTIFY. They are sent apart from the writes, since NOTIFY takes a
//! lock that would make all commits go one at a time, and whatever piles up meanwhile goes together.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use sqlx::PgPool;
use sqlx::postgres::PgListener;
use tokio::sync::{broadcast, mpsc, oneshot};
use tokio::task::AbortHandle;
use waypost_engine::store::Hint;

use super::Database;
use crate::sql::HINT_BACKLOG;

/// Postgres refuses a notification of 8,000 bytes, and one more line is at most 257.
const NOTIFICATION_BYTES: usize = 7_700;
const RELISTEN_PAUSE: Duration = Duration::from_millis(250);
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Hints {
    local: broadcast::Sender<Hint>,
    outgoing: mpsc::Sender<Outgoing>,
    wire: Arc<Wire>,
    listener: OnceLock<AbortHandle>,
}

enum Outgoing {
    Hint(Hint),
    Flush(oneshot::Sender<()>),
}

/// A notification is the sender's name and then one hint to a line.
struct Wire {
    channel: String,
    sender: String,
}

impl Hints {
    pub fn new(pool: PgPool, schema: &str) -> Self {
        let wire = Arc::new(Wire {
            channel: format!("waypost:{schema}"),
            sender: format!("{:x}", rand::random::<u64>()),
        });
        let (outgoing, queue) = mpsc::channel(HINT_BACKLOG);
        tokio::spawn(Arc::clone(&wire).notify(pool, queue));
        Self { local: broadcast::Sender::new(HINT_BACKLOG), outgoing, wire, listener: OnceLock::new() }
    }

    pub fn announce(&self, hint: Hint) {
        let _ = self.local.send(hint.clone());
        let _ = self.outgoing.try_send(Outgoing::Hint(hint));
    }

    pub fn subscribe(&self, db: &Database) -> broadcast::Receiver<Hint> {
        let hints = self.local.subscribe();
        self.listener.get_or_init(|| {
            tokio::spawn(Arc::clone(&self.wire).listen(db.apart().pool, self.local.clone())).abort_handle()
        });
        hints
    }

    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        if self.outgoing.try_send(Outgoing::Flush(done)).is_ok() {
            let _ = tokio::time::timeout(FLUSH_PATIENCE, flushed).await;
        }
    }
}

impl Drop for Hints {
    fn drop(&mut self) {
        self.listener.get().inspect(|listener| listener.abort());
    }
}

impl Wire {
    async fn notify(self: Arc<Self>, pool: PgPool, mut queue: mpsc::Receiver<Outgoing>) {
        let mut batch = Vec::new();
        while queue.recv_many(&mut batch, HINT_BACKLOG).await > 0 {
            let (mut hints, mut flushes) = (HashSet::new(), Vec::new());
            for outgoing in batch.drain(..) {
                match outgoing {
                    Outgoing::Hint(hint) => drop(hints.insert(hint)),
                    Outgoing::Flush(done) => flushes.push(done),
                }
            }
            if !hints.is_empty() {
                let notify = sqlx::query("select pg_notify($1, text) from unnest($2::text[]) text");
                if let Err(error) = notify.bind(&self.channel).bind(self.pack(hints)).execute(&pool).await {
                    tracing::debug!(%error, "hints were lost");
                }
            }
            drop(flushes);
        }
    }

    async fn listen(self: Arc<Self>, pool: PgPool, local: broadcast::Sender<Hint>) {
        loop {
            if let Err(error) = self.listen_once(&pool, &local).await {
                tracing::debug!(%error, "not listening for hints");
            }
            tokio::time::sleep(RELISTEN_PAUSE).await;
        }
    }

    async fn listen_once(&self, pool: &PgPool, local: &broadcast::Sender<Hint>) -> sqlx::Result<()> {
        let mut listener = PgListener::connect_with(pool).await?;
        listener.eager_reconnect(false);
        listener.listen(&self.channel).await?;
        let _ = local.send(Hint::Rescan);
        while let Some(notification) = listener.try_recv().await? {
            self.unpack(notification.payload()).for_each(|hint| drop(local.send(hint)));
        }
        Ok(())
    }

    fn pack(&self, hints: HashSet<Hint>) -> Vec<String> {
        let mut texts: Vec<String> = Vec::new();
        for hint in hints {
            let line = match &hint {
                Hint::Due => ["\nD", ""],
                Hint::Inbox(id) => ["\nI", id],
                Hint::Settled(id) => ["\nS", id],
                Hint::Moved(id) => ["\nM", id],
                Hint::Rescan => ["\nR", ""],
            };
            match texts.last_mut().filter(|text| text.len() < NOTIFICATION_BYTES) {
                Some(text) => text.extend(line),
                None => texts.push(self.sender.clone() + &line.concat()),
            }
        }
        texts
    }

    fn unpack<'a>(&self, text: &'a str) -> impl Iterator<Item = Hint> + 'a {
        let lines =
            text.split_once('\n').filter(|(sender, _)| *sender != self.sender).map_or("", |(_, lines)| lines);
        lines.lines().map(|line| match line.split_at_checked(1) {
            Some(("D", _)) => Hint::Due,
            Some(("I", id)) => Hint::Inbox(id.into()),
            Some(("S", id)) => Hint::Settled(id.into()),
            Some(("M", id)) => Hint::Moved(id.into()),
            _ => Hint::Rescan,
        })
    }
}
