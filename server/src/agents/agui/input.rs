//! What a `RunAgentInput` asks for.
//!
//! Of the history only the last user message and the results of client tools are believed. That
//! message names the durable run, and earlier turns come from the log.

use std::sync::Arc;

use axum::http::StatusCode;
use futures::TryStreamExt;
use serde::Deserialize;
use serde_json::{Map, Value};
use waypost_agent::{AgentInput, Message, ToolSpec};
use waypost_engine::{ClientError, Decision, Json, RunFilter};

use super::translate::id_prefix;
use crate::agents::team::Wants;
use crate::agents::{Desk, digest, unknown_request};
use crate::api::approvals::NewDecision;
use crate::api::input::Exact;
use crate::problem::{Problem, Result};

/// Of answers to interrupts, and of tool results, in one input.
const MOST_ANSWERS: usize = 100;
const MOST_TOOLS: usize = 1000;
/// The label that a thread's runs are found by.
const THREAD: &str = "agui_thread";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Input {
    pub thread_id: String,
    pub run_id: String,
    pub messages: Vec<Value>,
    tools: Option<Vec<Tool>>,
    context: Option<Vec<Context>>,
    state: Option<Exact>,
    forwarded_props: Option<Value>,
    resume: Option<Vec<Resume>>,
}

#[derive(Deserialize)]
struct Tool {
    name: String,
    description: String,
    parameters: Option<Exact>,
}

#[derive(Deserialize)]
struct Context {
    description: String,
    value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Resume {
    interrupt_id: String,
    status: Status,
    payload: Option<Verdict>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Resolved,
    Cancelled,
}

/// A misspelt `editedArgs` must not approve the arguments that it was meant to replace.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "an object with `approved`")]
struct Verdict {
    approved: bool,
    edited_args: Option<Exact>,
    comment: Option<String>,
}

/// The durable run that an input is about.
pub(super) struct Joined {
    pub run: Arc<str>,
    /// The client has had everything up to the asking of any of these requests or calls.
    pub answered: Vec<String>,
    /// Why decisions came too late to count.
    pub late: Vec<String>,
}

impl Joined {
    fn new(run: &str, answered: Vec<String>) -> Self {
        Self { run: run.into(), answered, late: Vec::new() }
    }
}

fn text_of(message: &Value) -> Result<String> {
    let part = |part: &Value| part["text"].as_str().filter(|_| part["type"] == "text").map(String::from);
    let text = match &message["content"] {
        Value::Array(parts) => {
            parts.iter().map(part).collect::<Option<Vec<_>>>().map(|parts| parts.join("\n"))
        }
        content => content.as_str().map(String::from),
    };
    text.ok_or_else(|| {
        Problem::invalid(format_args!("the content of message {} must be text", message["id"]))
    })
}

impl Input {
    pub fn check(&self) -> Result<()> {
        let is_whole = |message: &Value| message["id"].is_string() && message["role"].is_string();
        let mistake = if self.thread_id.is_empty() || self.run_id.is_empty() {
            "`threadId` and `runId` cannot be empty".into()
        } else if !self.messages.iter().all(is_whole) {
            "each message needs an `id` and a `role`".into()
        } else if self.answers().len().max(self.results().count()) > MOST_ANSWERS {
            format!("an input can answer at most {MOST_ANSWERS} interrupts or calls")
        } else if self.tools.iter().flatten().count() > MOST_TOOLS
            || self.tools.iter().flatten().any(|tool| {
                tool.name.is_empty()
                    || tool.parameters.as_ref().is_some_and(|schema| !schema.0.as_str().starts_with('{'))
            })
        {
            format!(
                "there can be at most {MOST_TOOLS} tools, each with a name, and with an object as any `parameters`"
            )
        } else {
            self.results()
                .filter(|message| !message["error"].is_string())
                .try_for_each(|message| text_of(message).map(drop))?;
            return match self.said().next() {
                Some(message) if text_of(message)?.trim().is_empty() => {
                    Err(Problem::invalid("the user's message is empty"))
                }
                Some(_) => Ok(()),
                None if self.answers().is_empty() => {
                    Err(Problem::invalid("there must be a user message, or a `resume`"))
                }
                None => Ok(()),
            };
        };
        Err(Problem::invalid(mistake))
    }

