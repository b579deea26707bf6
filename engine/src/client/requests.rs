//! Listing open approval requests.

use std::sync::Arc;

use futures::Stream;
use serde::Serialize;

use super::{Client, ClientError, Page, unreadable};
use crate::log::{LogError, Proposal, RequestId};
use crate::store::{Audience, Part, RequestFilter, RequestRow, Standing};
use crate::{Json, Timestamp};

const REQUESTS_PER_PAGE: usize = 50;

/// An open approval request.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct Request {
    /// What to pass to [`Client::decide`].
    pub id: RequestId,
    /// The run's id.
    pub run: Arc<str>,
    /// The key of the action that it holds back.
    pub action: String,
    /// A line that says what it is.
    pub title: Option<String>,
    /// The exact input that will run.
    pub input: Json,
    /// The input that the code asked for, if an approver has modified it.
    pub replaces: Option<Json>,
    /// Anything else that the approver should see.
    pub details: Option<Json>,
    /// Why it is being asked again, if it is.
    pub note: Option<String>,
    /// When it was made.
    pub created: Timestamp,
    /// How far it has got.
    #[serde(flatten)]
    pub standing: Standing,
}

impl Client {
    /// The open requests, oldest first, of one run or of all.
    pub fn approvals(
        &self,
        run: Option<&str>,
    ) -> impl Stream<Item = Result<Request, ClientError>> + Send + use<'_> {
        self.requests(run, false)
    }

    /// As [`approvals`](Self::approvals), but only those that this client's actor can approve now.
    pub fn my_approvals(
        &self,
        run: Option<&str>,
    ) -> impl Stream<Item = Result<Request, ClientError>> + Send + use<'_> {
        self.requests(run, true)
    }

    fn requests(
        &self,
        run: Option<&str>,
        mine: bool,
    ) -> impl Stream<Item = Result<Request, ClientError>> + Send + use<'_> {
        let run = run.map(String::from);
        Page::all(move |cursor| {
            let run = run.clone();
            async move { self.approvals_page(run.as_deref(), mine, cursor, REQUESTS_PER_PAGE).await }
        })
    }

    /// One page of [`approvals`](Self::approvals) or, if `mine`, of [`my_approvals`](Self::my_approvals).
    #[doc(hidden)]
    pub async fn approvals_page(
        &self,
        run: Option<&str>,
        mine: bool,
        cursor: Option<i64>,
        limit: usize,
    ) -> Result<Page<Request>, ClientError> {
        if let Some(run) = run {
            self.load(run, Part::ROW).await?;
        }
        let audience = if mine { Some(Audience::of(&self.actor().await?)) } else { None };
        let filter = RequestFilter {
            run: run.map(String::from),
            audience,
            after: cursor.unwrap_or(0),
            limit: limit.saturating_add(1),
        };
        let mut rows = self.store().requests(&filter).await?;
        let more = rows.drain(limit.min(rows.len())..).count() > 0;
        let next = rows.last().filter(|_| more).map(|last| last.position);
        Ok(Page { items: rows.into_iter().map(Request::read).collect::<Result<_, _>>()?, next })
    }

    /// The id of the run that made a request, whether or not it is still open.
    #[doc(hidden)]
    pub async fn requester(&self, request: &str) -> Result<Arc<str>, ClientError> {
        let unknown = || ClientError::UnknownRequest { request: request.into() };
        let found = self.store().requester(request.parse().map_err(|_| unknown())?).await?;
        Ok(found.ok_or_else(unknown)?.0)
    }
}

impl Request {
    fn read(RequestRow { run, created, request, standing, .. }: RequestRow) -> Result<Self, ClientError> {
        if request.payload.first() == Some(&crate::log::CIPHERTEXT) {
            return Err(ClientError::Locked { id: run });
        }
        let read = serde_json::from_slice(&request.payload)
            .and_then(|proposal| Ok((proposal, serde_json::from_str(&standing)?)));
        let (Proposal { input, title, details, note, replaces, .. }, standing) =
            read.map_err(|_| LogError::UndecodableRequest { id: request.id }).map_err(unreadable(&run))?;
        Ok(Self {
            id: request.id,
            run,
            action: request.action,
            title,
            input,
            replaces,
            details,
            note,
            created,
            standing,
        })
    }
}
