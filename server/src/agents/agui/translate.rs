//! From a team's events to AG-UI's.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use serde_json::{Value, json};
use waypost_agent::{AgentEvent, EventKind};
use waypost_engine::{Json, Status};

use super::input::{Input, Joined};
use super::transcript::Transcript;
use crate::access::Shown;
use crate::agents::team::Wants;
use crate::agents::{answer, digest};

/// What the ids of a run's messages and calls begin with, since those must be unique in a thread.
pub(super) fn id_prefix(run: &str) -> String {
    format!("{}-", &digest(&[run])[..12])
}

#[derive(Default)]
pub(super) struct Translator {
    thread: String,
    /// The protocol's run, of which a durable one can have many.
    run: String,
    /// The agent, and then each teammate below it that is at work.
    members: Vec<Member>,
    /// Nothing is sent until one of these requests has been read, or the reply with one of these calls.
    answered: Vec<String>,
    is_answered_reply: bool,
    transcript: Transcript,
    out: Vec<Value>,
    /// The messages that this stream has begun, and the one that is open, with whether it is reasoning.
    begun: HashSet<String>,
    open: Option<(String, bool)>,
    /// The call whose arguments are being sent.
    call: (Value, String),
    calls_by_request: HashMap<String, String>,
    client_calls: HashSet<String>,
}

#[derive(Default)]
struct Member {
    run: Arc<str>,
    prefix: String,
    /// A teammate's `SUBAGENT_STARTED`.
    introduction: Option<Value>,
    steps: BTreeSet<String>,
    has_spoken: bool,
}

impl Member {
    fn new(run: Arc<str>, introduction: Option<Value>) -> Self {
        Self { prefix: id_prefix(&run), run, introduction, ..Self::default() }
    }
}

impl Translator {
    pub fn new(input: &Input) -> Self {
        Self { thread: input.thread_id.clone(), run: input.run_id.clone(), ..Self::default() }
    }

    pub fn run_started(&self) -> Value {
        json!({"type": "RUN_STARTED", "threadId": self.thread, "runId": self.run, "protocolVersion": "1.0"})
    }

    pub fn join(&mut self, Joined { run, answered, late }: Joined, messages: Vec<Value>) {
        self.out.push(json!({"type": "CUSTOM", "name": "waypost.run", "value": run}));
        self.out.extend(
            late.iter().map(|why| json!({"type": "CUSTOM", "name": "waypost.too_late", "value": why})),
        );
        (self.members, self.answered, self.transcript) =
            (vec![Member::new(run, None)], answered, Transcript::new(messages));
        self.client_calls = self.answered.iter().map(|call| self.id(call)).collect();
        if self.has_caught_up() {
            self.out.extend(self.transcript.clear_turn());
        }
    }

    pub fn has_caught_up(&self) -> bool {
        self.answered.is_empty()
    }

    pub fn take(&mut self) -> Vec<Value> {
        std::mem::take(&mut self.out)
    }

    fn id(&self, local: &str) -> String {
        format!("{}{local}", self.members.last().map_or("", |member| &member.prefix))
    }

    fn attributed(&self, mut event: Value) -> Value {
        if let [_, .., teammate] = &self.members[..] {
            event["subagentRunId"] = json!(teammate.run);
        }
        event
    }

    fn send(&mut self, event: Value) {
        if self.has_caught_up() {
            let event = self.attributed(event);
            self.transcript.apply(&event);
            self.out.push(event);
        }
    }

    fn catch_up(&mut self) {
        if !std::mem::take(&mut self.answered).is_empty() {
            self.out.extend(self.members.iter().filter_map(|member| member.introduction.clone()));
        }
    }

