//! One agent on AG-UI, A2A and the native WebSocket at once. `docs/ag-ui.md` shows how to call it.
//!
//! cargo run --features full --example support -- serve

use std::process::ExitCode;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use waypost::agent::{self, Agent, Effects, Message, ModelRequest, Reply, ScriptedModel, Shown, Tool};
use waypost::{Registry, Result, Step};

#[derive(Deserialize, JsonSchema)]
struct Lookup {
    order: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct Amount {
    order: u64,
    cents: u64,
}

async fn look_up(_: Step, Lookup { order }: Lookup) -> Result<Amount> {
    Ok(Amount { order, cents: 4200 })
}

async fn refund(_: Step, Amount { order, cents }: Amount) -> Result<String> {
    Ok(format!("Refunded {cents} cents of order {order}."))
}

/// It stands in for a model, so that this runs with no key. A real one is an `Endpoint`.
fn script(request: &ModelRequest<'_>) -> Result<Reply> {
    Ok(match request.messages.last().map(|last| &**last) {
        Some(Message::Tool { name, content, .. }) if name == "look_up" => {
            Reply::say("That order can be refunded.").and_call("refund", serde_json::from_str(content)?)
        }
        Some(Message::Tool { content, .. }) => Reply::say(content.lines().last().unwrap_or_default()),
        Some(Message::User(text)) => {
            match text.split(|c: char| !c.is_ascii_digit()).find_map(|word| word.parse::<u64>().ok()) {
                Some(order) => Reply {
                    reasoning: "I need the order first.".into(),
                    ..Reply::call("look_up", json!({"order": order}))
                },
                None => Reply::say("Which order should I refund?"),
            }
        }
        _ => Reply::say("How can I help?"),
    })
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let support = Agent::new("support")
        .objective("Refunds orders.")
        .model(ScriptedModel::with(script))
        .tool(Tool::new("look_up", "Finds what an order cost.", look_up).read_only().shown_as(Shown::State))
        .tool(
            Tool::new("refund", "Pays an order back.", refund)
                .effects(Effects::ExternalSideEffect)
                .shown_as(Shown::Artifact),
        )
        .exposed();
    Ok(waypost::cli(agent::register(Registry::new(()), [support])?).await)
}
