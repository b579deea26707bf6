//! Checking what is stored.

use axum::http::header;
use axum::response::{IntoResponse, Response};
use schemars::{JsonSchema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use waypost_engine::log::Event;
use waypost_engine::text::{period_end, period_start};
use waypost_engine::{Evidence, EvidenceFilter, EvidencePage, Rehearsal, Verification};

use super::input::{self, List};
use super::route::{Answer, Call, Reply};
use super::runs::PageQuery;
use crate::access::Caller;
use crate::problem::{Problem, Result};

const JSON_LINES: &str = "application/x-ndjson";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct EvidenceQuery {
    /// `decision`, `ruling`, `signal`, `cancel`, `pause`, `resume`, `evidence`, `evidence.NAME`, or a kind of event.
    pub kind: Option<String>,
    /// Only what this name did.
    pub actor: Option<String>,
    pub workflow: Option<String>,
    /// A day in UTC, an RFC 3339 time, or how long ago.
    pub since: Option<String>,
    /// The same. A day is included.
    pub until: Option<String>,
    /// The `next` of the page before, which may have been empty.
    pub cursor: Option<String>,
    /// From 1 to 1000. The default is 100.
    pub limit: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Latest {
    /// How many leaves it covers.
    size: u64,
    /// The signed note, or null if nothing is sealed.
    checkpoint: Option<String>,
}

pub(super) struct Bundle(Vec<u8>);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct CheckQuery {
    /// Only runs of this workflow.
    workflow: Option<String>,
}

pub(super) async fn check(Call { caller, query, .. }: Call<CheckQuery>) -> Result<Reply<Rehearsal>> {
    Ok(Reply(caller.client.check(caller.app.workflows.clone(), query.workflow.as_deref()).await?))
}

pub(super) async fn verify_run(Call { caller, id, .. }: Call) -> Result<Reply<Verification>> {
    Ok(Reply(caller.client.verify(Some(&id)).await?))
}

pub(super) async fn verify_all(call: Call) -> Result<Reply<Verification>> {
    Ok(Reply(call.caller.client.verify(None).await?))
}

pub(super) async fn admin_log(Call { caller, query, .. }: Call<PageQuery>) -> Result<Reply<List<Event>>> {
    Ok(Reply(List::of_events(caller.client.admin_log().await?, query.range()?)))
}

impl EvidenceQuery {
    pub async fn search(self, caller: &Caller) -> Result<EvidencePage> {
        let Self { kind, actor, workflow, since, until, cursor, limit } = self;
        let (since, until) =
            (since.as_deref().map(period_start).transpose()?, until.as_deref().map(period_end).transpose()?);
        let cursor = cursor
            .map(|cursor| cursor.parse())
            .transpose()
            .map_err(|_| Problem::malformed("the cursor must be the `next` of a page"))?;
        Ok(caller
            .client
            .evidence(
                &EvidenceFilter { kind, actor, workflow, since, until },
                cursor,
                input::page_size(limit)?,
            )
            .await?)
    }
}

pub(super) async fn evidence(
    Call { caller, query, .. }: Call<EvidenceQuery>,
) -> Result<Reply<List<Evidence>>> {
    let EvidencePage { items, next } = query.search(&caller).await?;
    Ok(Reply(List { items, next: next.map(|cursor| cursor.to_string()) }))
}

pub(super) async fn checkpoint(call: Call) -> Result<Reply<Latest>> {
    let (size, checkpoint) =
        call.caller.client.sealing().await?.map(|sealing| (sealing.size, sealing.note)).unwrap_or_default();
    Ok(Reply(Latest { size, checkpoint }))
}

pub(super) async fn bundle(Call { caller, id, .. }: Call) -> Result<Bundle> {
    let mut export = caller.client.export(None).await?;
    export.add(&id).await?;
    Ok(Bundle(export.finish()))
}

impl IntoResponse for Bundle {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, JSON_LINES)], self.0).into_response()
    }
}

impl Answer for Bundle {
    fn document(_: &mut SchemaGenerator) -> Value {
        json!({"200": {"description": "A bundle, for `waypost verify --bundle`.", "content": {JSON_LINES: {}}}})
    }
}
