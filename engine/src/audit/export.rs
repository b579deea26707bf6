//! Writing runs as a bundle, with their proofs.

use std::sync::Arc;

use serde::Serialize;

use super::bundle::{EventLine, Extension, Line, to_hex};
use super::tree::{Hashes, Head};
use super::verify::leaves_of;
use super::{Checkpoint, Examined};
use crate::client::unreadable;
use crate::log::{Chain, FORMAT};
use crate::machine::State;
use crate::store::{LeafRow, Letter, Loaded, Part};
use crate::{Client, ClientError};

/// A bundle that is being written. Put [`take`](Self::take) in a file as often as suits, and end with
/// [`finish`](Self::finish).
pub struct Export<'client> {
    client: &'client Client,
    checkpoint: Option<Checkpoint>,
    text: Vec<u8>,
    runs: u64,
    unsealed: Vec<Arc<str>>,
    cut: Vec<Arc<str>>,
    withheld: Vec<Arc<str>>,
}

impl Client {
    /// Begins a bundle, under the latest checkpoint if there is one. Given an `earlier` checkpoint,
    /// as an auditor may hold, it also has the proof that the latest continues that.
    pub async fn export(&self, earlier: Option<&Checkpoint>) -> Result<Export<'_>, ClientError> {
        let vault = self.store().vault()?;
        let checkpoint = vault.sealing().await?.map(|sealing| sealing.checkpoint()).transpose()?.flatten();
        let extends = match (earlier, &checkpoint) {
            (None, _) => None,
            (Some(earlier), Some(latest)) if latest.follows(earlier, vault).await? => {
                let proof =
                    Hashes::default().with(vault, |hashes| hashes.consistency(earlier, latest)).await?;
                Some(Extension { size: earlier.size(), proof: to_hex(proof) })
            }
            _ => {
                return Err(ClientError::SealRefused {
                    why: "the database does not continue that checkpoint".into(),
                });
            }
        };
        let mut export = Export {
            client: self,
            checkpoint,
            text: Vec::new(),
            runs: 0,
            unsealed: Vec::new(),
            cut: Vec::new(),
            withheld: Vec::new(),
        };
        export.write(&Line::Bundle {
            format: FORMAT,
            checkpoint: export.checkpoint.as_ref().map(ToString::to_string),
            extends,
        });
        Ok(export)
    }
}

