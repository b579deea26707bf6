//! What time does to a run besides ending its waits: its delay, its deadline and its heartbeats.

use std::sync::Arc;
use std::time::Duration;

use super::Errand;
use super::execution::{Execution, Pause};
use crate::log::{Kind, LogError, Message};
use crate::{Json, Timestamp};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

impl Execution {
    pub fn next_alarm(&self) -> Option<Timestamp> {
        let alarm = self.alarms.first().map(|(at, _)| *at).filter(|_| !self.is_frozen());
        let (delay, beat) = (
            Some(self.state.not_before()).filter(|at| *at > self.now),
            self.link.has_beats().then_some(self.next_beat),
        );
        [alarm, delay, beat, self.state.deadline().filter(|_| !self.deadline_sent)]
            .into_iter()
            .flatten()
            .min()
    }

    /// Stops a run that is past its deadline or within its delay. A rehearsal heeds neither.
    pub(super) fn keep_terms(&mut self) -> Option<Pause> {
        self.link.client.as_ref()?;
        if !self.deadline_sent && self.state.deadline().is_some_and(|at| at <= self.now) {
            // By the inbox, so that it is a cancel like any other.
            let (run, payload) =
                (Arc::clone(&self.id), Some(Json::stored(r#"{"comment":"its deadline has passed"}"#)));
            self.errands.push(Errand::Post {
                run,
                id: "cancel:deadline".into(),
                message: Message::Cancel,
                payload,
            });
            self.deadline_sent = true;
            return Some(Pause::NeedsStore);
        }
        (self.now < self.state.not_before()).then_some(Pause::Idle)
    }

    pub(super) fn log_heartbeats(&mut self) -> Result<(), LogError> {
        for (key, progress) in self.link.take_beats() {
            if let Some(earlier) =
                self.state.action(&key).filter(|_| self.in_flight.contains(&key)).map(|action| action.saved)
            {
                earlier.inspect(|seq| self.forget_payload(*seq));
                self.record(Kind::Heartbeat { key }, Some(progress))?;
                self.next_beat = self.now + HEARTBEAT_INTERVAL;
            }
        }
        Ok(())
    }
}
