"""Calls an agent with the official A2A client. Each line in is a call, and each line out is its answer."""

import asyncio
import json
import sys

import grpc
import httpx
from a2a import types
from a2a.client import A2ACardResolver, ClientCallContext, ClientConfig, ClientFactory
from google.protobuf.json_format import MessageToDict, ParseDict

REQUESTS = {
    "send_message": types.SendMessageRequest,
    "get_task": types.GetTaskRequest,
    "list_tasks": types.ListTasksRequest,
    "cancel_task": types.CancelTaskRequest,
    "subscribe": types.SubscribeToTaskRequest,
    "get_task_push_notification_config": types.GetTaskPushNotificationConfigRequest,
}


async def call(http, url, token, binding, method, params, streaming=True):
    config = ClientConfig(
        streaming=streaming,
        httpx_client=http,
        supported_protocol_bindings=[binding],
        grpc_channel_factory=lambda address: grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]),
    )
    client = ClientFactory(config).create(await A2ACardResolver(http, url).get_agent_card())
    context = ClientCallContext(service_parameters={"authorization": f"Bearer {token}"}, timeout=120)
    answer = getattr(client, method)(ParseDict(params, REQUESTS[method]()), context=context)
    if not hasattr(answer, "__aiter__"):
        return MessageToDict(await answer)
    items = []
    async for item in answer:
        items.append(MessageToDict(item))
        if method == "subscribe" and len(items) == 1:
            print(json.dumps(items[0]), flush=True)
    return items


async def main():
    async with httpx.AsyncClient(trust_env=False, timeout=120) as http:
        for line in sys.stdin:
            try:
                answer = await call(http, **json.loads(line))
            except Exception as error:  # noqa: BLE001
                answer = {"error": type(error).__name__, "message": str(error)}
            print(json.dumps(answer), flush=True)


asyncio.run(main())
