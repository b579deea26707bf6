//! The protocol's operations, which all three bindings share.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use a2a::{
    A2AError, AgentCard, CancelTaskRequest, DeleteTaskPushNotificationConfigRequest,
    GetExtendedAgentCardRequest, GetTaskPushNotificationConfigRequest, GetTaskRequest,
    ListTaskPushNotificationConfigsRequest, ListTaskPushNotificationConfigsResponse, ListTasksRequest,
    ListTasksResponse, Message, Role, SendMessageRequest, SendMessageResponse, SubscribeToTaskRequest, Task,
    TaskPushNotificationConfig, TaskState, error_code,
};
use a2a_server::{RequestHandler, ServiceParams};
use async_trait::async_trait;
use futures::TryStreamExt;
use serde_json::Map;
use waypost_agent::{AgentInput, Profile};
use waypost_engine::{ClientError, Json, Origin, Timestamp};

use super::task::{MESSAGE_ID, Reading, Updates, trimmed};
use super::{CALLER, Result, list, parts, refusal};
use crate::agents::{Desk, unknown_request};

/// How long the answer to a cancel waits for the task to end.
const CANCEL_PATIENCE: Duration = Duration::from_secs(5);

/// The agents at one address.
pub(super) struct Handler(pub Vec<Arc<Profile>>);

fn header<'a>(params: &'a ServiceParams, name: &str) -> Option<&'a str> {
    params.get(name)?.first().map(String::as_str)
}

fn history_length(length: Option<i32>) -> Result<Option<i32>> {
    match length {
        Some(..0) => Err(A2AError::invalid_params("`historyLength` cannot be negative")),
        _ => Ok(length),
    }
}

impl Handler {
    fn desk(&self, params: &ServiceParams, tenant: Option<&str>) -> Result<Desk> {
        // The SDK has looked at the major version alone.
        if let Some(version) =
            header(params, "a2a-version").filter(|version| !version.trim().split('.').take(2).eq(["1", "0"]))
        {
            return Err(A2AError::version_not_supported(version));
        }
        let agent = match (tenant.filter(|tenant| !tenant.is_empty()), &self.0[..]) {
            (None, [only]) => Some(only),
            (tenant, agents) => agents.iter().find(|agent| Some(&*agent.name) == tenant),
        };
        let agent = agent.ok_or_else(|| {
            A2AError::invalid_params("`tenant` must be the one that the agent's card gives")
        })?;
        let caller =
            CALLER.try_with(Clone::clone).map_err(|_| A2AError::internal("no credential was checked"))?;
        Ok(Desk { caller, agent: Arc::clone(agent) })
    }

    /// Acts on a message, and gives its task as it is afterwards.
    async fn send(
        &self,
        params: &ServiceParams,
        request: SendMessageRequest,
    ) -> Result<(Desk, Reading, Option<i32>)> {
        let (desk, message, settings) =
            (self.desk(params, request.tenant.as_deref())?, request.message, request.configuration);
        if settings.as_ref().is_some_and(|settings| settings.task_push_notification_config.is_some()) {
            return Err(A2AError::push_notification_not_supported());
        }
        let modes = settings
            .as_ref()
            .and_then(|settings| settings.accepted_output_modes.as_deref())
            .unwrap_or_default();
        if !modes.is_empty()
            && !modes
                .iter()
                .any(|mode| mode.starts_with("text") || mode == "*/*" || parts::MODES.contains(&&**mode))
        {
            return Err(A2AError::new(
                error_code::CONTENT_TYPE_NOT_SUPPORTED,
                "this agent answers in text/plain or application/json",
            ));
        }
        let history = history_length(settings.and_then(|settings| settings.history_length))?;
        if message.message_id.is_empty()
            || message.role != Role::User
            || parts::words(&message.parts)?.trim().is_empty()
        {
            return Err(A2AError::invalid_params(
                "a message needs a `messageId`, the role ROLE_USER and a part that is not empty",
            ));
        }
        let reading = match message.task_id.as_deref().filter(|id| !id.is_empty()) {
            Some(task) => desk.add_to(task, &message).await?,
            None => desk.begin(&message, header(params, "traceparent")).await?,
        };
        Ok((desk, reading, history))
    }
}

