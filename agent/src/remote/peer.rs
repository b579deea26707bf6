//! The calls to a remote agent, and what its tasks mean to us.

use std::sync::Arc;
use std::time::{Duration, Instant};

use a2a::error_code::{INTERNAL_ERROR, INVALID_PARAMS, TASK_NOT_FOUND};
use a2a::{
    A2AError, AgentCard, Artifact, CancelTaskRequest, GetTaskRequest, ListTasksRequest, Message, Part,
    PartContent, Role, SendMessageConfiguration, SendMessageRequest, SendMessageResponse, Task, TaskState,
};
use a2a_client::jsonrpc::JsonRpcTransportFactory;
use a2a_client::rest::RestTransportFactory;
use a2a_client::{A2AClient, A2AClientFactory, Transport};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use url::Url;
use waypost_engine::{Error, Found, Json, Result};

use super::{Remote, Response};
use crate::secret::scrub;
use crate::wire::truncate;

const CARD: &str = ".well-known/agent-card.json";
const CALL_PATIENCE: Duration = Duration::from_secs(30);
/// How long one step watches a task.
const LOOK: Duration = Duration::from_secs(5);
const LONGEST_TEXT: usize = 1 << 20;

/// What is logged of a task.
#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    /// Empty if the agent answered without one.
    pub task: String,
    #[serde(default)]
    pub standing: Standing,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Standing {
    #[default]
    Working,
    Asks(Question),
    Done(Json),
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Question {
    /// It differs for each question of a task.
    pub mark: String,
    pub text: String,
    /// The id and the input of a Waypost agent's request.
    pub request: Option<(String, Json)>,
}

pub(super) struct Peer(A2AClient<Box<dyn Transport>>);

impl Peer {
    /// Nothing has been sent when this fails.
    pub async fn reach(remote: &Remote) -> Result<Self> {
        let unreachable =
            |error: Error| Error::retryable(format_args!("{} cannot be reached: {error}", remote.name));
        Self::connect(remote).await.map_err(unreachable)
    }

    async fn connect(Remote { url, token, .. }: &Remote) -> Result<Self> {
        let url = Url::parse(&format!("{}/{CARD}", url.trim_end_matches(CARD).trim_end_matches('/')))?;
        let mut headers = HeaderMap::new();
        if let Some(token) = token {
            let mut value = HeaderValue::try_from(format!("Bearer {}", token.reveal()?))?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let http = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
        let http = http.default_headers(headers).timeout(CALL_PATIENCE).build()?;
        let mut card: AgentCard = http.get(url.clone()).send().await?.error_for_status()?.json().await?;
        // A card must not send our token and our work to an address that the operator did not give.
        card.supported_interfaces
            .retain(|way| Url::parse(&way.url).is_ok_and(|at| at.origin() == url.origin()));
        let factory = A2AClientFactory::builder()
            .no_defaults()
            .preferred_bindings(Vec::new())
            .register(Arc::new(JsonRpcTransportFactory::new(Some(http.clone()))))
            .register(Arc::new(RestTransportFactory::new(Some(http))));
        let no_way = |_| {
            let origin = url.origin().ascii_serialization();
            Error::retryable(format_args!(
                "its card has no A2A 1.0 interface of JSONRPC or HTTP+JSON at {origin}"
            ))
        };
        Ok(Self(factory.build().create_from_card(&card).await.map_err(no_way)?))
    }

    pub async fn send(self, key: String, instruction: String) -> Result<Report> {
        // A failed send is a doubt, so a refused token or a dead port is found out first.
        match self.task(&key).await {
            Err(error) if ![TASK_NOT_FOUND, INVALID_PARAMS].contains(&error.code) => {
                return Err(Error::retryable(error));
            }
            _ => {}
        }
        let message =
            Message { message_id: key.clone(), ..Message::new(Role::User, vec![Part::text(instruction)]) };
        // A context of its own is what finds the task after a crash. An agent may refuse to take one.
        let sent = match self.post(Message { context_id: Some(key), ..message.clone() }).await {
            Err(error) if error.code == INVALID_PARAMS => self.post(message).await,
            sent => sent,
        };
        Ok(match sent.map_err(failure)? {
            SendMessageResponse::Task(task) => report(task),
            SendMessageResponse::Message(message) => {
                Report { task: String::new(), standing: Standing::Done(Json::from(&*words(&message.parts))) }
            }
        })
    }

    /// No task is no proof: the agent may have answered without one, or have forgotten it.
    pub async fn find(self, key: String) -> Result<Found<Report>> {
        let request = ListTasksRequest {
            context_id: Some(key.clone()),
            status: None,
            page_size: None,
            page_token: None,
            history_length: None,
            status_timestamp_after: None,
            include_artifacts: None,
            tenant: None,
        };
        let tasks = self.0.list_tasks(&request).await.map(|list| list.tasks).unwrap_or_default();
        let found = tasks.into_iter().find(|task| task.context_id == key);
        Ok(found.map_or(Found::Unknown, |task| {
            Found::Done(Report { task: task.id, standing: Standing::Working })
        }))
    }

    /// Waits a little for anything but more work, or the question that has been answered.
    pub async fn watch(self, (id, answered): (String, Option<String>)) -> Result<Report> {
        let began = Instant::now();
        loop {
            let mut report = report(self.task(&id).await?);
            if matches!(&report.standing, Standing::Asks(asked) if Some(&asked.mark) == answered.as_ref()) {
                report.standing = Standing::Working;
            }
            if !matches!(report.standing, Standing::Working) || began.elapsed() > LOOK {
                return Ok(report);
            }
            tokio::time::sleep(Duration::from_millis(20) + began.elapsed() / 4).await;
        }
    }

    pub async fn respond(self, key: String, response: Response) -> Result<()> {
        let task = self.task(&response.task).await.map_err(Error::retryable)?;
        // The answer may be days old, and must not be taken for that of a later question.
        if mark(&task) != response.mark {
            return Ok(());
        }
        let part = response.decision.map_or_else(|| Part::text(response.text), Part::data);
        let (task_id, context_id) = (Some(task.id), Some(task.context_id));
        let message =
            Message { message_id: key, task_id, context_id, ..Message::new(Role::User, vec![part]) };
        self.post(message).await.map(drop).map_err(failure)
    }

    /// A decision names its request, so it can be sent again. Words could be taken for the next answer.
    pub async fn has_heard(self, key: String, response: Response) -> Result<Found<()>> {
        let task = self.task(&response.task).await?;
        Ok(match response.decision {
            _ if mark(&task) != response.mark
                || task.history.iter().flatten().any(|said| said.message_id == key) =>
            {
                Found::Done(())
            }
            Some(_) => Found::NotDone,
            None => Found::Unknown,
        })
    }

    /// A refusal means that there is nothing left to cancel.
    pub async fn cancel(self, id: String) -> Result<()> {
        match self.0.cancel_task(&CancelTaskRequest { id, metadata: None, tenant: None }).await {
            Err(error) if error.code == INTERNAL_ERROR => Err(error.into()),
            _ => Ok(()),
        }
    }

    async fn task(&self, id: &str) -> Result<Task, A2AError> {
        self.0.get_task(&GetTaskRequest { id: id.into(), history_length: None, tenant: None }).await
    }

    async fn post(&self, message: Message) -> Result<SendMessageResponse, A2AError> {
        let configuration = Some(SendMessageConfiguration {
            accepted_output_modes: None,
            task_push_notification_config: None,
            history_length: None,
            return_immediately: Some(true),
        });
        self.0
            .send_message(&SendMessageRequest { message, configuration, metadata: None, tenant: None })
            .await
    }
}

/// Only the protocol's own refusals say that nothing happened.
fn failure(error: A2AError) -> Error {
    let is_refusal = matches!(error.code, -32602..=-32600 | -32005..=-32001 | -32009..=-32007);
    if is_refusal { Error::fatal(error) } else { Error::unknown(error) }
}

fn mark(Task { status, .. }: &Task) -> String {
    let (id, parts) =
        status.message.as_ref().map_or(("", &[][..]), |message| (&message.message_id, &message.parts));
    // A Waypost task's time can move while its request stays the same.
    let time = status.timestamp.filter(|_| requests(parts).is_empty());
    let text = Vec::from_iter(parts.iter().filter_map(Part::as_text));
    hex::encode(
        &Sha256::digest(serde_json::to_vec(&(&status.state, id, time, text)).unwrap_or_default())[..16],
    )
}

fn words(parts: &[Part]) -> String {
    let text = parts.iter().map(|part| match &part.content {
        PartContent::Text(text) => text.clone(),
        PartContent::Data(data) => data.to_string(),
        PartContent::Url(url) => format!("[a file at {url}]"),
        PartContent::Raw(bytes) => format!("[a file of {} bytes]", bytes.len()),
    });
    scrub(truncate(&text.collect::<String>(), LONGEST_TEXT))
}

/// The data part with which a Waypost agent asks.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Asked {
    request: String,
    title: String,
    input_json: String,
    decidable: bool,
}

fn report(task: Task) -> Report {
    let parts = task.status.message.as_ref().map_or(&[][..], |message| &message.parts);
    let standing = match task.status.state {
        TaskState::Completed => {
            let all = task.artifacts.as_deref().unwrap_or_default();
            let made = Vec::from_iter(all.iter().map(|Artifact { name, parts, .. }| match name {
                Some(name) if all.len() > 1 => format!("[{}] {}", scrub(truncate(name, 200)), words(parts)),
                _ => words(parts),
            }));
            Standing::Done(Json::from(&*if made.is_empty() { words(parts) } else { made.join("\n\n") }))
        }
        TaskState::InputRequired => question(mark(&task), parts),
        TaskState::Failed => Standing::Failed(format!("failed: {}", words(parts))),
        TaskState::Rejected => Standing::Failed(format!("refused the task: {}", words(parts))),
        TaskState::Canceled => Standing::Failed("cancelled the task".into()),
        TaskState::AuthRequired => Standing::Failed(format!("needs more credentials: {}", words(parts))),
        TaskState::Unspecified | TaskState::Submitted | TaskState::Working => Standing::Working,
    };
    Report { task: task.id, standing }
}

fn requests(parts: &[Part]) -> Vec<Asked> {
    let read = |part: &Part| {
        if let PartContent::Data(data) = &part.content { Asked::deserialize(data).ok() } else { None }
    };
    parts.iter().filter_map(read).collect()
}

fn question(mark: String, parts: &[Part]) -> Standing {
    let requests = requests(parts);
    if requests.is_empty() {
        return Standing::Asks(Question { mark, text: words(parts), request: None });
    }
    // The rest are for the other side's own approvers.
    let Some(Asked { request, title, input_json, .. }) = requests.into_iter().find(|asked| asked.decidable)
    else {
        return Standing::Working;
    };
    match Json::parse(&input_json) {
        Ok(input) => Standing::Asks(Question { mark, text: scrub(title), request: Some((request, input)) }),
        Err(problem) => Standing::Failed(format!("asked for approval, but {}", problem.of("the input"))),
    }
}
