"""An agent served by the official A2A SDK. It asks before it books, and notes each thing that it hears."""

import socket
import sys

import uvicorn
from a2a import types
from a2a.helpers.proto_helpers import new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import (
    create_agent_card_routes,
    create_jsonrpc_routes,
    create_rest_routes,
)
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette

binding, notes = sys.argv[1:]


def note(line):
    with open(notes, "a") as file:
        print(line, file=file)


class Booker(AgentExecutor):
    async def execute(self, context, event_queue):
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        if context.current_task is None:
            note(f"task: {context.get_user_input()}")
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
            await updater.requires_input(updater.new_agent_message([new_text_part("Shall I book seat 12?")]))
        else:
            note(f"reply: {context.get_user_input()}")
            await updater.add_artifact([new_text_part(f"Booked: {context.get_user_input()}")])
            await updater.complete()

    async def cancel(self, context, event_queue):
        note("cancelled")
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


listener = socket.create_server(("127.0.0.1", 0))
url = f"http://127.0.0.1:{listener.getsockname()[1]}"
card = types.AgentCard(
    name="booker",
    description="Books seats.",
    version="1",
    supported_interfaces=[types.AgentInterface(url=url, protocol_binding=binding, protocol_version="1.0")],
    capabilities=types.AgentCapabilities(streaming=True),
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain"],
    skills=[types.AgentSkill(id="book", name="book", description="Books a seat.", tags=["travel"])],
)
handler = DefaultRequestHandler(Booker(), InMemoryTaskStore(), card)
routes = create_jsonrpc_routes(handler, "/") if binding == "JSONRPC" else create_rest_routes(handler)
print(f"listening on {url}", file=sys.stderr, flush=True)
app = Starlette(routes=create_agent_card_routes(card) + routes)
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
