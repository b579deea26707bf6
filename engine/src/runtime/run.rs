//! The workflow's handle on its run.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use super::board::{Board, Delivery, Spec, What};
use super::call::await_as_call;
use super::{Approval, Call, ChildCall, Error, Result, Signal, Startable, Step, StepCall};
use crate::limits::Problem;
use crate::log::Key;
use crate::time::millis;
use crate::{Json, Timestamp};

/// What a workflow uses for everything that is not pure computation.
///
/// Workflow code is replayed from the log after a wait or a crash, so it must make the same calls
/// each time: effects belong in steps, and it awaits nothing that does not come from here.
pub struct Run<A = ()> {
    pub(super) id: Arc<str>,
    pub(super) app: Arc<A>,
    pub(super) board: Arc<Board>,
}

impl<A: Send + Sync + 'static> Run<A> {
    /// The run's id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Runs `body` on `input` and logs its result. On replay the result comes from the log.
    ///
    /// Unless the builder declares otherwise, a step whose outcome is unknown waits for a person.
    ///
    /// A body cannot reach the run, so steps do not nest:
    ///
    /// ```compile_fail,E0521
    /// # use waypost_engine::{Result, Run};
    /// async fn nested(run: &Run) -> Result<u64> {
    ///     Ok(run.step("outer", &(), move |_, ()| async move { Ok(run.random().await) }).await?)
    /// }
    /// ```
    ///
    /// Nor can one be spawned:
    ///
    /// ```compile_fail,E0521
    /// # use waypost_engine::{Result, Run};
    /// async fn spawned(run: &Run) {
    ///     tokio::spawn(run.step("lost", &(), |_, ()| async { Ok(()) }));
    /// }
    /// ```
    pub fn step<I, O, F, Fut>(&self, name: &str, input: &I, body: F) -> StepCall<'_, A, I, O>
    where
        I: Serialize + DeserializeOwned + 'static,
        O: Serialize + DeserializeOwned + 'static,
        F: Fn(Step<A>, I) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O>> + Send + 'static,
    {
        StepCall::new(self, name, input, body)
    }

    /// Asks for approval of `input` on its own, and gives it back as it was approved.
    pub fn approval<I>(&self, name: &str, input: &I, approval: Approval) -> StepCall<'_, A, I, I>
    where
        I: Serialize + DeserializeOwned + JsonSchema + Send + 'static,
    {
        self.step(name, input, |_, input| async { Ok(input) }).read_only().approval(approval)
    }

    /// Chooses between old and new code. It is false for a run that had already gone past this
    /// point without the patch, and true for every other. A run always gets the same answer.
    pub fn patched(&self, name: &str) -> bool {
        self.patch(name, false)
    }

    /// Stands where [`patched`](Self::patched) stood, once no open run is on its old side. It can
    /// go too once the runs that passed `patched` have ended.
    pub fn retire_patch(&self, name: &str) {
        self.patch(name, true);
    }

    fn patch(&self, name: &str, retired: bool) -> bool {
        let (key, mut posts) = (Key::explicit("patch", name), self.board.posts());
        let unseen = !posts.replaying;
        let is_new = *posts.patches.entry(key.clone()).or_insert(unseen);
        posts.patched.extend(is_new.then_some((key, retired)));
        is_new
    }

    /// Waits for `duration`, across crashes and deploys.
    pub fn sleep(&self, duration: Duration) -> Call<'_, ()> {
        self.call("sleep".into(), Ok(Some(Json::number(millis(duration)))), What::Sleep(duration), |_| Ok(()))
    }

    /// Waits for the next signal of this name, which may have been sent at any time since the run
    /// began. A signal whose value is not a `T` is left unread, and the wait goes on.
    pub fn recv<T: DeserializeOwned>(&self, signal: impl Into<Signal<T>>) -> Recv<'_, T> {
        let signal: Arc<str> = signal.into().name.into();
        let name = format!("signal.{signal}");
        Recv {
            call: self.call(
                name,
                Ok(None),
                What::Wait { signal, timeout: None, accepts: accepts::<T> },
                value,
            ),
        }
    }

    /// Takes the unread signals that have these names, oldest first, without waiting for more. Those
    /// that were sent before the latest step ended are among them.
    pub fn take_signals(&self, names: &[&str]) -> Call<'_, Vec<(String, Json)>> {
        self.call(
            "signals".into(),
            Ok(None),
            What::Take(names.iter().map(|name| Arc::from(*name)).collect()),
            value,
        )
    }

    /// From now on, a signal by any other name is refused to its sender.
    pub fn accept_only(&self, names: &[&str]) {
        self.board.posts().accepted_signals = Some(names.iter().map(|name| Arc::from(*name)).collect());
    }

    /// Runs another workflow as a child of this run. Bound a fan-out with `buffer_unordered`.
    pub fn child<I: Serialize + ?Sized, W: Startable<I>>(
        &self,
        workflow: W,
        input: &I,
    ) -> ChildCall<'_, W::Output>
    where
        W::Output: DeserializeOwned,
    {
        let (name, what) = (
            format!("child.{}", workflow.name()),
            What::Child { workflow: workflow.name().into(), detached: false, terms: Box::default() },
        );
        ChildCall { call: self.call(name, Json::encode(input).map(Some), what, super::child::outcome) }
    }

    /// Names the span under which a worker holds this run, in place of `run WORKFLOW`.
    #[doc(hidden)]
    pub fn name_span(&self, name: &str) {
        crate::trace::rename(&tracing::Span::current(), name);
    }

    /// How many parents are above this run.
    pub fn depth(&self) -> u32 {
        self.board.depth.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Attaches evidence to the log.
    pub fn evidence(&self, kind: &str, summary: &str, data: &impl Serialize) -> Call<'_, ()> {
        #[derive(Serialize)]
        struct Evidence<'a> {
            summary: &'a str,
            data: Json,
        }
        let payload = Json::encode(data).and_then(|data| Json::record(&Evidence { summary, data }));
        self.call(format!("evidence.{kind}"), payload.map(Some), What::Evidence, |_| Ok(()))
    }

    /// The time by the database's clock, to the millisecond. It is the same on replay.
    pub fn now(&self) -> Call<'_, DateTime<Utc>> {
        self.draw("now", Json::message)
    }

    /// A random number. It is the same on replay.
    pub fn random(&self) -> Call<'_, u64> {
        self.draw("random", |_| Json::number(crate::chance::random()))
    }

    /// A new random id. It is the same on replay.
    pub fn uuid(&self) -> Call<'_, Uuid> {
        self.draw("uuid", |_| Json::message(Uuid::new_v4()))
    }

    fn draw<T: DeserializeOwned>(&self, name: &str, draw: fn(Timestamp) -> Json) -> Call<'_, T> {
        self.call(name.into(), Ok(None), What::Draw(draw), value)
    }

    pub(super) fn call<T>(
        &self,
        name: String,
        input: Result<Option<Json>, Problem>,
        what: What,
        finish: super::call::Finish<T>,
    ) -> Call<'_, T> {
        Call::new(&self.board, Spec { name, key: None, input, what }, finish)
    }
}

