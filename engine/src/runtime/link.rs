//! What a run's bodies share with the worker that drives it.

use std::collections::BTreeMap;
use std::task::Waker;

use parking_lot::Mutex;

use crate::log::Key;
use crate::{Client, Json, Progress};

/// Progress is dropped while this much is waiting for a database that has stalled.
const BACKLOG_BYTES: usize = 4 << 20;

pub(crate) struct Link {
    pub client: Option<Client>,
    pub driver: Waker,
    backlog: Mutex<(Vec<Progress>, usize)>,
    /// Each body's latest heartbeat, until it is logged.
    beats: Mutex<BTreeMap<Key, Json>>,
}

impl Link {
    pub fn new(client: Option<Client>, driver: Waker) -> Self {
        Self { client, driver, backlog: Mutex::default(), beats: Mutex::default() }
    }

    /// For an execution that no worker drives.
    pub fn none() -> Self {
        Self::new(None, Waker::noop().clone())
    }

    pub(super) fn report(&self, key: &Key, attempt: u32, data: Json) {
        let (items, bytes) = &mut *self.backlog.lock();
        if *bytes + data.as_str().len() <= BACKLOG_BYTES {
            *bytes += data.as_str().len() + size_of::<Progress>();
            items.push(Progress { key: key.clone(), attempt, data });
            if items.len() == 1 {
                self.driver.wake_by_ref();
            }
        }
    }

    pub(super) fn beat(&self, key: &Key, progress: Json) {
        if self.beats.lock().insert(key.clone(), progress).is_none() {
            self.driver.wake_by_ref();
        }
    }

    pub(super) fn has_beats(&self) -> bool {
        !self.beats.lock().is_empty()
    }

    pub(super) fn take_beats(&self) -> BTreeMap<Key, Json> {
        std::mem::take(&mut *self.beats.lock())
    }

    pub fn has_progress(&self) -> bool {
        !self.backlog.lock().0.is_empty()
    }

    pub fn take_progress(&self) -> Vec<Progress> {
        std::mem::take(&mut *self.backlog.lock()).0
    }
}
