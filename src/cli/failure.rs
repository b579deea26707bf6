//! How a command ends.

use std::process::ExitCode;

use crate::limits::Invalid;
use crate::store::StoreError;
use crate::{ClientError, DrainTimedOut, WorkerError};

#[derive(Clone, Copy)]
pub enum Exit {
    Done = 0,
    Refused = 1,
    Usage = 2,
    StillOpen = 3,
    Unreachable = 4,
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Worker(#[from] WorkerError),
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Drain(#[from] DrainTimedOut),
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Refused(String),
    #[error("could not {doing}: {error}")]
    Io { doing: String, error: std::io::Error },
    #[error("could not print: {0}")]
    Output(#[from] std::io::Error),
    /// The demo or a benchmark did not see what it should have.
    #[error("{0}")]
    Unexpected(String),
}

impl Failure {
    pub fn io(doing: impl Into<String>) -> impl FnOnce(std::io::Error) -> Self {
        |error| Self::Io { doing: doing.into(), error }
    }

    pub fn exit(&self) -> Exit {
        match self {
            Self::Store(error)
            | Self::Worker(WorkerError::Store(error))
            | Self::Client(ClientError::Store(error) | ClientError::StartUnconfirmed { error, .. }) => {
                match error {
                    StoreError::Unreachable(_) => Exit::Unreachable,
                    StoreError::Address(_) => Exit::Usage,
                    _ => Exit::Refused,
                }
            }
            Self::Usage(_) | Self::Worker(WorkerError::Setting(_)) => Exit::Usage,
            _ => Exit::Refused,
        }
    }
}
