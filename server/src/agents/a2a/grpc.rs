//! The gRPC binding, as an adapter to the handler.

use std::collections::HashMap;

use a2a::{A2AError, error_code};
use a2a_pb::a2a_service_server::A2aService;
use a2a_pb::{pbconv, proto};
use a2a_server::{RequestHandler, ServiceParams};
use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tonic::{Code, Request, Response, Status};
use tonic_types::{ErrorDetails, StatusExt};

use super::handler::{Handler, no_extended_card};
use super::task::Updates;

type Answer<T> = Result<Response<T>, Status>;
type Stream = BoxStream<'static, Result<proto::StreamResponse, Status>>;

pub(super) struct Service(pub Handler);

fn status(A2AError { code, message, .. }: A2AError) -> Status {
    let grpc = match code {
        error_code::TASK_NOT_FOUND => Code::NotFound,
        error_code::INVALID_PARAMS | error_code::CONTENT_TYPE_NOT_SUPPORTED => Code::InvalidArgument,
        error_code::INTERNAL_ERROR => Code::Internal,
        _ => Code::FailedPrecondition,
    };
    let details = ErrorDetails::with_error_info(
        a2a::error_reason(code),
        a2a::errordetails::PROTOCOL_DOMAIN,
        HashMap::new(),
    );
    Status::with_error_details(grpc, message, details)
}

fn params<T>(request: &Request<T>) -> Result<ServiceParams, Status> {
    let given = |name: &str| Some((name.into(), vec![request.metadata().get(name)?.to_str().ok()?.into()]));
    let params = ["a2a-version", "traceparent"].into_iter().filter_map(given).collect();
    a2a_server::middleware::check_a2a_version(&params).map(|()| params).map_err(status)
}

fn message(request: &Request<proto::SendMessageRequest>) -> Result<a2a::SendMessageRequest, Status> {
    pbconv::from_proto_send_message_request(request.get_ref())
        .map_err(|violation| status(pbconv::invalid_request(violation)))
}

fn answer<T, P>(result: super::Result<T>, convert: fn(&T) -> P) -> Answer<P> {
    result.map(|value| Response::new(convert(&value))).map_err(status)
}

fn stream(updates: super::Result<Updates>) -> Answer<Stream> {
    Ok(Response::new(
        updates
            .map_err(status)?
            .map_ok(|update| pbconv::to_proto_stream_response(&update))
            .map_err(status)
            .boxed(),
    ))
}

fn no_push<T>() -> Answer<T> {
    Err(status(A2AError::push_notification_not_supported()))
}

#[async_trait]
impl A2aService for Service {
    type SendStreamingMessageStream = Stream;
    type SubscribeToTaskStream = Stream;

    async fn send_message(
        &self,
        request: Request<proto::SendMessageRequest>,
    ) -> Answer<proto::SendMessageResponse> {
        answer(
            self.0.send_message(&params(&request)?, message(&request)?).await,
            pbconv::to_proto_send_message_response,
        )
    }

    async fn send_streaming_message(&self, request: Request<proto::SendMessageRequest>) -> Answer<Stream> {
        stream(self.0.send_streaming_message(&params(&request)?, message(&request)?).await)
    }

    async fn get_task(&self, request: Request<proto::GetTaskRequest>) -> Answer<proto::Task> {
        let asked = pbconv::from_proto_get_task_request(request.get_ref());
        answer(self.0.get_task(&params(&request)?, asked).await, pbconv::to_proto_task)
    }

    async fn list_tasks(
        &self,
        request: Request<proto::ListTasksRequest>,
    ) -> Answer<proto::ListTasksResponse> {
        if proto::TaskState::try_from(request.get_ref().status).is_err() {
            return Err(status(A2AError::invalid_params("`status` is not a state of a task")));
        }
        let asked = pbconv::from_proto_list_tasks_request(request.get_ref());
        answer(self.0.list_tasks(&params(&request)?, asked).await, pbconv::to_proto_list_tasks_response)
    }

    async fn cancel_task(&self, request: Request<proto::CancelTaskRequest>) -> Answer<proto::Task> {
        let asked = pbconv::from_proto_cancel_task_request(request.get_ref());
        answer(self.0.cancel_task(&params(&request)?, asked).await, pbconv::to_proto_task)
    }

    async fn subscribe_to_task(&self, request: Request<proto::SubscribeToTaskRequest>) -> Answer<Stream> {
        let asked = pbconv::from_proto_subscribe_to_task_request(request.get_ref());
        stream(self.0.subscribe_to_task(&params(&request)?, asked).await)
    }

    async fn create_task_push_notification_config(
        &self,
        _: Request<proto::TaskPushNotificationConfig>,
    ) -> Answer<proto::TaskPushNotificationConfig> {
        no_push()
    }

    async fn get_task_push_notification_config(
        &self,
        _: Request<proto::GetTaskPushNotificationConfigRequest>,
    ) -> Answer<proto::TaskPushNotificationConfig> {
        no_push()
    }

    async fn list_task_push_notification_configs(
        &self,
        _: Request<proto::ListTaskPushNotificationConfigsRequest>,
    ) -> Answer<proto::ListTaskPushNotificationConfigsResponse> {
        no_push()
    }

    async fn delete_task_push_notification_config(
        &self,
        _: Request<proto::DeleteTaskPushNotificationConfigRequest>,
    ) -> Answer<()> {
        no_push()
    }

    async fn get_extended_agent_card(
        &self,
        _: Request<proto::GetExtendedAgentCardRequest>,
    ) -> Answer<proto::AgentCard> {
        Err(status(no_extended_card()))
    }
}
