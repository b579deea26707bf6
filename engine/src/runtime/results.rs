//! Reading a settled call out of the log.

use super::StepError;
use super::board::Delivery;
use super::execution::Execution;
use crate::Json;
use crate::log::{Bequest, CallType, Inheritance, Key, LogError};
use crate::machine::{CallKind, Settled};

impl Execution {
    pub(super) fn failure_of(&self, key: &Key) -> String {
        match self.delivery(key) {
            Ok(Some((Delivery::Failed(error), _))) => error.to_string(),
            _ => format!("{key} failed"),
        }
    }

    /// A settled call as a fork of this run would inherit it.
    pub fn bequeath(&self, key: &Key) -> Result<Option<(CallType, Inheritance, Bequest)>, LogError> {
        let Some(call) = self.state.calls.get(key) else { return Ok(None) };
        let nothing = Json::stored("null");
        if let CallKind::Patch { retired } = call.kind {
            let ending = if retired { Inheritance::Elapsed } else { Inheritance::Value };
            return Ok(Some((CallType::Patch, ending, Bequest { input: None, result: nothing })));
        }
        let (ending, result) = match self.delivery(key)?.map(|(delivery, _)| delivery) {
            None => return Ok(None),
            Some(Delivery::Value(_)) if call.call_type() == CallType::Evidence => {
                (Inheritance::Value, nothing)
            }
            Some(Delivery::Value(value)) => (Inheritance::Value, value),
            Some(Delivery::Elapsed) => (Inheritance::Elapsed, nothing),
            Some(Delivery::Failed(StepError::Failed { message, .. })) => {
                (Inheritance::Failed, Json::message(message))
            }
            Some(Delivery::Failed(StepError::Exhausted { message, .. })) => {
                (Inheritance::Exhausted, Json::message(message))
            }
            Some(Delivery::Failed(StepError::Expired { .. })) => (Inheritance::Expired, nothing),
            Some(Delivery::Failed(StepError::Rejected { by, comment, .. })) => {
                (Inheritance::Rejected(by), comment.map_or(nothing, Json::message))
            }
        };
        Ok(Some((call.call_type(), ending, Bequest { input: self.logged_input(call)?, result })))
    }

    /// A call's result as the workflow gets it, and the event whose payload that is.
    pub(super) fn delivery(&self, key: &Key) -> Result<Option<(Delivery, Option<u64>)>, LogError> {
        let Some((at, settled)) = self.state.calls.get(key).and_then(|call| call.settled.as_ref()) else {
            return Ok(None);
        };
        let key = key.clone();
        let error = match settled {
            Settled::Value { payload } => {
                return Ok(Some((Delivery::Value(self.payload(*payload)?.clone()), Some(*payload))));
            }
            Settled::Signals(signals) => {
                let named = signals.iter().map(|(name, arrival)| {
                    Ok(format!("[{},{}]", Json::message(name), self.payload(*arrival)?))
                });
                let list = format!("[{}]", named.collect::<Result<Vec<_>, LogError>>()?.join(","));
                return Ok(Some((Delivery::Value(Json::stored(&list)), None)));
            }
            Settled::Expired => StepError::Expired { key },
            Settled::Inherited(ending) => {
                let Bequest { result, .. } = self.decode(*at)?;
                match ending {
                    Inheritance::Value => return Ok(Some((Delivery::Value(result), None))),
                    Inheritance::Elapsed => return Ok(Some((Delivery::Elapsed, None))),
                    Inheritance::Failed => StepError::Failed { key, message: result.text() },
                    Inheritance::Exhausted => StepError::Exhausted { key, message: result.text() },
                    Inheritance::Expired => StepError::Expired { key },
                    Inheritance::Rejected(by) => {
                        StepError::Rejected { key, by: by.clone(), comment: result.decode().ok() }
                    }
                }
            }
            Settled::Elapsed => return Ok(Some((Delivery::Elapsed, None))),
            Settled::Failed { message } => StepError::Failed { key, message: self.payload(*message)?.text() },
            Settled::RuledFailed { remarks, by } => {
                StepError::Failed { key, message: self.by_order("ruled failed", *remarks, by) }
            }
            Settled::Exhausted { message } => {
                let message = message.and_then(|seq| self.payload(seq).ok()).map(Json::text);
                StepError::Exhausted {
                    key,
                    message: message.unwrap_or_else(|| "no attempt reported back".into()),
                }
            }
            Settled::Rejected { remarks, by } => {
                StepError::Rejected { key, by: by.clone(), comment: self.remarks(*remarks).comment }
            }
        };
        Ok(Some((Delivery::Failed(error), None)))
    }
}