    fn answers(&self) -> &[Resume] {
        self.resume.as_deref().unwrap_or_default()
    }

    /// The user's messages, latest first.
    fn said(&self) -> impl Iterator<Item = &Value> {
        self.messages.iter().rev().filter(|message| message["role"] == "user")
    }

    fn results(&self) -> impl Iterator<Item = &Value> {
        self.messages.iter().rev().take_while(|message| message["role"] == "tool")
    }

    fn run_of(&self, desk: &Desk, message: &Value) -> Result<String> {
        Ok(desk.run_for(
            "agui",
            &[&self.thread_id, message["id"].as_str().unwrap_or_default(), &text_of(message)?],
        ))
    }

    /// Does it. Doing it again changes nothing.
    pub async fn act(&self, desk: &Desk, traceparent: Option<&str>) -> Result<Joined> {
        if let Some(joined) = self.resume(desk).await? {
            return Ok(joined);
        }
        let message = self.said().next().ok_or_else(|| Problem::invalid("there must be a user message"))?;
        let run = self.run_of(desk, message)?;
        if self.results().next().is_some() && desk.own(&run).await?.is_some() {
            return Ok(Joined::new(&run, self.hand_in(desk, &run).await?));
        }
        let thread = digest(&[&self.thread_id]);
        make_way(desk, &thread, &run).await?;
        match desk.start(&run, &self.for_agent(text_of(message)?), traceparent).label(THREAD, thread).await {
            Ok(started) if started.created() => {}
            // The state and the context may have moved on since the message was first sent.
            Ok(_) | Err(ClientError::Conflict { .. }) => drop(desk.rejoin(&run).await?),
            Err(error) => return Err(error.into()),
        }
        Ok(Joined::new(&run, Vec::new()))
    }