    /// Gives the last event, if this ends the run.
    pub fn see(&mut self, AgentEvent { run, kind, .. }: AgentEvent) -> Option<Value> {
        // A teammate whose log was removed has no ending.
        while self.members.len() > 1 && self.members.last().is_some_and(|member| member.run != run) {
            self.leave(json!({"type": "SUBAGENT_FINISHED"}));
        }
        match kind {
            EventKind::MessageDelta { message, text, reset } => {
                self.say(self.id(&message), false, &text, reset)
            }
            EventKind::ReasoningDelta { message, text, reset } => {
                self.say(self.id(&message) + "-reasoning", true, &text, reset)
            }
            EventKind::StepStarted { step } if self.has_caught_up() => {
                self.send(json!({"type": "STEP_STARTED", "stepName": step}));
                self.members.last_mut()?.steps.insert(step);
            }
            EventKind::StepFinished { step } if self.members.last_mut()?.steps.remove(&step) => {
                self.end_message();
                self.send(json!({"type": "STEP_FINISHED", "stepName": step}));
            }
            EventKind::ToolCallStart { id, name, message } => {
                self.end_message();
                let start = json!({"type": "TOOL_CALL_START", "toolCallId": self.id(&id), "toolCallName": name, "parentMessageId": self.id(&message)});
                self.call = (self.attributed(start.clone()), "{}".into());
                self.send(start);
            }
            EventKind::ToolCallArgsDelta { text, .. } => self.call.1 = text,
            EventKind::ToolCallEnd { id } if self.has_caught_up() => {
                self.transcript.add_call(&self.call.0, &self.call.1);
                self.send(
                    json!({"type": "TOOL_CALL_ARGS", "toolCallId": self.id(&id), "delta": self.call.1}),
                );
                self.send(json!({"type": "TOOL_CALL_END", "toolCallId": self.id(&id)}));
            }
            EventKind::ToolCallResult { id, result, failed }
                if !self.client_calls.contains(&self.id(&id)) =>
            {
                let (id, result) = (self.id(&id), result.as_ref().map(Json::text).unwrap_or_default());
                let content = if failed { format!("Error: {result}") } else { result };
                self.send(json!({"type": "TOOL_CALL_RESULT", "messageId": format!("{id}-result"), "toolCallId": id, "content": content, "role": "tool"}));
            }
            EventKind::ToolCallEnd { id } => {
                self.is_answered_reply |= self.members.len() == 1 && self.answered.contains(&id)
            }
            EventKind::StepFinished { .. } if self.is_answered_reply => self.catch_up(),
            EventKind::ToolCallAwaited { id } => drop(self.client_calls.insert(self.id(&id))),
            EventKind::ApprovalRequested { request, call } => {
                self.answered.iter().any(|id| id.eq_ignore_ascii_case(&request)).then(|| self.catch_up());
                self.calls_by_request.extend(call.map(|call| (request, self.id(&call))));
            }
            EventKind::TeammateStarted { call, name, child, quiet } => {
                let mut started = json!({"type": "SUBAGENT_STARTED", "subagentRunId": child, "name": name});
                if !quiet {
                    started["parentToolCallId"] = self.id(&call).into();
                }
                if self.members.len() > 1 {
                    started["parentSubagentRunId"] = json!(run);
                }
                self.members.push(Member::new(child, Some(started.clone())));
                self.send(started);
            }
            EventKind::StateSnapshot { state } => {
                self.send(json!({"type": "STATE_SNAPSHOT", "snapshot": state}))
            }
            EventKind::StateDelta { patch } => self.send(json!({"type": "STATE_DELTA", "delta": patch})),
            EventKind::Artifact { name, data } => {
                self.send(json!({"type": "CUSTOM", "name": "waypost.artifact", "value": {"name": name, "data": data}}));
            }
            EventKind::RunFinished { status, result } => return self.finish(status, &result),
            _ => {}
        }
        None
    }

    fn say(&mut self, id: String, is_reasoning: bool, text: &str, reset: bool) {
        self.members.last_mut().into_iter().for_each(|member| member.has_spoken |= !is_reasoning);
        if !self.has_caught_up() {
            return;
        }
        // A client that comes back has the start of the message already.
        if self.begun.insert(id.clone()) || reset {
            self.end_message();
            self.out.extend(self.transcript.clear(&id));
        }
        if text.is_empty() {
            return;
        }
        let (family, role) = if is_reasoning { ("REASONING", "reasoning") } else { ("TEXT", "assistant") };
        if self.open.as_ref().is_none_or(|(open, _)| *open != id) {
            self.end_message();
            is_reasoning.then(|| self.send(json!({"type": "REASONING_START", "messageId": id})));
            self.send(json!({"type": format!("{family}_MESSAGE_START"), "messageId": id, "role": role}));
        }
        self.send(json!({"type": format!("{family}_MESSAGE_CONTENT"), "messageId": id, "delta": text}));
        self.open = Some((id, is_reasoning));
    }