impl Export<'_> {
    /// Adds a run. An open one is given as far as it is sealed, if it is.
    pub async fn add(&mut self, id: &str) -> Result<(), ClientError> {
        self.add_all(&[self.client.load(id, Part::ALL).await?]).await
    }

    /// The runs whose last events in the bundle no checkpoint covers.
    pub fn unsealed(&self) -> &[Arc<str>] {
        &self.unsealed
    }

    /// The open runs that have events after their seals, which the bundle leaves out.
    pub fn cut_short(&self) -> &[Arc<str>] {
        &self.cut
    }

    /// The runs whose payloads are encrypted under a key that was not given, which the bundle leaves out.
    pub fn withheld(&self) -> &[Arc<str>] {
        &self.withheld
    }

    /// The text since this was last called.
    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.text)
    }

    /// The rest of the text.
    pub fn finish(mut self) -> Vec<u8> {
        self.write(&Line::End { runs: self.runs });
        self.text
    }

    /// For each run, whether it matches its seals and they cover all of it. With no checkpoint, all do.
    pub(crate) async fn are_sealed(
        &self,
        runs: &[(Loaded, Examined)],
    ) -> Result<Vec<Result<bool, String>>, ClientError> {
        let size = self.checkpoint.as_ref().map(Checkpoint::size);
        let leaves =
            leaves_of(self.client, &Vec::from_iter(runs.iter().map(|(run, _)| run.row.key)), size).await?;
        let is_sealed = |(run, examined): &(Loaded, Examined)| {
            let sealed = super::verify::sealed_events(
                examined,
                &run.row.id,
                leaves.get(&run.row.key).map_or(&[], Vec::as_slice),
            )?;
            Ok(size.is_none() || sealed == examined.events)
        };
        Ok(runs.iter().map(is_sealed).collect())
    }

    pub(crate) async fn add_all(&mut self, runs: &[Loaded]) -> Result<(), ClientError> {
        let keys: Vec<_> = runs.iter().map(|run| run.row.key).collect();
        let leaves = leaves_of(self.client, &keys, self.checkpoint.as_ref().map(Checkpoint::size)).await?;
        let mut seals = Vec::new();
        for run in runs {
            seals.push(self.events_of(run, leaves.get(&run.row.key).map_or(&[], Vec::as_slice))?);
        }
        let prove = |hashes: &Hashes, leaf: &LeafRow| {
            self.checkpoint.as_ref().map(|checkpoint| hashes.inclusion(leaf.position, checkpoint))
        };
        let prove_all = |hashes: &Hashes| -> Vec<Vec<_>> {
            seals
                .iter()
                .map(|(_, leaves)| {
                    leaves.iter().map(|(leaf, _)| prove(hashes, leaf).unwrap_or_default()).collect()
                })
                .collect()
        };
        let proofs = Hashes::default().with(self.client.store().vault()?, prove_all).await?;
        for ((text, leaves), proofs) in seals.into_iter().zip(proofs) {
            self.text.extend(text);
            for ((leaf, Head { seq, time, hash, .. }), proof) in leaves.into_iter().zip(proofs) {
                self.write(&Line::Seal {
                    position: leaf.position,
                    seq,
                    time,
                    hash: hash.to_string(),
                    proof: to_hex(proof),
                });
            }
            self.runs += 1;
        }
        Ok(())
    }

    /// A run's lines, and the leaves to prove: the last, and any that the log contradicts.
    #[allow(clippy::type_complexity, reason = "it is described above")]
    fn events_of<'a>(
        &mut self,
        run: &Loaded,
        leaves: &'a [LeafRow],
    ) -> Result<(Vec<u8>, Vec<(&'a LeafRow, Head)>), ClientError> {
        let (row, mut chain, mut events) = (&run.row, Chain::new(&run.row.id), Vec::new());
        let mut heads: Vec<_> =
            leaves.iter().filter_map(|leaf| Some((leaf, Head::read(&leaf.entry)?))).collect();
        let sealed = heads.last().map(|(_, head)| head.seq);
        for commit in &run.commits {
            if !row.status.is_final() && sealed == Some(chain.len()) {
                self.cut.push(Arc::clone(&row.id));
                break;
            }
            events.extend(
                chain
                    .follow(commit)
                    .map_err(unreadable(&row.id))?
                    .into_iter()
                    .map(|event| (event, commit.salt())),
            );
        }
        let (mut state, mut examined, mut text) = (State::default(), Examined::default(), Vec::new());
        for (event, _) in &events {
            state.apply(event).map_err(unreadable(&row.id))?;
            examined.see(event);
        }
        let last = heads.pop();
        heads.retain(|(_, head)| examined.sealed_by(&row.id, head).is_err());
        heads.extend(last);
        self.unsealed.extend((sealed != Some(chain.len())).then(|| Arc::clone(&row.id)));

        self.withheld.extend(run.is_locked().then(|| Arc::clone(&row.id)));
        let (id, workflow) = (Arc::clone(&row.id), examined.workflow.unwrap_or_default());
        write(&mut text, &Line::Run { id, workflow, status: state.status, withheld: run.is_locked() });
        for (event, salt) in &events {
            write(&mut text, &EventLine { event, salt: event.payload.as_ref().and(*salt).map(hex::encode) });
        }
        let unread = if state.status.is_final() {
            Letter::unread(run, state.arrivals).map_err(unreadable(&row.id))?
        } else {
            Vec::new()
        };
        for Letter { arrival, payload } in unread {
            write(
                &mut text,
                &Line::Unread {
                    id: arrival.id,
                    sent: arrival.sent,
                    by: arrival.by,
                    message: arrival.message,
                    payload,
                },
            );
        }
        Ok((text, heads))
    }

    fn write(&mut self, line: &Line) {
        write(&mut self.text, line);
    }
}

/// A line that cannot be written, which no verified event makes, leaves a bundle that does not verify.
fn write(text: &mut Vec<u8>, line: &impl Serialize) {
    let _ = serde_json::to_writer(&mut *text, line);
    text.push(b'\n');
}
