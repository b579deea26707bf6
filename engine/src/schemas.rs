//! The JSON Schemas of the types that are written by hand.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use crate::log::{Digest, Event, Key, RequestId};
use crate::{Json, Timestamp};

macro_rules! schemas {
    ($($name:ident: $schema:tt,)*) => {$(
        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

schemas! {
    Json: true,
    Timestamp: {"type": "string", "format": "date-time"},
    Key: {"type": "string", "description": "Names one call of a run, such as `transfer#1`."},
    RequestId: {"type": "string", "pattern": "^[0-9a-f]{20}$"},
    Digest: {"type": "string", "pattern": "^[0-9a-f]{64}$"},
    Event: {
        "type": "object",
        "description": "One entry of a run's log. It also has the fields of its kind.",
        "required": ["seq", "time", "kind", "payload", "header", "digest", "hash"],
        "properties": {
            "seq": {"type": "integer"},
            "time": {"type": "string", "format": "date-time"},
            "kind": {"type": "string"},
            "payload": true,
            "header": {"type": "string"},
            "digest": {"type": ["string", "null"]},
            "hash": {"type": "string"},
        },
    },
}
