//! Local servers that stream as each provider documents, and refuse a transcript that it would refuse.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use waypost::agent::Provider;

pub const KEY: &str = "key-for-the-local-server";
const SIGNATURE: &str = "c2lnbmVk";

#[derive(Clone)]
pub enum Act {
    /// Thinks, and then calls these tools.
    Call(Vec<(&'static str, Value)>),
    Say(&'static str),
    /// Says this, and closes the stream without ending it.
    Cut(&'static str),
    Busy,
}

#[derive(Clone)]
pub struct Server {
    pub url: String,
    /// Each request that was well formed, and when it came.
    pub requests: Arc<Mutex<Vec<(Value, Instant)>>>,
}

impl Server {
    pub async fn start(provider: Provider, acts: Vec<Act>) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server =
            Self { url: format!("http://{}/v1", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = Arc::clone(&server.requests);
        let answer = async move |uri: Uri, headers: HeaderMap, body: String| {
            let body: Value = serde_json::from_str(&body).unwrap();
            if let Err(why) = inspect(provider, &uri, &headers, &body) {
                eprintln!("refused: {why}: {body}");
                return (StatusCode::BAD_REQUEST, json!({"error": {"message": why}}).to_string())
                    .into_response();
            }
            let mut requests = requests.lock().unwrap();
            requests.push((body.clone(), Instant::now()));
            respond(provider, &acts[requests.len() - 1], &body)
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        server
    }

    pub fn bodies(&self) -> Vec<Value> {
        self.requests.lock().unwrap().iter().map(|(body, _)| body.clone()).collect()
    }
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn require(holds: bool, why: &str) -> Result<(), &str> {
    if holds { Ok(()) } else { Err(why) }
}

fn inspect(provider: Provider, uri: &Uri, headers: &HeaderMap, body: &Value) -> Result<(), &'static str> {
    let (path, header) = match provider {
        Provider::Anthropic => ("/v1/messages", "x-api-key"),
        Provider::Gemini => ("/v1/models/m:streamGenerateContent", "x-goog-api-key"),
        _ => ("/v1/chat/completions", "authorization"),
    };
    require(uri.path() == path, "no such path")?;
    require(headers.get(header).is_some_and(|key| key.to_str().unwrap().ends_with(KEY)), "bad key")?;
    let declared = items(&body["tools"])
        .flat_map(|tool| items(&tool["functionDeclarations"]).chain([tool, &tool["function"]]));
    require(
        declared.filter_map(|tool| tool["name"].as_str()).all(|name| !name.contains('.')),
        "a tool's name has a dot",
    )?;

    // Each call must be answered next, once, in order; by id, or on Gemini by name.
    let (mut owed, mut ids) = (Vec::new(), HashSet::new());
    for message in items(&body["messages"]).chain(items(&body["contents"])) {
        let parts = || {
            items(&message["content"])
                .chain(items(&message["parts"]))
                .chain(items(&message["tool_calls"]))
                .chain([message])
        };
        let results = parts()
            .flat_map(|part| [&part["tool_use_id"], &part["functionResponse"]["name"], &part["tool_call_id"]])
            .filter(|id| id.is_string());
        let results = Vec::from_iter(results);
        let all_at_once = provider != Provider::OpenAi || results.is_empty();
        require(
            owed.starts_with(&results) && (!all_at_once || results.len() == owed.len()),
            "the results do not match the calls",
        )?;
        owed.drain(..results.len());
        let by_id = Vec::from_iter(
            parts()
                .filter(|part| part["type"] == "tool_use" || part["type"] == "function")
                .map(|part| &part["id"]),
        );
        require(by_id.iter().all(|id| ids.insert(id.to_string())), "a call's id is repeated")?;
        let calls = Vec::from_iter(
            by_id
                .into_iter()
                .chain(parts().map(|part| &part["functionCall"]["name"]).filter(|name| name.is_string())),
        );
        let signed = match provider {
            Provider::Anthropic => {
                message["content"][0]
                    == json!({"type": "thinking", "thinking": "Let me think.", "signature": SIGNATURE})
            }
            Provider::Gemini => parts()
                .find(|part| part["functionCall"].is_object())
                .is_some_and(|part| part["thoughtSignature"] == SIGNATURE),
            _ => true,
        };
        require(calls.is_empty() || signed, "the signed reasoning did not come back")?;
        owed.extend(calls);
    }
    require(owed.is_empty(), "a call has no result")
}

fn respond(provider: Provider, act: &Act, request: &Value) -> Response {
    let (text, calls, ends) = match act {
        Act::Busy => {
            return (
                StatusCode::TOO_MANY_REQUESTS,
                [("retry-after", "1")],
                r#"{"error":{"message":"slow down"}}"#,
            )
                .into_response();
        }
        Act::Call(calls) => ("", &calls[..], true),
        Act::Say(text) => (*text, &[][..], true),
        Act::Cut(text) => (*text, &[][..], false),
    };
    if provider == Provider::OpenAi && request["stream"] != true {
        let whole = json!({"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}], "usage": {"prompt_tokens": 10, "completion_tokens": 5}});
        return ([("content-type", "application/json")], whole.to_string()).into_response();
    }
    let (frames, ending) = match provider {
        Provider::Anthropic => anthropic(text, calls),
        Provider::Gemini => gemini(text, calls),
        _ => openai(text, calls),
    };
    let frame = |data: Value| match (data["type"].as_str(), data.as_str()) {
        (Some(event), _) => format!("event: {event}\ndata: {data}\n\n"),
        (_, word) => format!("data: {}\n\n", word.map_or_else(|| data.to_string(), String::from)),
    };
    let body: String = frames.into_iter().chain(ending.into_iter().filter(|_| ends)).map(frame).collect();
    ([("content-type", "text/event-stream")], body).into_response()
}

type Frames = (Vec<Value>, Vec<Value>);

fn in_pieces(text: &str) -> Vec<String> {
    text.chars().collect::<Vec<_>>().chunks(3).map(String::from_iter).collect()
}

fn openai(text: &str, calls: &[(&str, Value)]) -> Frames {
    let chunk = |delta: Value| json!({"choices": [{"index": 0, "delta": delta, "finish_reason": null}]});
    let mut frames = vec![chunk(json!({"role": "assistant"}))];
    frames.extend(calls.first().map(|_| chunk(json!({"reasoning_content": "Let me think."}))));
    frames.extend(in_pieces(text).into_iter().map(|piece| chunk(json!({"content": piece}))));
    for (index, (name, arguments)) in calls.iter().enumerate() {
        let opening = json!({"index": index, "id": format!("call_{index}"), "type": "function", "function": {"name": name, "arguments": ""}});
        let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), String::from);
        let pieces = in_pieces(&arguments)
            .into_iter()
            .map(|piece| json!({"index": index, "function": {"arguments": piece}}));
        frames.extend([opening].into_iter().chain(pieces).map(|call| chunk(json!({"tool_calls": [call]}))));
    }
    let finish = json!({"choices": [{"index": 0, "delta": {}, "finish_reason": if calls.is_empty() { "stop" } else { "tool_calls" }}]});
    (
        frames,
        vec![
            finish,
            json!({"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}}),
            json!("[DONE]"),
        ],
    )
}

fn anthropic(text: &str, calls: &[(&str, Value)]) -> Frames {
    let thought = vec![
        json!({"type": "thinking_delta", "thinking": "Let me think."}),
        json!({"type": "signature_delta", "signature": SIGNATURE}),
    ];
    let words =
        in_pieces(text).into_iter().map(|piece| json!({"type": "text_delta", "text": piece})).collect();
    let mut blocks = vec![if calls.is_empty() {
        (json!({"type": "text", "text": ""}), words)
    } else {
        (json!({"type": "thinking", "thinking": ""}), thought)
    }];
    for (index, (name, arguments)) in calls.iter().enumerate() {
        let pieces = in_pieces(&arguments.to_string())
            .into_iter()
            .map(|piece| json!({"type": "input_json_delta", "partial_json": piece}));
        blocks.push((
            json!({"type": "tool_use", "id": format!("toolu_{index}"), "name": name, "input": {}}),
            pieces.collect(),
        ));
    }
    let mut frames = vec![
        json!({"type": "message_start", "message": {"id": "msg", "role": "assistant", "content": [], "usage": {"input_tokens": 10, "output_tokens": 0}}}),
    ];
    for (index, (block, deltas)) in blocks.into_iter().enumerate() {
        frames.extend([
            json!({"type": "content_block_start", "index": index, "content_block": block}),
            json!({"type": "ping"}),
        ]);
        frames.extend(
            deltas
                .into_iter()
                .map(|delta| json!({"type": "content_block_delta", "index": index, "delta": delta})),
        );
        frames.push(json!({"type": "content_block_stop", "index": index}));
    }
    let reason = if calls.is_empty() { "end_turn" } else { "tool_use" };
    (
        frames,
        vec![
            json!({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 5}}),
            json!({"type": "message_stop"}),
        ],
    )
}

/// Gemini sends each call whole.
fn gemini(text: &str, calls: &[(&str, Value)]) -> Frames {
    let thought = calls.first().map(|_| json!({"text": "Let me think.", "thought": true}));
    let calls = calls.iter().enumerate().map(|(index, (name, args))| match index {
        0 => json!({"functionCall": {"name": name, "args": args}, "thoughtSignature": SIGNATURE}),
        _ => json!({"functionCall": {"name": name, "args": args}}),
    });
    let parts = thought
        .into_iter()
        .chain(in_pieces(text).into_iter().map(|piece| json!({"text": piece})))
        .chain(calls);
    let usage = json!({"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15});
    let last = json!({"candidates": [{"content": {"role": "model", "parts": [{"text": ""}]}, "finishReason": "STOP"}], "usageMetadata": usage});
    (
        parts.map(|part| json!({"candidates": [{"content": {"role": "model", "parts": [part]}}]})).collect(),
        vec![last],
    )
}
