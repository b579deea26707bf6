//! Lists that come a page at a time.

use futures::{Stream, TryStreamExt, stream};

use super::ClientError;

/// Part of a list.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Page<T> {
    /// Its items.
    pub items: Vec<T>,
    /// The cursor of the next page, unless this one is known to be the last.
    pub next: Option<i64>,
}

impl<T: Send> Page<T> {
    /// The items of every page in turn.
    pub(super) fn all<F: Future<Output = Result<Self, ClientError>> + Send>(
        read: impl Fn(Option<i64>) -> F + Send,
    ) -> impl Stream<Item = Result<T, ClientError>> + Send {
        let pages = stream::try_unfold(Some(None), move |cursor| {
            let reading = cursor.map(&read);
            async move {
                let Some(reading) = reading else { return Ok::<_, ClientError>(None) };
                let Self { items, next } = reading.await?;
                Ok(Some((stream::iter(items.into_iter().map(Ok)), next.map(Some))))
            }
        });
        pages.try_flatten()
    }
}
