//! Choosing runs.

use super::{Audience, Removal, RunRow, tags};
use crate::log::Actor;
use crate::{Reason, Status, Timestamp};

/// Which runs to list. The default is all.
#[derive(Debug, Clone, Default)]
pub struct RunFilter {
    /// Only those with this status.
    pub status: Option<Status>,
    /// Only those with this reason.
    pub reason: Option<Reason>,
    /// Only those of this workflow.
    pub workflow: Option<String>,
    /// Only those that have not ended.
    pub open: bool,
    /// Only those that [call for a repair](Reason::NEEDING_ATTENTION).
    pub needs_attention: bool,
    /// Only those that this person or service started, with a credential.
    pub starter: Option<String>,
    /// Only those that they started, or that have had a request which could be put to them.
    pub involving: Option<Actor>,
    /// Only those that have this subject.
    pub subject: Option<String>,
    /// Only those that have each of these labels.
    pub labels: Vec<(String, String)>,
    /// Only those of this queue.
    pub queue: Option<String>,
    /// Only those that had not ended by then.
    pub since: Option<Timestamp>,
    /// Only those that were started before then.
    pub until: Option<Timestamp>,
    /// Only those that have not been pruned.
    pub unpruned: bool,
    #[doc(hidden)]
    pub tagged: Vec<String>,
}

impl RunFilter {
    /// For a store: the tags of which a run must have all.
    #[doc(hidden)]
    pub fn all_tags(&self) -> Vec<String> {
        let subject = self.subject.as_deref().map(|subject| tags::subject(tags::subject_digest(subject)));
        let labels = self.labels.iter().map(|(name, value)| tags::label(name, value));
        let rest = [self.starter.as_deref().map(tags::starter), self.queue.as_deref().map(tags::queue)];
        self.tagged.iter().cloned().chain(subject).chain(labels).chain(rest.into_iter().flatten()).collect()
    }

    /// For a store: the tags of which a run must have one, if there are any.
    #[doc(hidden)]
    pub fn any_tags(&self) -> Vec<String> {
        self.involving.iter().flat_map(|actor| Audience::of(actor).groups).collect()
    }

    pub(super) fn matches(&self, row: &RunRow, tags: &[String]) -> bool {
        self.status.is_none_or(|status| status == row.status)
            && self.reason.is_none_or(|reason| Some(reason) == row.reason)
            && self.workflow.as_deref().is_none_or(|name| *name == *row.workflow)
            && !(self.open && row.status.is_final())
            && (!self.needs_attention
                || row.reason.is_some_and(|reason| Reason::NEEDING_ATTENTION.contains(&reason)))
            && self.since.is_none_or(|since| row.updated >= since || !row.status.is_final())
            && self.until.is_none_or(|until| row.created < until)
            && !(self.unpruned && row.removed == Some(Removal::Pruned))
            && self.all_tags().iter().all(|tag| tags.contains(tag))
            && (self.involving.is_none() || self.any_tags().iter().any(|tag| tags.contains(tag)))
    }
}