impl Desk {
    async fn task(&self, id: &str) -> Result<Origin> {
        if id.is_empty() {
            return Err(A2AError::invalid_params("the task's `id` is missing"));
        }
        self.own(id).await?.ok_or_else(|| A2AError::task_not_found(id))
    }

    async fn read(&self, id: &str) -> Result<Reading> {
        Ok(Reading::now(&self.caller, id, true).await?)
    }

    async fn begin(&self, message: &Message, traceparent: Option<&str>) -> Result<Reading> {
        if parts::decisions(&message.parts).is_ok_and(|decisions| !decisions.is_empty()) {
            return Err(A2AError::invalid_params("a decision needs the `taskId` of the task that asked"));
        }
        let given = message.context_id.clone().filter(|id| !id.is_empty());
        let id = self.run_for("a2a", &[given.as_deref().unwrap_or_default(), &message.message_id]);
        let context = given.unwrap_or_else(|| id.replacen("a2a", "context", 1));
        let input = AgentInput {
            conversation_id: Some(context.clone()),
            metadata: Map::from_iter([(MESSAGE_ID.into(), message.message_id.clone().into())]),
            ..(&*parts::words(&message.parts)?).into()
        };
        let start = self.start(&id, &input, traceparent);
        match list::labels(Some(&context))
            .iter()
            .fold(start, |start, (name, value)| start.label(name, value))
            .await
        {
            Ok(started) if started.created() => Ok(Reading::new(&id, &input, Timestamp::wall_clock())),
            Ok(_) => self.read(&self.rejoin(&id).await?.run.id).await,
            Err(ClientError::Conflict { .. }) => {
                Err(A2AError::invalid_params("that `messageId` has been used for another message"))
            }
            Err(error) => Err(refusal(error)),
        }
    }

    async fn add_to(&self, id: &str, message: &Message) -> Result<Reading> {
        let (client, _) = (&self.caller.client, self.task(id).await?);
        let Task { context_id, status, .. } = Reading::now(&self.caller, id, false).await?.task;
        if message.context_id.as_ref().is_some_and(|given| !given.is_empty() && *given != context_id) {
            return Err(A2AError::invalid_params("the `contextId` is not that of the task"));
        } else if status.state.is_terminal() {
            return Err(A2AError::unsupported_operation(format!(
                "task {id} has ended, and takes no message: get it for its outcome"
            )));
        }
        let (words, decisions) = (parts::words(&message.parts)?, parts::decisions(&message.parts)?);
        if decisions.is_empty() && status.state == TaskState::InputRequired {
            let advice = "the task awaits a decision: send a data part with `request` and `decision`, or the text `approve REQUEST` or `reject REQUEST`";
            return Err(A2AError::invalid_params(advice));
        } else if decisions.is_empty() {
            client
                .signal(id, "user_message", &Json::from(&*words))
                .id(&message.message_id)
                .await
                .map_err(refusal)?;
        }
        if HashSet::<_>::from_iter(decisions.iter().map(|(request, _)| request.to_lowercase())).len()
            < decisions.len()
        {
            return Err(A2AError::invalid_params("a message can decide a request only once"));
        }
        // None is sent unless all can be.
        for dry_run in [true, false] {
            for (request, decision) in &decisions {
                if dry_run && *self.requester(request).await?.run.id != *id {
                    return Err(unknown_request(request).into());
                }
                decision.prepare(client, request).dry_run(dry_run).await.map_err(refusal)?;
            }
        }
        self.read(id).await
    }
}

