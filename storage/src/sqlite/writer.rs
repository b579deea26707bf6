//! The one connection that writes, on a thread of its own. A transaction locks the whole file, so
//! it must run to its end however busy the caller's runtime is, and even if the caller is dropped.

use futures::future::BoxFuture;
use sqlx::{Connection, SqliteConnection};
use tokio::sync::{mpsc, oneshot};
use waypost_engine::Timestamp;
use waypost_engine::store::StoreError;

use super::Statement;
use crate::sql::{Result, fault};

/// Taking the lock later would fail at once if another process had written since.
pub(super) const BEGIN: &str = "begin immediate";

type Task = Box<dyn for<'db> FnOnce(&'db mut SqliteConnection) -> BoxFuture<'db, ()> + Send>;

#[derive(Clone)]
pub(super) struct Writer(mpsc::UnboundedSender<Task>);

impl Writer {
    pub fn spawn(mut connection: SqliteConnection) -> Result<Self> {
        let (tasks, mut queue) = mpsc::unbounded_channel::<Task>();
        let work = async move {
            while let Some(task) = queue.recv().await {
                task(&mut connection).await;
            }
            let _ = connection.close().await;
        };
        let thread = std::thread::Builder::new()
            .name("waypost-sqlite".into())
            .spawn(|| futures::executor::block_on(work));
        thread.map(|_| Self(tasks)).map_err(|error| StoreError::Failed(error.to_string()))
    }

    /// Runs `work` on the connection, with no transaction around it.
    pub async fn run<T, F>(&self, work: F) -> Result<T>
    where
        T: Send + 'static,
        F: for<'db> FnOnce(&'db mut SqliteConnection) -> BoxFuture<'db, Result<T>> + Send + 'static,
    {
        let (answer, answered) = oneshot::channel();
        let _ = self
            .0
            .send(Box::new(|connection| Box::pin(async move { drop(answer.send(work(connection).await)) })));
        answered.await.unwrap_or_else(|_| Err(StoreError::Unreachable("its writer has stopped".into())))
    }

    /// Runs `work` in a transaction, with the time at which it got the lock.
    pub async fn transact<T, F>(&self, work: F) -> Result<T>
    where
        T: Send + 'static,
        F: for<'db> FnOnce(&'db mut SqliteConnection, i64) -> BoxFuture<'db, Result<T>> + Send + 'static,
    {
        self.run(|connection| {
            Box::pin(async move {
                let mut transaction = connection.begin_with(BEGIN).await.map_err(fault)?;
                let result = work(&mut transaction, Timestamp::wall_clock().0).await?;
                transaction.commit().await.map_err(fault).map(|()| result)
            })
        })
        .await
    }

    /// Runs one statement, given the time, and returns that and how many rows it changed.
    pub async fn execute(
        &self,
        statement: impl FnOnce(i64) -> Statement + Send + 'static,
    ) -> Result<(Timestamp, u64)> {
        self.transact(|db, now| {
            Box::pin(async move {
                Ok((Timestamp(now), statement(now).execute(db).await.map_err(fault)?.rows_affected()))
            })
        })
        .await
    }
}
