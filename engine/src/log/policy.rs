//! Who must approve, as a request's header records it.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Actor;

/// The rules of one request. They stand for its whole life, whatever later code says.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// Who approves, in order. With none, the approval is plain.
    pub stages: Vec<Stage>,
    /// The person on whose behalf the run asks, who cannot approve.
    pub requested_by: Option<Arc<str>>,
    /// Whether the starter and `requested_by` can approve after all.
    pub self_approval: bool,
    /// The fields that `modify` may change. Unset, that is all if the approval is plain, and otherwise none.
    pub modifiable: Option<Vec<String>>,
    /// How long the request stays open.
    pub expires_in_ms: Option<u64>,
    /// How often a stage is reminded.
    pub remind_every_ms: Option<u64>,
    /// How long after it is granted an attempt may begin.
    pub valid_for_ms: Option<u64>,
}

/// One stage of a [`Policy`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stage {
    /// Who may approve.
    pub approvers: Approvers,
    /// How many different people must.
    pub quorum: u32,
    /// How many milliseconds into the stage others may approve too, and who they are.
    pub escalation: Option<(u64, Approvers)>,
}

/// The people that a stage names. A `&str` converts to a role.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Approvers {
    /// Any authenticated person.
    Anyone,
    /// Those whose token has this role.
    Role(Arc<str>),
    /// These, by name.
    People(Vec<Arc<str>>),
}

impl Approvers {
    /// These people, by the names on their tokens.
    pub fn people<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> Self {
        Self::People(names.into_iter().map(|name| name.as_ref().into()).collect())
    }

    /// Whether `actor` is among them.
    pub fn include(&self, actor: &Actor) -> bool {
        match self {
            Self::Anyone => true,
            Self::Role(role) => actor.roles.contains(role),
            Self::People(names) => names.iter().any(|name| actor.is(name)),
        }
    }
}

impl From<&str> for Approvers {
    fn from(role: &str) -> Self {
        Self::Role(role.into())
    }
}

impl fmt::Display for Approvers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Anyone => f.write_str("any authenticated person"),
            Self::Role(role) => write!(f, "the role {role}"),
            Self::People(names) => f.write_str(&names.join(", ")),
        }
    }
}

impl Stage {
    /// Its approvers, and those that it escalates to.
    pub(crate) fn everyone(&self) -> impl Iterator<Item = &Approvers> {
        [&self.approvers].into_iter().chain(self.escalation.as_ref().map(|(_, to)| to))
    }

    /// The folded names of those who could approve it, besides these. Unset if anyone may yet be given a role.
    pub(crate) fn people_besides(&self, barred: &[Arc<str>]) -> Option<BTreeSet<String>> {
        let mut people = BTreeSet::new();
        for approvers in self.everyone() {
            let Approvers::People(names) = approvers else { return None };
            people.extend(names.iter().map(|name| Actor::fold(name)));
        }
        for name in barred {
            people.remove(&Actor::fold(name));
        }
        Some(people)
    }

    pub(crate) fn can_be_met_without(&self, barred: &[Arc<str>]) -> bool {
        self.people_besides(barred).is_none_or(|people| people.len() >= self.quorum as usize)
    }
}

impl Policy {
    /// The names that cannot approve, whatever their roles.
    pub(crate) fn barred<'a>(&'a self, starters: &'a [Actor]) -> impl Iterator<Item = &'a Arc<str>> {
        starters
            .iter()
            .map(|starter| &starter.name)
            .filter(|_| self.is_strict())
            .chain(&self.requested_by)
            .filter(|_| !self.self_approval)
    }

    /// Whether it names roles, people or a quorum.
    pub(crate) fn is_strict(&self) -> bool {
        !self.stages.is_empty()
    }

    pub(crate) fn allows_modify(&self) -> bool {
        self.modifiable.as_ref().map_or(!self.is_strict(), |fields| !fields.is_empty())
    }
}