    fn end_message(&mut self) {
        let Some((id, is_reasoning)) = self.open.take() else { return };
        let endings: &[_] =
            if is_reasoning { &["REASONING_MESSAGE_END", "REASONING_END"] } else { &["TEXT_MESSAGE_END"] };
        endings.iter().for_each(|ending| self.send(json!({"type": ending, "messageId": id})));
    }

    /// Closes all that the innermost member has open, and ends it with `ending` if it is a teammate.
    fn leave(&mut self, ending: Value) {
        self.end_message();
        for step in
            self.members.last_mut().map(|member| std::mem::take(&mut member.steps)).unwrap_or_default()
        {
            self.send(json!({"type": "STEP_FINISHED", "stepName": step}));
        }
        (self.members.len() > 1).then(|| self.send(ending));
        self.members.pop();
    }

    fn run_finished(&self, outcome: Value) -> Value {
        json!({"type": "RUN_FINISHED", "threadId": self.thread, "runId": self.run, "outcome": outcome})
    }

    fn finish(&mut self, status: Status, result: &Json) -> Option<Value> {
        let (answer, is_last) = (answer(result), self.members.len() == 1);
        is_last.then(|| self.catch_up());
        if status == Status::Completed && !self.members.last()?.has_spoken {
            self.say(self.id("answer"), false, &answer.text(), false);
        }
        let (mut ending, last) = match status {
            Status::Completed => {
                (json!({"type": "SUBAGENT_FINISHED"}), self.run_finished(json!({"type": "success"})))
            }
            Status::Cancelled => (
                json!({"type": "SUBAGENT_ERROR", "message": result.text()}),
                self.run_finished(json!({"type": "cancelled"})),
            ),
            _ => (
                json!({"type": "SUBAGENT_ERROR", "message": result.text()}),
                json!({"type": "RUN_ERROR", "message": result.text(), "code": "failed"}),
            ),
        };
        ending = if is_last { last } else { ending };
        if status == Status::Completed && answer.as_str() != "null" {
            ending["result"] = json!(answer);
        }
        self.leave(ending.clone());
        is_last.then_some(ending)
    }

    /// Gives the last event, if the run is waiting for this client.
    pub fn pause(&mut self, run: &str, Wants { requests, results, blocked }: Wants) -> Option<Value> {
        if let Some((reason, error)) = blocked {
            self.send(
                json!({"type": "CUSTOM", "name": "waypost.blocked", "value": {"run": run, "reason": reason, "error": error}}),
            );
        }
        let outcome = if !requests.is_empty() {
            json!({"type": "interrupt", "interrupts": Vec::from_iter(requests.iter().map(|shown| self.interrupt(shown)))})
        } else if !results.is_empty() {
            json!({"type": "success", "pendingToolCallIds": Vec::from_iter(results.iter().map(|call| self.id(call)))})
        } else {
            return None;
        };
        let mut own = Vec::from_iter(requests.iter().map(|shown| shown.request.id));
        while !self.members.is_empty() {
            self.leave(json!({"type": "SUBAGENT_FINISHED", "outcome": {"type": "suspended", "interruptIds": std::mem::take(&mut own)}}));
        }
        Some(self.run_finished(outcome))
    }

    fn interrupt(&self, Shown { request, mine }: &Shown) -> Value {
        let mut interrupt = json!({
            "id": request.id,
            "reason": "confirmation",
            "message": request.title.as_ref().unwrap_or(&request.action),
            "responseSchema": {
                "type": "object",
                "properties": {"approved": {"type": "boolean"}, "editedArgs": {"type": "object"}, "comment": {"type": "string"}},
                "required": ["approved"],
                "additionalProperties": false,
            },
            "metadata": {"input": request.input, "inputJson": request.input.as_str(), "awaits": request.standing.awaits(), "decidable": mine},
        });
        if let Some(call) = self.calls_by_request.get(&request.id.to_string()) {
            (interrupt["reason"], interrupt["toolCallId"]) = ("tool_call".into(), json!(call));
        }
        request.details.iter().for_each(|details| interrupt["metadata"]["details"] = json!(details));
        request.standing.expires_at.iter().for_each(|time| interrupt["expiresAt"] = json!(time));
        self.attributed(interrupt)
    }
}
