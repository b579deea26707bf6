//! A run as a task, and its events as that task's updates.

use std::collections::HashMap;
use std::sync::Arc;

use a2a::{
    Artifact, Message, Part, PartContent, Role, StreamResponse, Task, TaskArtifactUpdateEvent, TaskState,
    TaskStatus, TaskStatusUpdateEvent,
};
use futures::StreamExt;
use futures::stream::BoxStream;
use waypost_agent::{AgentEvent, AgentInput, EventKind, Position};
use waypost_engine::{Json, RunInfo, Status, Timestamp};

use super::{Result, parts};
use crate::access::Caller;
use crate::agents::team::{Team, Wants};
use crate::agents::{answer, digest};
use crate::api::feed;
use crate::problem::Problem;

/// The artifact that holds the latest message's words, and at last the answer.
const ANSWER: &str = "answer";
/// Where a run's input keeps the id of the message that started it.
pub(super) const MESSAGE_ID: &str = "a2a_message_id";

pub(super) type Updates = BoxStream<'static, Result<StreamResponse>>;

/// A task, as far as it has been read.
pub(super) struct Reading {
    pub task: Task,
    read: HashMap<Arc<str>, Position>,
    /// The message that the answer holds.
    speaking: String,
}

impl Reading {
    /// A task with nothing but its instruction.
    pub fn new(id: &str, input: &AgentInput, time: Timestamp) -> Self {
        let status = TaskStatus { state: TaskState::Submitted, message: None, timestamp: Some(time.into()) };
        let context_id = input.conversation_id.as_deref().unwrap_or(id).into();
        let task = Task { id: id.into(), context_id, status, artifacts: None, history: None, metadata: None };
        let mut reading = Self { task, read: HashMap::new(), speaking: String::new() };
        let mut first = Message {
            role: Role::User,
            ..reading.message("instruction", vec![Part::text(&input.instruction)])
        };
        input
            .metadata
            .get(MESSAGE_ID)
            .and_then(|id| id.as_str())
            .into_iter()
            .for_each(|id| first.message_id = id.into());
        reading.task.history = Some(vec![first]);
        reading
    }

    /// The task as it is now. Unless it is `whole` it has no artifacts, and only its instruction for history.
    pub async fn now(caller: &Caller, id: &str, whole: bool) -> Result<Self, Problem> {
        loop {
            let run = caller.client.show(id).await?;
            let input = run.input.as_ref().and_then(|input| input.decode().ok()).unwrap_or_default();
            let (mut reading, mut team) =
                (Self::new(id, &input, run.run.updated), Team::new(caller, id, false));
            while whole && let Some((position, event)) = team.next().await? {
                reading.see(position, event);
            }
            // What is read from here on must not be older than the status.
            if whole && !run.run.status.is_final() {
                let later = caller.client.show(id).await?;
                if later.run.status.is_final() {
                    continue;
                }
                reading.task.status = reading.status(&later, &Wants::of_team(caller, &later).await?);
            } else {
                reading.task.status = reading.status(&run, &Wants::of_team(caller, &run).await?);
            }
            return Ok(reading);
        }
    }

    fn message(&self, name: &str, parts: Vec<Part>) -> Message {
        let Task { id, context_id, .. } = &self.task;
        let (task_id, context_id) = (Some(id.clone()), Some(context_id.clone()));
        Message {
            message_id: format!("{id}-{name}"),
            task_id,
            context_id,
            ..Message::new(Role::Agent, parts)
        }
    }

    fn status(&self, RunInfo { run, error, .. }: &RunInfo, wants: &Wants) -> TaskStatus {
        let status = match run.status {
            Status::Completed | Status::Failed | Status::Cancelled => self.ending(run.status, error.clone()),
            Status::Queued if run.updated == run.created => {
                TaskStatus { state: TaskState::Submitted, ..self.waiting(wants) }
            }
            _ => self.waiting(wants),
        };
        TaskStatus { timestamp: Some(run.updated.into()), ..status }
    }

    fn ending(&self, status: Status, why: Option<String>) -> TaskStatus {
        let message = why
            .filter(|_| status != Status::Completed)
            .map(|why| self.message("ending", vec![Part::text(why)]));
        TaskStatus {
            state: final_state(status).unwrap_or(TaskState::Failed),
            message,
            timestamp: Some(Timestamp::wall_clock().into()),
        }
    }

    fn waiting(&self, Wants { requests, blocked, .. }: &Wants) -> TaskStatus {
        let (state, message) = match (requests.first(), blocked) {
            (Some(first), _) => {
                let parts = requests.iter().flat_map(parts::request).collect();
                let name = format!(
                    "{}-{}-{}",
                    first.request.id,
                    requests.len(),
                    requests.iter().filter(|shown| shown.mine).count()
                );
                (TaskState::InputRequired, Some(self.message(&name, parts)))
            }
            (None, Some((reason, error))) => {
                let text = Part::text(
                    format!("It is held up ({reason}). {}", error.as_deref().unwrap_or_default()).trim_end(),
                );
                (
                    TaskState::Working,
                    Some(self.message(&digest(&[reason, &format!("{error:?}")]), vec![text])),
                )
            }
            (None, None) => (TaskState::Working, None),
        };
        TaskStatus { state, message, timestamp: Some(Timestamp::wall_clock().into()) }
    }

