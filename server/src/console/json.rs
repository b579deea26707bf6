//! Payloads on a page. They are never parsed into numbers, so every digit is as it was logged.

use std::time::Duration;

use maud::{Html, html};
use similar::{ChangeTag, TextDiff};
use waypost_engine::Json;
use waypost_engine::text::escape;

use super::widgets::{marked, start_of};
use crate::api::input::Exact;
use crate::problem::Result;

/// Indenting and colouring can make a payload many times larger, so a larger one is shown as it is.
const MOST_ARRANGED: usize = 32 << 10;
const DIFF_PATIENCE: Duration = Duration::from_millis(50);

/// The pieces of compact JSON: strings, punctuation and literals.
fn tokens(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let (mut escaped, is_punctuation) = (false, |c| "{}[],:".contains(c));
        let closes = |c| {
            let closes = c == '"' && !escaped;
            escaped = c == '\\' && !escaped;
            closes
        };
        let length = match rest.chars().next()? {
            '"' => rest[1..].find(closes).map_or(rest.len(), |at| at + 2),
            first if is_punctuation(first) => 1,
            _ => rest.find(is_punctuation).unwrap_or(rest.len()),
        };
        let token;
        (token, rest) = rest.split_at(length);
        Some(token)
    })
}

/// Each piece with the white space that goes before it, and whether it is a key.
fn arranged(json: &str) -> Vec<(String, &str, bool)> {
    let (mut tokens, mut pieces, mut depth, mut last) = (tokens(json).peekable(), Vec::new(), 0_usize, "");
    while let Some(token) = tokens.next() {
        let (opened, closes) = (matches!(last, "{" | "["), matches!(token, "}" | "]"));
        depth = (depth + usize::from(opened)).saturating_sub(usize::from(closes));
        let space = match last {
            _ if opened != closes || last == "," => format!("\n{}", "  ".repeat(depth)),
            ":" => " ".into(),
            _ => String::new(),
        };
        pieces.push((space, token, tokens.peek() == Some(&":")));
        last = token;
    }
    pieces
}

/// The same value for a person to edit, with nothing invisible in it.
pub(super) fn editable(json: &Json) -> String {
    if json.as_str().len() > MOST_ARRANGED {
        return escape(json.as_str());
    }
    arranged(json.as_str()).into_iter().map(|(space, token, _)| space + &escape(token)).collect()
}

/// The whole value.
pub(super) fn exact(json: &Json) -> Html {
    html! {
        pre.json {
            @if json.as_str().len() > MOST_ARRANGED {
                bdo dir="ltr" { (escape(json.as_str())) }
            } @else {
                @for (space, token, is_key) in arranged(json.as_str()) {
                    (space)
                    @match token.chars().next() {
                        // Right-to-left letters would swap the groups of digits around them.
                        Some('"') if token.contains(|c: char| c.is_numeric()) => bdo.key[is_key].string[!is_key] dir="ltr" { (marked(token)) },
                        Some('"') => bdi.key[is_key].string[!is_key] dir="ltr" { (marked(token)) },
                        Some('{' | '}' | '[' | ']' | ',' | ':') => (token),
                        _ => span.literal { (token) },
                    }
                }
            }
        }
    }
}

/// The value, or its start if it is over `bytes`.
pub(super) fn brief(json: &Json, bytes: usize) -> Html {
    let size = json.as_str().len();
    html! {
        @if size <= bytes { (exact(json)) } @else {
            pre.json { (escape(&start_of(json.as_str(), bytes))) }
            small { "This is the start of " (super::widgets::number(size as u64)) " bytes. The API has them all." }
        }
    }
}

pub(super) fn diff(old: &Json, new: &Json) -> Html {
    let [old, new] = [old, new].map(|json| editable(json) + "\n");
    let diff = TextDiff::configure().timeout(DIFF_PATIENCE).diff_lines(&old, &new);
    html! {
        pre.json.diff {
            @for change in diff.iter_all_changes() {
                @let line = html! { bdo dir="ltr" { (change.value().trim_end_matches('\n')) } };
                @match change.tag() {
                    ChangeTag::Delete => del { "− " (line) },
                    ChangeTag::Insert => ins { "+ " (line) },
                    ChangeTag::Equal => span { "  " (line) },
                }
            }
        }
    }
}

/// JSON that a person typed.
pub(super) fn typed(what: &str, text: &str) -> Result<Exact> {
    Ok(Exact(Json::parse(text.trim_start_matches('\u{feff}')).map_err(|problem| problem.of(what))?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::Value;

    use super::*;

    fn values() -> impl Strategy<Value = Value> {
        let words = || "[a\\\\\"{}\\[\\],: \n\u{200b}\u{202e}\u{e0041}é<]{0,6}";
        let leaves =
            prop_oneof![Just(Value::Null), any::<u64>().prop_map(Value::from), words().prop_map(Value::from)];
        leaves.prop_recursive(4, 32, 4, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::btree_map(words(), inner, 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn what_is_offered_for_editing_is_the_same_value_with_nothing_hidden(value in values()) {
            let json = Json::encode(&value).unwrap();
            let text = editable(&json);
            prop_assert!(Json::parse(&text).unwrap().same_value(&json));
            prop_assert!(!text.chars().any(|c| c != '\n' && waypost_engine::text::is_invisible(c)));
            prop_assert_eq!(text.lines().count(), serde_json::to_string_pretty(&value).unwrap().lines().count());
        }
    }
}
