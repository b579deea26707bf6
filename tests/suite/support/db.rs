use std::path::PathBuf;
use std::sync::Arc;

use sqlx::{AssertSqlSafe, Connection, PgConnection, SqliteConnection};
use tempfile::TempDir;
use waypost::store::Store;
use waypost::{Client, Registry, Worker, WorkerBuilder};

/// A database of a test's own, and a folder for its files.
pub struct Db {
    pub url: String,
    /// On Postgres, the throwaway schema.
    pub schema: Option<String>,
    folder: TempDir,
}

impl Db {
    pub fn sqlite() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { url: format!("sqlite://{}", folder.path().join("test.db").display()), schema: None, folder }
    }

    pub fn postgres() -> Self {
        let (mut url, schema) =
            (url::Url::parse(&Self::server()).unwrap(), format!("test_{}", uuid::Uuid::new_v4().simple()));
        url.query_pairs_mut().append_pair("schema", &schema).append_pair("application_name", &schema);
        Self { url: url.into(), schema: Some(schema), folder: tempfile::tempdir().unwrap() }
    }

    /// A database that goes away with its server.
    pub fn at(url: &str) -> Self {
        Self { url: url.into(), schema: None, folder: tempfile::tempdir().unwrap() }
    }

    pub fn server() -> String {
        std::env::var("DATABASE_URL").expect("these tests need Postgres: run ops/test, or set DATABASE_URL")
    }

    /// Another of the same kind.
    pub fn sibling(&self) -> Self {
        if self.schema.is_some() { Self::postgres() } else { Self::sqlite() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub async fn store(&self) -> Arc<dyn Store> {
        waypost::connect(&self.url).await.unwrap()
    }

    pub async fn into_store(self) -> (Arc<dyn Store>, Self) {
        (self.store().await, self)
    }

    pub async fn client(&self) -> Client {
        Client::new(self.store().await)
    }

    pub async fn builder<A>(&self, registry: Registry<A>) -> WorkerBuilder {
        Worker::builder(self.store().await, registry)
    }

    pub async fn worker<A>(&self, registry: Registry<A>) -> Worker {
        self.builder(registry).await.start().await.unwrap()
    }

    fn qualify(&self, sql: &str) -> AssertSqlSafe<String> {
        AssertSqlSafe(
            sql.replace('@', &self.schema.as_ref().map_or("waypost_".into(), |schema| format!("{schema}."))),
        )
    }

    /// Runs SQL, in which `@` stands before Waypost's names, and returns the first column as text.
    pub async fn sql(&self, sql: &str) -> sqlx::Result<Vec<String>> {
        match self.schema {
            Some(_) => {
                sqlx::query_scalar(self.qualify(sql))
                    .fetch_all(&mut PgConnection::connect(&Self::server()).await?)
                    .await
            }
            None => {
                sqlx::query_scalar(self.qualify(sql))
                    .fetch_all(&mut SqliteConnection::connect(&self.url).await?)
                    .await
            }
        }
    }

    /// What `pg_dump` gives, or the bytes of SQLite's files.
    pub async fn contents(&self) -> Vec<u8> {
        // Another process reads the files, since closing one here would drop this process's locks on it.
        let mut command = tokio::process::Command::new(if self.schema.is_some() { "pg_dump" } else { "sh" });
        match &self.schema {
            Some(schema) => command.args(["--schema", schema, &Self::server()]),
            None => command.args(["-c", "cat test.db*"]).current_dir(self.folder.path()),
        };
        let output = command.output().await.expect("the tests need pg_dump");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    pub async fn contains(&self, text: &str) -> bool {
        let contents = self.contents().await;
        let contents = String::from_utf8_lossy(&contents);
        contents.contains(text) || contents.contains(&hex::encode(text))
    }

    /// Removes the protection of the log, as its owner could.
    pub async fn unlock_log(&self) {
        let drops: &[&str] = match self.schema {
            Some(_) => &["drop trigger append_only on @log"],
            None => &["drop trigger @log_no_update", "drop trigger @log_no_delete"],
        };
        for drop in drops {
            self.sql(drop).await.unwrap();
        }
    }
}

impl Drop for Db {
    fn drop(&mut self) {
        let Some(schema) = &self.schema else { return };
        let sql = format!("drop schema if exists {schema} cascade");
        // A worker's last statements can deadlock with the drop, which is then tried again.
        let clean = async {
            for _ in 0..5 {
                if self.sql(&sql).await.is_ok() {
                    break;
                }
            }
        };
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::scope(|scope| drop(scope.spawn(|| runtime().block_on(clean))));
    }
}
