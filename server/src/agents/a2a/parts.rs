//! Reading and writing the parts of messages.
//!
//! A data part is a protobuf value, in which every number is a double. So whole numbers are made
//! whole again, and one too large to be exact goes as text.

use a2a::{A2AError, Part, PartContent, error_code};
use serde::Deserialize;
use serde_json::{Value, json};
use waypost_engine::{Decision, Json};

use super::Result;
use crate::access::Shown;
use crate::api::approvals::NewDecision;
use crate::api::input::Exact;

pub(super) const MODES: [&str; 2] = ["text/plain", "application/json"];
const EXACT_BELOW: f64 = (1_u64 << 53) as f64;

/// Returns false if a number may have lost digits.
fn mend_numbers(value: &mut Value) -> bool {
    match value {
        Value::Number(number) => {
            let double = number.as_f64().unwrap_or(f64::MAX);
            if double.fract() == 0.0 {
                *number = (double as i64).into();
            }
            double.abs() < EXACT_BELOW
        }
        Value::Array(items) => items.iter_mut().all(mend_numbers),
        Value::Object(fields) => fields.values_mut().all(mend_numbers),
        _ => true,
    }
}

fn exact(data: &Value) -> Result<Value> {
    let (mut data, advice) = (
        data.clone(),
        "a data part cannot hold a number from 2^53 up exactly: send it as text, or in `inputJson`",
    );
    mend_numbers(&mut data).then_some(data).ok_or_else(|| A2AError::invalid_params(advice))
}

pub(super) fn part(json: &Json) -> Part {
    match json.decode() {
        Ok(Value::String(text)) => Part::text(text),
        Ok(data) if exact(&data).is_ok() => Part::data(data),
        _ => Part::text(json.as_str()).with_media_type(MODES[1]),
    }
}

/// The words of a message, with its data as JSON.
pub(super) fn words(parts: &[Part]) -> Result<String> {
    let read = |part: &Part| {
        let media_type = part.media_type.as_deref().and_then(|given| given.split(';').next()).map(str::trim);
        match &part.content {
            _ if media_type
                .is_some_and(|given| !MODES.iter().any(|mode| mode.eq_ignore_ascii_case(given))) =>
            {
                None
            }
            PartContent::Text(text) => Some(Ok(text.clone())),
            PartContent::Data(data) => Some(exact(data).map(|data| data.to_string())),
            PartContent::Raw(_) | PartContent::Url(_) => None,
        }
    };
    let unsupported = || {
        A2AError::new(
            error_code::CONTENT_TYPE_NOT_SUPPORTED,
            "a part must be text or data, of text/plain or application/json",
        )
    };
    Ok(parts.iter().map(|part| read(part).ok_or_else(unsupported)?).collect::<Result<Vec<_>>>()?.join("\n"))
}

/// A request, in words and as data.
pub(super) fn request(Shown { request, mine }: &Shown) -> [Part; 2] {
    let (id, title, awaits) =
        (request.id, request.title.as_ref().unwrap_or(&request.action), request.standing.awaits());
    let advice = if *mine {
        format!("Answer `approve {id}` or `reject {id}`.")
    } else {
        format!("Request {id} awaits {awaits}.")
    };
    let mut data = json!({"request": id, "title": title, "inputJson": request.input.as_str(), "awaits": awaits, "decidable": mine});
    for (name, json) in [("input", Some(&request.input)), ("details", request.details.as_ref())] {
        json.and_then(|json| exact(&json!(json)).ok()).into_iter().for_each(|value| data[name] = value);
    }
    request.standing.expires_at.iter().for_each(|time| data["expiresAt"] = json!(time));
    [Part::text(format!("{title}\n{}\n{advice}\n", request.input)), Part::data(data)]
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Answer {
    request: String,
    decision: Decision,
    input: Option<Value>,
    input_json: Option<String>,
    comment: Option<String>,
}

/// The decisions in a message. Each names its request, so that none can approve what its sender has not seen.
pub(super) fn decisions(parts: &[Part]) -> Result<Vec<(String, NewDecision)>> {
    let invalid = |why: String| A2AError::invalid_params(format!("in a decision, {why}"));
    let read = |part: &Part| match &part.content {
        PartContent::Data(data) if data.get("decision").is_some() => Some(exact(data).and_then(|data| {
            let Answer { request, decision, input, input_json, comment } =
                Answer::deserialize(data).map_err(|error| invalid(error.to_string()))?;
            if input.is_some() && input_json.is_some() {
                return Err(invalid("`input` and `inputJson` cannot both be given".into()));
            }
            let input = input_json
                .or(input.map(|input| input.to_string()))
                .map(|text| Json::parse(&text))
                .transpose();
            let input = input.map_err(|problem| invalid(problem.of("the input").to_string()))?.map(Exact);
            Ok((request, NewDecision { decision, input, comment }))
        })),
        PartContent::Text(text) => {
            let (decision, request) = text.trim().trim_matches('`').split_once(' ')?;
            let decision = decision.to_lowercase().parse().ok()?;
            request.parse::<waypost_engine::log::RequestId>().ok()?;
            Some(Ok((request.into(), NewDecision { decision, input: None, comment: None })))
        }
        _ => None,
    };
    parts.iter().filter_map(read).collect()
}
