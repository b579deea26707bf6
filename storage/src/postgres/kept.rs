//! Connections that are kept out of the pool, for calls that are one statement.
//!
//! The pool pings a connection each time that it gets it back, and lends them in rotation. So a
//! lone run's commits would each take two trips, to a backend that has gone cold.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sqlx::{Connection, PgConnection, PgPool};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::timeout;

use super::SILENCE;
use crate::sql::{Result, fault};

/// A connection that was in use this recently is not pinged first.
pub(super) const TRUSTED_IDLE: Duration = Duration::from_secs(1);
const PING_PATIENCE: Duration = Duration::from_secs(2);
/// One for each group of commits that can be on its way.
const PLACES: usize = 2;

struct Kept {
    connection: PgConnection,
    taken: Instant,
    used: Instant,
}

/// The default has no places, so that an application's pool bounds its connections.
#[derive(Clone, Default)]
pub(super) struct Connections(Arc<[Arc<Mutex<Option<Kept>>>]>);

/// A connection in use, with its place, until it is given back.
pub(super) struct Loan(Option<(Kept, OwnedMutexGuard<Option<Kept>>)>);

impl Connections {
    pub fn new() -> Self {
        Self((0..PLACES).map(|_| Arc::default()).collect())
    }

    /// The loan is empty while every place is in use.
    pub async fn lend(&self, pool: &PgPool) -> Result<Loan> {
        let Some(mut place) = self.0.iter().find_map(|place| Arc::clone(place).try_lock_owned().ok()) else {
            return Ok(Loan(None));
        };
        // It ages as the pool's do, or it would stay with a server whose name has moved on.
        let lifetime = pool.options().get_max_lifetime().unwrap_or(Duration::MAX);
        if let Some(mut kept) = place.take().filter(|kept| kept.taken.elapsed() < lifetime)
            && (kept.used.elapsed() < TRUSTED_IDLE
                || matches!(timeout(PING_PATIENCE, kept.connection.ping()).await, Ok(Ok(()))))
        {
            return Ok(Loan(Some((kept, place))));
        }
        let (connection, now) = (pool.acquire().await.map_err(fault)?.detach(), Instant::now());
        Ok(Loan(Some((Kept { connection, taken: now, used: now }, place))))
    }
}

impl Loan {
    pub fn connection(&mut self) -> Option<&mut PgConnection> {
        self.0.as_mut().map(|(kept, _)| &mut kept.connection)
    }

    /// A connection whose call failed is closed.
    pub fn give_back(mut self, succeeded: bool) {
        if let Some((kept, mut place)) = self.0.take().filter(|_| succeeded) {
            *place = Some(Kept { used: Instant::now(), ..kept });
        }
    }
}

/// A backend that waits for a lock outlives its socket, so a dropped call holds its place until it is answered.
impl Drop for Loan {
    fn drop(&mut self) {
        if let (Some((mut kept, place)), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(async move { drop((timeout(SILENCE, kept.connection.ping()).await, place)) });
        }
    }
}
