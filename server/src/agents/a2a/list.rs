//! Listing a caller's tasks. The protocol wants them counted and in the order of their last change,
//! so this reads the row of each, and keeps only a page.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;

use a2a::{A2AError, ListTasksRequest, ListTasksResponse, TaskState};
use futures::{StreamExt, TryStreamExt, stream};
use waypost_engine::RunFilter;

use super::task::{Reading, final_state, trimmed};
use super::{Result, refusal};
use crate::agents::{Desk, digest};

const READS_AT_ONCE: usize = 8;

/// What tasks are found by. A label outlives erasure, so it does not hold the client's own words.
pub(super) fn labels(context: Option<&str>) -> Vec<(String, String)> {
    let context = context.map(|id| ("a2a_context".into(), digest(&[id])));
    [("protocol".into(), "a2a".into())].into_iter().chain(context).collect()
}

pub(super) async fn list(
    desk @ Desk { caller, .. }: &Desk,
    request: ListTasksRequest,
) -> Result<ListTasksResponse> {
    let page_size = Some(request.page_size.unwrap_or(50)).filter(|size| (1..=100).contains(size));
    let page_size = page_size.ok_or_else(|| A2AError::invalid_params("`pageSize` must be from 1 to 100"))?;
    let place = |token: &str| {
        token.split_once('.').and_then(|(time, id)| Some((time.parse::<i64>().ok()?, Arc::<str>::from(id))))
    };
    let bad_token = || A2AError::invalid_params("`pageToken` must be the `nextPageToken` of a page");
    let before = request
        .page_token
        .filter(|token| !token.is_empty())
        .map(|token| place(&token).ok_or_else(bad_token))
        .transpose()?;
    let wanted = request.status.filter(|state| *state != TaskState::Unspecified);
    let filter = RunFilter {
        labels: labels(request.context_id.as_deref().filter(|id| !id.is_empty())),
        open: wanted.as_ref().is_some_and(|state| !state.is_terminal()),
        ..desk.own_runs()
    };

    let (mut runs, mut page, mut total_size, mut more) =
        (pin!(caller.client.runs(filter)), BTreeSet::new(), 0, false);
    while let Some(run) = runs.try_next().await.map_err(refusal)? {
        let is_wanted = match &wanted {
            _ if run.removed.is_some()
                || request
                    .status_timestamp_after
                    .is_some_and(|after| after.timestamp_micros() > run.updated.0 * 1000) =>
            {
                false
            }
            None => true,
            Some(state) if state.is_terminal() => final_state(run.status).as_ref() == Some(state),
            Some(state) => Reading::now(caller, &run.id, false).await?.task.status.state == *state,
        };
        total_size += i32::from(is_wanted);
        page.extend(
            Some((run.updated.0, run.id))
                .filter(|place| is_wanted && before.as_ref().is_none_or(|before| place < before)),
        );
        more |= page.len() > page_size as usize && page.pop_first().is_some();
    }

    let next_page_token =
        page.first().filter(|_| more).map(|(time, id)| format!("{time}.{id}")).unwrap_or_default();
    let (with_artifacts, history) = (request.include_artifacts == Some(true), request.history_length);
    let read = |(_, id): (i64, Arc<str>)| async move {
        let mut task = Reading::now(caller, &id, with_artifacts || history != Some(0)).await?.task;
        task.artifacts.take_if(|_| !with_artifacts);
        Ok::<_, A2AError>(trimmed(task, history))
    };
    let tasks = stream::iter(page.into_iter().rev()).map(read).buffered(READS_AT_ONCE).try_collect().await?;
    Ok(ListTasksResponse { tasks, next_page_token, page_size, total_size })
}