pub(super) fn accepts<T: DeserializeOwned>(json: &Json) -> Result<(), Problem> {
    // This is the user's `Deserialize`, called outside any turn or body.
    let decoded = std::panic::catch_unwind(|| json.decode::<T>().map(drop));
    decoded
        .unwrap_or_else(|panic| Err(Problem::WrongType(format!("its reader {}", Error::panicked(&*panic)))))
}

pub(super) fn value<T: DeserializeOwned>(delivery: Delivery) -> Result<T, Problem> {
    match delivery {
        Delivery::Value(json) => json.decode(),
        Delivery::Elapsed | Delivery::Failed(_) => {
            Err(Problem::WrongType("the log has no value for it".into()))
        }
    }
}

/// A wait for a signal. If it loses a `select!`, the signal stays unread.
#[must_use = "a wait does nothing until it is awaited"]
pub struct Recv<'run, T> {
    call: Call<'run, T>,
}

await_as_call!(Recv<T> => T);

impl<'run, T: DeserializeOwned> Recv<'run, T> {
    /// Gives up with `None` unless the signal is sent within `limit`.
    pub fn timeout(mut self, limit: Duration) -> Call<'run, Option<T>> {
        if let Some(Spec { input, what: What::Wait { timeout, .. }, .. }) = &mut self.call.spec {
            (*input, *timeout) = (Ok(Some(Json::number(millis(limit)))), Some(limit));
        }
        self.call.reading(|delivery| match delivery {
            Delivery::Elapsed => Ok(None),
            delivery => value(delivery).map(Some),
        })
    }

    /// As [`Call::key`].
    pub fn key(self, key: impl ToString) -> Self {
        Self { call: self.call.key(key) }
    }
}