#[async_trait]
impl RequestHandler for Handler {
    async fn send_message(
        &self,
        params: &ServiceParams,
        request: SendMessageRequest,
    ) -> Result<SendMessageResponse> {
        let waits =
            request.configuration.as_ref().is_none_or(|settings| settings.return_immediately != Some(true));
        let (desk, mut reading, history) = self.send(params, request).await?;
        if waits {
            let id = reading.task.id.clone();
            let followed =
                reading.follow(desk.caller.clone(), Some(0), true)?.try_for_each(async |_| Ok(())).await;
            followed.map_err(|error| A2AError::new(error.code, format!("task {id} goes on, but {error}")))?;
            reading = desk.read(&id).await?;
        }
        Ok(SendMessageResponse::Task(trimmed(reading.task, history)))
    }

    async fn send_streaming_message(
        &self,
        params: &ServiceParams,
        request: SendMessageRequest,
    ) -> Result<Updates> {
        let (desk, reading, history) = self.send(params, request).await?;
        reading.follow(desk.caller, history, true)
    }

    async fn get_task(&self, params: &ServiceParams, request: GetTaskRequest) -> Result<Task> {
        let (desk, history) =
            (self.desk(params, request.tenant.as_deref())?, history_length(request.history_length)?);
        Ok(trimmed(desk.read(&desk.task(&request.id).await?.run.id).await?.task, history))
    }

    async fn list_tasks(
        &self,
        params: &ServiceParams,
        request: ListTasksRequest,
    ) -> Result<ListTasksResponse> {
        history_length(request.history_length)?;
        list::list(&self.desk(params, request.tenant.as_deref())?, request).await
    }

    async fn cancel_task(&self, params: &ServiceParams, request: CancelTaskRequest) -> Result<Task> {
        let (desk, id) = (self.desk(params, request.tenant.as_deref())?, request.id);
        let (client, ended) = (
            &desk.caller.client,
            A2AError::new(error_code::TASK_NOT_CANCELABLE, format!("task {id} has ended")),
        );
        if desk.task(&id).await?.run.status.is_final() {
            return Err(ended);
        }
        client.cancel(&id).await.map_err(|error| {
            if matches!(error, ClientError::Ended { .. }) { ended } else { refusal(error) }
        })?;
        let _ = tokio::time::timeout(CANCEL_PATIENCE, client.result::<Json>(&id)).await;
        Ok(desk.read(&id).await?.task)
    }

    async fn subscribe_to_task(
        &self,
        params: &ServiceParams,
        request: SubscribeToTaskRequest,
    ) -> Result<Updates> {
        let desk = self.desk(params, request.tenant.as_deref())?;
        let reading = desk.read(&desk.task(&request.id).await?.run.id).await?;
        if reading.task.status.state.is_terminal() {
            return Err(A2AError::unsupported_operation(format!(
                "task {} has ended; get it instead",
                request.id
            )));
        }
        reading.follow(desk.caller, None, false)
    }

    async fn create_push_config(
        &self,
        _: &ServiceParams,
        _: TaskPushNotificationConfig,
    ) -> Result<TaskPushNotificationConfig> {
        Err(A2AError::push_notification_not_supported())
    }

    async fn get_push_config(
        &self,
        _: &ServiceParams,
        _: GetTaskPushNotificationConfigRequest,
    ) -> Result<TaskPushNotificationConfig> {
        Err(A2AError::push_notification_not_supported())
    }

    async fn list_push_configs(
        &self,
        _: &ServiceParams,
        _: ListTaskPushNotificationConfigsRequest,
    ) -> Result<ListTaskPushNotificationConfigsResponse> {
        Err(A2AError::push_notification_not_supported())
    }

    async fn delete_push_config(
        &self,
        _: &ServiceParams,
        _: DeleteTaskPushNotificationConfigRequest,
    ) -> Result<()> {
        Err(A2AError::push_notification_not_supported())
    }

    async fn get_extended_agent_card(
        &self,
        _: &ServiceParams,
        _: GetExtendedAgentCardRequest,
    ) -> Result<AgentCard> {
        Err(no_extended_card())
    }
}

pub(super) fn no_extended_card() -> A2AError {
    A2AError::unsupported_operation("this agent has no extended card")
}
