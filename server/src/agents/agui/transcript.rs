//! The client's messages, as its reducer has them. The protocol has no way to take words back but a
//! snapshot of them all.

use std::collections::HashMap;

use serde_json::{Value, json};

#[derive(Default)]
pub(super) struct Transcript {
    messages: Vec<Value>,
    places: HashMap<String, usize>,
}

impl Transcript {
    pub fn new(messages: Vec<Value>) -> Self {
        let place = |(place, message): (usize, &Value)| Some((message["id"].as_str()?.into(), place));
        Self { places: messages.iter().enumerate().filter_map(place).collect(), messages }
    }

    /// It is added if it is new. `blank` has a role, and whatever else that role needs.
    fn message(&mut self, id: &str, mut blank: Value) -> &mut Value {
        let place = *self.places.entry(id.into()).or_insert_with(|| {
            blank["id"] = id.into();
            self.messages.push(blank);
            self.messages.len() - 1
        });
        &mut self.messages[place]
    }

    /// Empties a message. Gives the event that does the same for the client, if it had any words.
    pub fn clear(&mut self, id: &str) -> Option<Value> {
        let content = self.messages.get_mut(*self.places.get(id)?)?.get_mut("content")?;
        (std::mem::replace(content, "".into()) != "").then(|| self.snapshot())
    }

    /// Empties what was said since the user's last message, which is about to be said again.
    pub fn clear_turn(&mut self) -> Option<Value> {
        let turn = self.messages.iter_mut().rev().take_while(|message| message["role"] != "user");
        let said = turn.filter(|message| message["role"] == "assistant" || message["role"] == "reasoning");
        let cleared =
            said.filter_map(|message| message.get_mut("content")).map(|content| *content = "".into()).count();
        (cleared > 0).then(|| self.snapshot())
    }

    fn snapshot(&self) -> Value {
        json!({"type": "MESSAGES_SNAPSHOT", "messages": self.messages})
    }

    /// Follows an event that the client is sent.
    pub fn apply(&mut self, event: &Value) {
        let (text, blank) = (
            |field| event[field].as_str().unwrap_or_default(),
            |role: &str| {
                let mut blank = json!({"role": role, "content": ""});
                event.get("subagentRunId").into_iter().for_each(|run| blank["subagentRunId"] = run.clone());
                blank
            },
        );
        match text("type") {
            "TEXT_MESSAGE_START" | "REASONING_MESSAGE_START" => {
                self.message(text("messageId"), blank(text("role")));
            }
            "TEXT_MESSAGE_CONTENT" | "REASONING_MESSAGE_CONTENT" => {
                match &mut self.message(text("messageId"), blank("assistant"))["content"] {
                    Value::String(content) => *content += text("delta"),
                    other => *other = text("delta").into(),
                }
            }
            "TOOL_CALL_RESULT" => {
                let message = self.message(text("messageId"), blank("tool"));
                (message["toolCallId"], message["content"]) =
                    (text("toolCallId").into(), text("content").into());
            }
            _ => {}
        }
    }

    pub fn add_call(&mut self, start: &Value, arguments: &str) {
        let (id, mut blank) = (&start["toolCallId"], json!({"role": "assistant"}));
        start.get("subagentRunId").into_iter().for_each(|run| blank["subagentRunId"] = run.clone());
        let calls =
            &mut self.message(start["parentMessageId"].as_str().unwrap_or_default(), blank)["toolCalls"];
        let mut kept = calls.as_array_mut().map(std::mem::take).unwrap_or_default();
        kept.retain(|call| call["id"] != *id);
        kept.push(json!({"id": id, "type": "function", "function": {"name": start["toolCallName"], "arguments": arguments}}));
        *calls = kept.into();
    }
}
