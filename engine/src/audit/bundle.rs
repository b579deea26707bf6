//! The lines of a bundle. `docs/format.md` describes them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::log::Event;
use crate::{Json, Status, Timestamp};

/// Every line but an event's.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Line {
    Bundle {
        format: u8,
        checkpoint: Option<String>,
        extends: Option<Extension>,
    },
    Run {
        id: Arc<str>,
        workflow: Arc<str>,
        status: Status,
        withheld: bool,
    },
    /// A message that came too late for the log.
    Unread {
        id: Arc<str>,
        sent: Timestamp,
        by: crate::log::Actor,
        message: crate::log::Message,
        payload: Option<Json>,
    },
    Seal {
        position: u64,
        seq: u64,
        time: Timestamp,
        hash: String,
        proof: Vec<String>,
    },
    End {
        runs: u64,
    },
}

/// That the bundle's checkpoint continues an earlier one.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Extension {
    pub size: u64,
    pub proof: Vec<String>,
}

/// An event as `log --json` has it, and the salt of its payload.
#[derive(Serialize)]
pub(super) struct EventLine<'a> {
    #[serde(flatten)]
    pub event: &'a Event,
    pub salt: Option<String>,
}

pub(super) fn to_hex(proof: Vec<tlog_tiles::Hash>) -> Vec<String> {
    proof.into_iter().map(|hash| hex::encode(hash.0)).collect()
}

/// What is not a hash becomes one that proves nothing.
pub(super) fn from_hex(proof: &[String]) -> Vec<tlog_tiles::Hash> {
    proof.iter().map(|hash| tlog_tiles::Hash(hex::FromHex::from_hex(hash).unwrap_or_default())).collect()
}
