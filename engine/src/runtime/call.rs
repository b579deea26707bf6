//! The future behind everything that a workflow awaits.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures::future::FusedFuture;

use super::board::{Board, Delivery, Slot, Spec, Ticket};
use crate::limits::Problem;

pub(super) type Finish<T> = fn(Delivery) -> Result<T, Problem>;

/// A logged call: a sleep, a wait, a piece of evidence, the time, a random number or an id.
///
/// Like any future it does nothing until it is polled. It works in `join!`, `select!` and
/// `FuturesUnordered` as it is.
#[must_use = "a call does nothing until it is awaited"]
pub struct Call<'run, T> {
    board: &'run Board,
    ticket: Ticket,
    /// Until the first poll.
    pub(super) spec: Option<Spec>,
    finished: bool,
    finish: Finish<T>,
}

impl<'run, T> Call<'run, T> {
    pub(super) fn new(board: &'run Board, spec: Spec, finish: Finish<T>) -> Self {
        Self { board, ticket: board.ticket(), spec: Some(spec), finished: false, finish }
    }

    /// Matches this call to the log by `key` instead of by its position among calls of its name.
    /// Calls that are alike and made inside racing branches need one. A run can use it once.
    pub fn key(mut self, key: impl ToString) -> Self {
        if let Some(spec) = &mut self.spec {
            spec.key = Some(key.to_string());
        }
        self
    }

    /// The same call, with another reading of its result.
    pub(super) fn reading<U>(mut self, finish: Finish<U>) -> Call<'run, U> {
        let finished = std::mem::replace(&mut self.finished, true);
        Call { board: self.board, ticket: self.ticket, spec: self.spec.take(), finished, finish }
    }
}

impl<T> Future for Call<'_, T> {
    type Output = T;

    /// Never ready at first: a result that came at once would depend on the order of polling.
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let (board, ticket) = (self.board, self.ticket);
        let mut guard = board.posts();
        let posts = &mut *guard;
        if let Some(spec) = self.spec.take() {
            posts.slots.insert(ticket, Slot { waker: cx.waker().clone(), key: None, shelved: false });
            // Most turns make one call, and room for four is past what allocators serve quickly.
            posts.fresh.reserve_exact(usize::from(posts.fresh.is_empty()));
            posts.fresh.push((ticket, spec));
        } else if let Some((_, delivery)) = posts.offer.take_if(|(offered, _)| *offered == ticket) {
            let key = posts.slots.remove(&ticket).and_then(|slot| slot.key);
            drop(guard);
            self.finished = true;
            match (self.finish)(delivery) {
                Ok(result) => return Poll::Ready(result),
                Err(problem) => board.posts().misfit = Some((key, problem)),
            }
        } else if let Some(slot) = posts.slots.get_mut(&ticket) {
            slot.waker.clone_from(cx.waker());
            if std::mem::take(&mut slot.shelved) {
                posts.polled.extend(slot.key.clone());
            }
        }
        Poll::Pending
    }
}

impl<T> FusedFuture for Call<'_, T> {
    fn is_terminated(&self) -> bool {
        self.finished
    }
}

impl<T> Drop for Call<'_, T> {
    fn drop(&mut self) {
        if self.spec.is_none() && !self.finished {
            let mut posts = self.board.posts();
            let key = posts.slots.remove(&self.ticket).and_then(|slot| slot.key);
            posts.dropped.extend(key);
        }
    }
}

/// Makes a builder that holds a `call` a future like it.
macro_rules! await_as_call {
    ($builder:ident<$($param:ident),*> => $output:ty) => {
        impl<$($param),*> Future for $builder<'_, $($param),*> {
            type Output = $output;

            fn poll(mut self: std::pin::Pin<&mut Self>, cx: &mut std::task::Context<'_>) -> std::task::Poll<$output> {
                std::pin::Pin::new(&mut self.call).poll(cx)
            }
        }

        impl<$($param),*> futures::future::FusedFuture for $builder<'_, $($param),*> {
            fn is_terminated(&self) -> bool {
                futures::future::FusedFuture::is_terminated(&self.call)
            }
        }
    };
}
pub(super) use await_as_call;