    /// Folds an event in, and gives what it changes.
    fn see(&mut self, position: Position, AgentEvent { run, kind, .. }: AgentEvent) -> Vec<StreamResponse> {
        self.read.insert(Arc::clone(&run), position);
        let (is_own, mut updates) = (*run == *self.task.id, Vec::new());
        match kind {
            EventKind::StepStarted { .. } | EventKind::StepFinished { .. }
                if self.task.status.state != TaskState::Working || self.task.status.message.is_some() =>
            {
                updates.push(self.set(self.waiting(&Wants::default())));
            }
            EventKind::MessageDelta { message, text, reset } if is_own => {
                let append = !reset && std::mem::replace(&mut self.speaking, message.clone()) == message;
                self.speaking = message;
                updates.push(self.put(ANSWER.into(), ANSWER, Part::text(text), append, false));
            }
            EventKind::ToolCallStart { id, name, .. } if is_own => {
                let message = self.message(&id, vec![Part::text(format!("Calling {name}."))]);
                self.task.history.get_or_insert_default().push(message.clone());
                updates
                    .push(self.set(TaskStatus { message: Some(message), ..self.waiting(&Wants::default()) }));
            }
            EventKind::Artifact { name, data } if is_own => {
                updates.push(self.put(
                    format!("artifact-{position}"),
                    &name,
                    parts::part(&data),
                    false,
                    true,
                ));
            }
            EventKind::RunFinished { status, result } if is_own => {
                if status == Status::Completed {
                    updates.push(self.put(ANSWER.into(), ANSWER, parts::part(&answer(&result)), false, true));
                }
                updates.push(self.set(self.ending(status, Some(Json::text(&result)))));
            }
            _ => {}
        }
        updates
    }

    fn set(&mut self, status: TaskStatus) -> StreamResponse {
        self.task.status = status.clone();
        let (task_id, context_id) = (self.task.id.clone(), self.task.context_id.clone());
        StreamResponse::StatusUpdate(TaskStatusUpdateEvent { task_id, context_id, status, metadata: None })
    }

    fn put(
        &mut self,
        artifact_id: String,
        name: &str,
        part: Part,
        append: bool,
        is_last: bool,
    ) -> StreamResponse {
        let artifact = Artifact {
            artifact_id,
            name: Some(name.into()),
            description: None,
            parts: vec![part],
            metadata: None,
            extensions: None,
        };
        let all = self.task.artifacts.get_or_insert_default();
        match all.iter_mut().find(|old| old.artifact_id == artifact.artifact_id) {
            Some(old) => match (
                old.parts.last_mut().map(|part| &mut part.content),
                artifact.parts.first().and_then(Part::as_text),
            ) {
                (Some(PartContent::Text(text)), Some(more)) if append => *text += more,
                _ => *old = artifact.clone(),
            },
            None => all.push(artifact.clone()),
        }
        let (task_id, context_id) = (self.task.id.clone(), self.task.context_id.clone());
        let (append, last_chunk) = (Some(append), Some(is_last));
        StreamResponse::ArtifactUpdate(TaskArtifactUpdateEvent {
            task_id,
            context_id,
            artifact,
            append,
            last_chunk,
            metadata: None,
        })
    }

    /// The task, and then each update until it ends or, if `until_asked`, needs input.
    pub fn follow(mut self, caller: Caller, history: Option<i32>, until_asked: bool) -> Result<Updates> {
        let last = |ended: Result<(), Problem>| ended.err().map(|problem| Err(problem.into()));
        let updates = feed::spawn(caller.clone(), last, move |out| async move {
            let _ = out.send(Ok(StreamResponse::Task(trimmed(self.task.clone(), history)))).await;
            let mut team = Team::new(&caller, &self.task.id, true);
            let is_over = |state: &TaskState| {
                state.is_terminal() || (until_asked && *state == TaskState::InputRequired)
            };
            while !is_over(&self.task.status.state)
                && let Some((position, event)) = team.next().await?
            {
                let updates = match event.kind {
                    _ if self.read.get(&event.run).is_some_and(|read| position <= *read) => continue,
                    EventKind::RunPaused => {
                        let status = self.waiting(&team.wants(&event.run).await?);
                        let is_news = status.message.is_some() && status.message != self.task.status.message;
                        Vec::from_iter(is_news.then(|| self.set(status)))
                    }
                    _ => self.see(position, event),
                };
                for update in updates {
                    let _ = out.send(Ok(update)).await;
                }
            }
            Ok(())
        })?;
        Ok(feed::received(updates).boxed())
    }
}

pub(super) fn final_state(status: Status) -> Option<TaskState> {
    match status {
        Status::Completed => Some(TaskState::Completed),
        Status::Failed => Some(TaskState::Failed),
        Status::Cancelled => Some(TaskState::Canceled),
        _ => None,
    }
}

/// With at most the last `history` messages.
pub(super) fn trimmed(mut task: Task, history: Option<i32>) -> Task {
    if let Some((messages, kept)) = task.history.as_mut().zip(history) {
        messages.drain(..messages.len().saturating_sub(kept.unsigned_abs() as usize));
    }
    task.history.take_if(|messages| messages.is_empty());
    task
}
