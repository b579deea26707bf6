//! A run's events with its teammates' in between, and what a parked run wants of its caller.

use std::collections::HashSet;
use std::pin::Pin;
use std::sync::Arc;

use futures::stream::{BoxStream, Peekable};
use futures::{FutureExt, StreamExt, TryStreamExt};
use waypost_agent::{AgentEvent, AgentInput, EventKind, Position};
use waypost_engine::{ClientError, Json, Need, Reason, RunInfo};

use crate::access::{Caller, Shown};
use crate::problem::Result;

type Events<'a> = Peekable<BoxStream<'a, Result<(Position, AgentEvent), ClientError>>>;

/// An agent awaits one teammate at a time, so this order is the same for every reader.
pub(super) struct Team<'a> {
    caller: &'a Caller,
    follows: bool,
    /// The run, and then each teammate below it that is at work, with whether its words are withheld.
    runs: Vec<(Events<'a>, bool)>,
    /// The requests and the client tools' calls that have been read.
    asked: HashSet<String>,
}

/// What a run is waiting for.
#[derive(Default)]
pub(super) struct Wants {
    pub requests: Vec<Shown>,
    /// Calls of client tools.
    pub results: Vec<String>,
    /// Why it needs an operator or is `retrying`, and what last went wrong.
    pub blocked: Option<(String, Option<String>)>,
}

impl<'a> Team<'a> {
    /// Unless it `follows`, it ends with what the runs have now.
    pub fn new(caller: &'a Caller, run: &str, follows: bool) -> Self {
        let mut team = Self { caller, follows, runs: Vec::new(), asked: HashSet::new() };
        team.enter(run, false);
        team
    }

    fn enter(&mut self, run: &str, is_quiet: bool) {
        let (client, start) = (&self.caller.client, Position::default());
        let events = if self.follows {
            waypost_agent::events(client, run, start).boxed()
        } else {
            waypost_agent::events_so_far(client, run, start).boxed()
        };
        self.runs.push((events.peekable(), is_quiet));
    }

    pub async fn next(&mut self) -> Result<Option<(Position, AgentEvent)>> {
        while let Some(&mut (ref mut events, is_quiet)) = self.runs.last_mut() {
            let Some((position, mut event)) = events.try_next().await? else {
                self.runs.pop();
                continue;
            };
            match &mut event.kind {
                // With more behind it, it is over.
                EventKind::RunPaused if Pin::new(events).peek().now_or_never().flatten().is_some() => {
                    continue;
                }
                EventKind::RunPaused => {}
                EventKind::TeammateStarted { child, quiet, .. } => {
                    *quiet |= is_quiet;
                    self.enter(child, *quiet);
                }
                EventKind::ApprovalRequested { request, call } => {
                    call.take_if(|_| is_quiet);
                    self.asked.insert(request.clone());
                }
                EventKind::ToolCallAwaited { id } => drop(self.asked.insert(id.clone())),
                EventKind::RunFinished { result, .. } if is_quiet => *result = Json::from(""),
                _ if is_quiet => continue,
                _ => {}
            }
            return Ok(Some((position, event)));
        }
        Ok(None)
    }

    /// What a run that has just been read to pause wants now. The pause may be long past, so what
    /// was asked after it does not count yet.
    pub async fn wants(&mut self, run: &str) -> Result<Wants> {
        let mut wants = Wants::of(self.caller, &self.caller.client.show(run).await?).await?;
        wants.requests.retain(|shown| self.asked.contains(&shown.request.id.to_string()));
        wants.results.retain(|call| self.asked.contains(call));
        Ok(wants)
    }
}

impl Wants {
    async fn of(caller: &Caller, RunInfo { run, needs, error, .. }: &RunInfo) -> Result<Self> {
        let asks = needs.iter().any(|need| matches!(need, Need::Decision { .. }));
        let awaited = |need: &Need| match need {
            Need::Signal { name, .. } => name.strip_prefix(&AgentInput::result_signal("")).map(String::from),
            _ => None,
        };
        let mut results = Vec::from_iter(needs.iter().filter_map(awaited));
        results.sort();
        let reason = run
            .reason
            .filter(|reason| !matches!(reason, Reason::ApprovalRequired | Reason::ApprovalDeferred));
        let retrying = |need: &Need| match need {
            Need::Retry { error, .. } => Some(("retrying".into(), error.clone())),
            _ => None,
        };
        Ok(Self {
            requests: if asks { caller.requests_of(&run.id).await? } else { Vec::new() },
            results,
            blocked: reason
                .map(|reason| (reason.to_string(), error.clone()))
                .or_else(|| needs.iter().find_map(retrying)),
        })
    }

    /// What a run wants, or else the teammate that it awaits.
    pub async fn of_team(caller: &Caller, run: &RunInfo) -> Result<Self> {
        let (mut wants, mut next) = (Self::of(caller, run).await?, awaited_child(run));
        while let Some(child) = next.filter(|_| wants.requests.is_empty() && wants.blocked.is_none()) {
            let child = match caller.client.show(&child).await {
                Err(ClientError::UnknownRun { .. }) => break,
                read => read?,
            };
            (wants, next) = (Self::of(caller, &child).await?, awaited_child(&child));
        }
        Ok(wants)
    }
}

fn awaited_child(run: &RunInfo) -> Option<Arc<str>> {
    run.needs.iter().find_map(|need| if let Need::Child { id } = need { Some(id.clone()) } else { None })
}
