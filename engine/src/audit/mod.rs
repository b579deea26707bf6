//! Evidence for someone who does not trust the database: seals, verification, bundles and search.

mod anchor;
mod bundle;
mod derived;
mod evidence;
mod export;
mod keys;
mod offline;
mod run;
mod seal;
mod tree;
mod verify;

pub use evidence::{Evidence, EvidenceCursor, EvidenceFilter, EvidencePage};
pub use export::Export;
pub(crate) use keys::key_lines;
pub use keys::{Checkpoint, KeyError, PublicKey, SealKey};
pub use offline::verify_bundle;
pub(crate) use run::Examined;
pub use seal::Sealer;
use serde::Serialize;
pub use verify::Verify;

use crate::text::count;

/// So that memory is bounded however much is wrong.
const MOST_PROBLEMS: usize = 1000;

/// What `verify` found.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct Verification {
    /// Whether there are no problems. See `unproved` for what that does not show.
    pub ok: bool,
    /// How many runs were checked.
    pub runs: u64,
    /// How many events are sound.
    pub events: u64,
    /// How many of those a checkpoint covers.
    pub sealed: u64,
    /// How many of the runs have been erased.
    pub erased: u64,
    /// How many have been pruned.
    pub pruned: u64,
    /// The first problem of each run that has one, for up to 1,000.
    pub problems: Vec<Flaw>,
    /// What it could not prove.
    pub unproved: Vec<String>,
}

/// What is wrong with a run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct Flaw {
    /// The run's id, or in brackets what else it is about.
    pub id: String,
    /// The problem, which names the first bad event.
    pub problem: String,
}

/// What a verification takes on trust, having got it from outside the database.
#[derive(Debug, Clone)]
pub struct Anchor {
    /// The key that must have signed the checkpoints.
    pub key: PublicKey,
    /// A checkpoint that the log must continue.
    pub checkpoint: Option<Checkpoint>,
}

/// The findings so far.
#[derive(Default)]
struct Tally {
    runs: u64,
    events: u64,
    sealed: u64,
    erased: u64,
    pruned: u64,
    /// The runs whose payloads could not be read.
    locked: u64,
    unread: u64,
    problems: Vec<Flaw>,
    unlisted: u64,
    unproved: Vec<String>,
}

impl Tally {
    fn flaw(&mut self, id: &str, problem: impl ToString) {
        if self.problems.len() < MOST_PROBLEMS {
            self.problems.push(Flaw { id: id.into(), problem: problem.to_string() });
        } else {
            self.unlisted += 1;
        }
    }

    fn count(&mut self, run: &Examined) {
        self.runs += 1;
        self.events += run.events;
        self.unread += run.unread;
        self.locked += u64::from(run.locked);
        self.erased += u64::from(run.removed == Some(crate::Removal::Erased));
        self.pruned += u64::from(run.removed == Some(crate::Removal::Pruned));
    }

    fn finish(self) -> Verification {
        let Self { runs, events, sealed, erased, pruned, locked, unread, problems, unlisted, mut unproved } =
            self;
        let gaps = [
            (
                locked,
                "run",
                "had encrypted payloads and no key was given, so their digests were checked and their content was not",
            ),
            (
                unread,
                "message",
                "had not been read into a log, so no hash covers who sent them or what they say",
            ),
            (erased, "run", "had payloads erased, as logged, so those were not checked"),
            (pruned, "run", "had been pruned, as logged, so only their archives can prove their history"),
            (unlisted, "more problem", "went unlisted"),
        ];
        unproved.extend(
            gaps.into_iter()
                .filter(|gap| gap.0 > 0)
                .map(|(number, noun, words)| format!("{} {words}", count(number, noun))),
        );
        Verification { ok: problems.is_empty(), runs, events, sealed, erased, pruned, problems, unproved }
    }
}
