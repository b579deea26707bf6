//! Going through many runs with few in memory.

use std::collections::BTreeMap;

use futures::{Stream, TryStreamExt, stream};

use super::{Client, ClientError};
use crate::store::{RunFilter, RunKey, RunRow};

const RUNS_PER_BATCH: usize = 256;
const BYTES_PER_BATCH: u64 = 4 << 20;

impl Client {
    /// The rows of the runs that match, newest first, in batches whose logs can be loaded together.
    pub(crate) fn batches(
        &self,
        filter: RunFilter,
    ) -> impl Stream<Item = Result<Vec<RunRow>, ClientError>> + Send + use<'_> {
        self.batches_before(filter, None, RUNS_PER_BATCH)
    }

    pub(crate) fn batches_before(
        &self,
        filter: RunFilter,
        before: Option<RunKey>,
        most: usize,
    ) -> impl Stream<Item = Result<Vec<RunRow>, ClientError>> + Send + use<'_> {
        let pages = stream::try_unfold((filter, before), move |(filter, before)| async move {
            let rows = self.store().runs(&filter, before, most.clamp(1, RUNS_PER_BATCH)).await?;
            let sizes = match self.store().vault() {
                Ok(vault) => vault.sizes(&Vec::from_iter(rows.iter().map(|row| row.key))).await?,
                Err(_) => Vec::new(),
            };
            let next = rows.last().map(|last| (filter, Some(last.key)));
            Ok::<_, ClientError>(next.map(|next| {
                (stream::iter(split(rows, sizes.into_iter().collect()).into_iter().map(Ok)), next)
            }))
        });
        pages.try_flatten()
    }
}

fn split(rows: Vec<RunRow>, sizes: BTreeMap<RunKey, u64>) -> Vec<Vec<RunRow>> {
    let (mut batches, mut bytes) = (Vec::<Vec<_>>::new(), u64::MAX);
    for row in rows {
        let size = sizes.get(&row.key).copied().unwrap_or(0);
        bytes = bytes.saturating_add(size);
        match batches.last_mut().filter(|_| bytes <= BYTES_PER_BATCH) {
            Some(batch) => batch.push(row),
            None => {
                bytes = size;
                batches.push(vec![row]);
            }
        }
    }
    batches
}
