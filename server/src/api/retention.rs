//! Erasure and legal holds.

use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use waypost_engine::{Erased, Hold, Scope};

use super::input::{List, Nothing};
use super::route::{Call, Made, Reply};
use crate::problem::{Problem, Result};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NewErasure {
    /// A run or a subject.
    of: Scope,
    /// Why. This is kept for good.
    comment: Option<String>,
    #[serde(default)]
    dry_run: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NewHold {
    on: Scope,
    comment: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Why {
    comment: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct HoldId {
    id: u64,
}

pub(super) async fn erase(Call { caller, body, .. }: Call<Nothing, NewErasure>) -> Result<Reply<Erased>> {
    let NewErasure { of, comment, dry_run } = body;
    // A caller that hangs up must not leave a family half erased.
    let erasing = tokio::spawn(async move {
        comment
            .into_iter()
            .fold(caller.client.erase(of).dry_run(dry_run), |erase, comment| erase.comment(comment))
            .await
    });
    Ok(Reply(erasing.await.map_err(Problem::unavailable)??))
}

pub(super) async fn list_holds(call: Call) -> Result<Reply<List<Hold>>> {
    Ok(Reply(List { items: call.caller.client.holds().await?, next: None }))
}

pub(super) async fn place_hold(Call { caller, body, .. }: Call<Nothing, NewHold>) -> Result<Made<HoldId>> {
    Ok(Made(true, HoldId { id: caller.client.hold(&body.on, body.comment.as_deref()).await? }))
}

pub(super) async fn lift_hold(Call { caller, id, body, .. }: Call<Nothing, Why>) -> Result<Reply<HoldId>> {
    match id.parse() {
        Ok(id) if caller.client.lift_hold(id, body.comment.as_deref()).await? => Ok(Reply(HoldId { id })),
        _ => Err(Problem::new(StatusCode::CONFLICT, "refused", format_args!("no hold {id} is in force"))),
    }
}