    fn for_agent(&self, instruction: String) -> AgentInput {
        let context = self
            .context
            .iter()
            .flatten()
            .map(|Context { description, value }| format!("[context] {description}: {value}"));
        let state = self
            .state
            .iter()
            .filter(|state| state.0.as_str() != "{}")
            .map(|state| format!("[state] {}", state.0));
        let tool = |Tool { name, description, parameters }: &Tool| {
            let schema = parameters
                .as_ref()
                .map_or_else(|| Json::parse(r#"{"type":"object"}"#).ok(), |given| Some(given.0.clone()))?;
            Some(ToolSpec { name: name.clone(), description: description.clone(), schema })
        };
        let forwarded = self
            .forwarded_props
            .iter()
            .filter(|props| props.as_object().is_none_or(|fields| !fields.is_empty()));
        AgentInput {
            instruction,
            conversation_id: Some(self.thread_id.clone()),
            message_history: context.chain(state).map(Message::User).collect(),
            model_selection: None,
            client_tools: self.tools.iter().flatten().filter_map(tool).collect(),
            metadata: Map::from_iter(forwarded.map(|props| ("forwarded_props".into(), props.clone()))),
        }
    }

    /// Sends the client's results, and gives the calls that they answer. The run itself refuses one
    /// for any call that is not a client tool's.
    async fn hand_in(&self, desk: &Desk, run: &str) -> Result<Vec<String>> {
        let (prefix, mut answered) = (id_prefix(run), Vec::new());
        for message in self.results() {
            let Some(call) = message["toolCallId"].as_str().and_then(|id| id.strip_prefix(&prefix)) else {
                continue;
            };
            let result = message["error"]
                .as_str()
                .map_or_else(|| text_of(message), |error| Ok(format!("Error: {error}")))?;
            match desk.caller.client.signal(run, &*AgentInput::result_signal(call), &result).id(call).await {
                Ok(_) | Err(ClientError::SignalConflict { .. }) => answered.push(call.into()),
                Err(ClientError::SignalRefused { .. } | ClientError::Ended { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(answered)
    }

    /// Gives nothing if there is no run to go on with.
    async fn resume(&self, desk: &Desk) -> Result<Option<Joined>> {
        let Some(first) = self.answers().first() else { return Ok(None) };
        let (client, origin) = (&desk.caller.client, desk.requester(&first.interrupt_id).await?);
        let (run, thread) = (
            origin.run.id,
            origin.input.and_then(|input| input.decode::<AgentInput>().ok()?.conversation_id),
        );
        for Resume { interrupt_id: request, .. } in self.answers() {
            if thread.as_ref() != Some(&self.thread_id) || desk.requester(request).await?.run.id != run {
                return Err(unknown_request(request));
            }
        }
        let last = self.messages.last().filter(|message| message["role"] == "user");
        let moves_on =
            last.map(|message| self.run_of(desk, message)).transpose()?.is_some_and(|next| *next != *run);
        let mut joined =
            Joined::new(&run, self.answers().iter().map(|answer| answer.interrupt_id.clone()).collect());
        if self.answers().iter().any(|answer| answer.status == Status::Cancelled) {
            cancel(desk, &run).await?;
            return Ok((!moves_on).then_some(joined));
        } else if moves_on {
            return Err(Problem::invalid(
                "a new message cannot come with a resolved interrupt: send it once this run has finished",
            ));
        }
        // None is sent unless all can be.
        for dry_run in [true, false] {
            for Resume { interrupt_id: request, payload, .. } in self.answers() {
                let Some(decision) = payload.as_ref().map(Verdict::decision) else { continue };
                match decision.prepare(client, request).dry_run(dry_run).await {
                    Err(ClientError::DecisionRefused { why, .. })
                        if desk.caller.request(request).await?.is_none() =>
                    {
                        joined.late.extend((!dry_run).then_some(why));
                    }
                    decided => drop(decided?),
                }
            }
        }
        Ok(Some(joined))
    }
}

impl Verdict {
    fn decision(&self) -> NewDecision {
        let input = self.edited_args.as_ref().filter(|_| self.approved).map(|edited| Exact(edited.0.clone()));
        let decision = match (self.approved, &input) {
            (true, Some(_)) => Decision::Modify,
            (true, None) => Decision::Approve,
            (false, _) => Decision::Reject,
        };
        NewDecision { decision, input, comment: self.comment.clone() }
    }
}

async fn cancel(desk: &Desk, run: &str) -> Result<()> {
    match desk.caller.client.cancel(run).comment("its user moved on").await {
        Ok(_) | Err(ClientError::Ended { .. }) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// An open interrupt holds back the thread's next message. A call that the client never answered does not.
async fn make_way(desk: &Desk, thread: &str, next: &str) -> Result<()> {
    let (client, labels) = (&desk.caller.client, vec![(THREAD.into(), thread.into())]);
    let filter = RunFilter { labels, open: true, ..desk.own_runs() };
    let open: Vec<_> = client.runs(filter).try_collect().await?;
    if open.is_empty() || desk.own(next).await?.is_some() {
        return Ok(());
    }
    let mut unanswered = Vec::new();
    for earlier in open.iter().filter(|run| run.status != waypost_engine::Status::Cancelling) {
        let wants = Wants::of_team(&desk.caller, &client.show(&earlier.id).await?).await?;
        if let Some(open) = wants.requests.first() {
            let advice = format!("the interrupt {} is open: answer it in `resume`", open.request.id);
            return Err(Problem::new(StatusCode::CONFLICT, "interrupted", advice));
        }
        unanswered.extend((!wants.results.is_empty()).then_some(&earlier.id));
    }
    futures::future::try_join_all(unanswered.into_iter().map(|run| cancel(desk, run))).await.map(drop)
}
