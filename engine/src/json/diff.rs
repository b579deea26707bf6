//! Comparing payloads by value. It works on raw text because `serde_json::Value` rounds large
//! numbers, and because its key order depends on which features other crates turn on.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::value::RawValue;

use super::Json;

const CHANGES_SHOWN: usize = 10;
const VALUE_BYTES_SHOWN: usize = 80;

enum Shape<'a> {
    Object(BTreeMap<String, &'a RawValue>),
    Array(Vec<&'a RawValue>),
    String(String),
    Other(&'a str),
}

impl<'a> Shape<'a> {
    fn of(text: &'a str) -> Self {
        match text.as_bytes().first() {
            Some(b'{') => serde_json::from_str(text).map(Self::Object),
            Some(b'[') => serde_json::from_str(text).map(Self::Array),
            Some(b'"') => serde_json::from_str(text).map(Self::String),
            _ => Ok(Self::Other(text)),
        }
        .unwrap_or(Self::Other(text))
    }
}

impl Json {
    /// Whether the two differ in nothing but key order and the spelling of escapes.
    pub fn same_value(&self, other: &Self) -> bool {
        self == other || self.canonical() == other.canonical()
    }

    /// Text that is equal exactly when the values are the same.
    pub(crate) fn canonical(&self) -> String {
        let mut text = String::with_capacity(self.as_str().len());
        write_canonical(self.as_str(), &mut text);
        text
    }

    /// The first fields in which `now` differs from this value.
    pub fn diff(&self, now: &Self) -> String {
        self.diff_outside(now, &[])
    }

    /// As [`diff`](Self::diff), leaving out these dotted fields and all that is inside them.
    pub(crate) fn diff_outside(&self, now: &Self, fields: &[String]) -> String {
        let fields: Vec<Vec<&str>> = fields.iter().map(|field| field.split('.').collect()).collect();
        let mut changes = Vec::new();
        compare(
            "",
            Some(self.as_str()),
            Some(now.as_str()),
            &fields.iter().map(Vec::as_slice).collect::<Vec<_>>(),
            &mut changes,
        );
        changes.join("; ")
    }
}

fn write_canonical(text: &str, out: &mut String) {
    match Shape::of(text) {
        Shape::Object(fields) => {
            out.push('{');
            for (name, value) in fields {
                write_string(&name, out);
                write_canonical(value.get(), out);
            }
            out.push('}');
        }
        Shape::Array(items) => {
            out.push('[');
            items.iter().for_each(|item| write_canonical(item.get(), out));
            out.push(']');
        }
        Shape::String(string) => write_string(&string, out),
        Shape::Other(literal) => out.extend([literal, ","]),
    }
}

fn write_string(string: &str, out: &mut String) {
    out.extend(["\"", &string.len().to_string(), ":", string]);
}

fn compare(path: &str, was: Option<&str>, now: Option<&str>, free: &[&[&str]], changes: &mut Vec<String>) {
    if was == now || free.iter().any(|field| field.is_empty()) || changes.len() == CHANGES_SHOWN {
        return;
    }
    match (was.map(Shape::of), now.map(Shape::of)) {
        (Some(Shape::Object(was)), Some(Shape::Object(now))) => {
            for name in was.keys().chain(now.keys()).collect::<BTreeSet<_>>() {
                let [was, now] = [&was, &now].map(|fields| fields.get(name).map(|value| value.get()));
                let free: Vec<_> =
                    free.iter().filter_map(|field| field.strip_prefix(&[name.as_str()])).collect();
                compare(&format!("{path}.{name}"), was, now, &free, changes);
            }
        }
        (Some(Shape::Array(was)), Some(Shape::Array(now))) => {
            for at in 0..was.len().max(now.len()) {
                let [was, now] = [&was, &now].map(|items| items.get(at).map(|value| value.get()));
                compare(&format!("{path}[{at}]"), was, now, &[], changes);
            }
        }
        (Some(Shape::String(was)), Some(Shape::String(now))) if was == now => {}
        _ => {
            let path = if path.is_empty() { "the value" } else { path };
            changes.push(format!("{path} was {}, is now {}", brief(was), brief(now)));
        }
    }
}

fn brief(value: Option<&str>) -> String {
    match value {
        None => "absent".into(),
        Some(text) if text.len() <= VALUE_BYTES_SHOWN => text.into(),
        Some(text) => format!("{}…", &text[..text.floor_char_boundary(VALUE_BYTES_SHOWN)]),
    }
}
