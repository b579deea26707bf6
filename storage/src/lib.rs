//! Waypost's stores: Postgres, and SQLite for one machine with no set-up. They hold no policy.

#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod derived;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod office;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod portable;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod queues;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod sql;
#[cfg(feature = "sqlite")]
mod sqlite;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod vault;

use std::sync::Arc;

#[cfg(feature = "postgres")]
pub use postgres::Postgres;
#[cfg(feature = "sqlite")]
pub use sqlite::Sqlite;
use waypost_engine::store::{Store, StoreError};

/// What opening a store may do to the database.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Schema {
    /// Nothing: the schema must exist and be current.
    Expect,
    /// Create the schema if it is missing. An older SQLite file is upgraded; an older Postgres
    /// schema is an error, since other processes may be using it.
    Create,
    /// Create or upgrade the schema.
    Migrate,
}

/// Opens `postgres://…` or `sqlite://PATH`, creating the schema if it is missing.
///
/// On Postgres everything lives in the schema `waypost`, or the one named by `?schema=NAME`.
pub async fn connect(url: &str) -> Result<Arc<dyn Store>, StoreError> {
    open(url, Schema::Create).await
}

/// As [`connect`], with a choice of what may be done to the schema.
#[allow(unused_variables, reason = "with no store compiled in, nothing has a schema")]
pub async fn open(url: &str, schema: Schema) -> Result<Arc<dyn Store>, StoreError> {
    match url.split_once("://") {
        #[cfg(feature = "postgres")]
        Some(("postgres" | "postgresql", _)) => Ok(Postgres::connect(url, schema).await?),
        #[cfg(feature = "sqlite")]
        Some(("sqlite", path)) => Ok(Sqlite::open(path, schema).await?),
        #[allow(unreachable_patterns, reason = "reachable when a store's feature is off")]
        Some((name @ ("postgres" | "postgresql" | "sqlite"), _)) => {
            Err(StoreError::Address(format!("this program was built without the feature for {name}")))
        }
        // The text is not repeated, since it may hold a password.
        _ => Err(StoreError::Address("it must begin with postgres:// or sqlite://".into())),
    }
}
