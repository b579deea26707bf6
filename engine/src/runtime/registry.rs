//! The workflows that a program has.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::board::{Accepts, Board};
use super::run::accepts;
use super::step::{Encoded, Function};
use super::{Result, Run, Workflow};
use crate::Json;
use crate::limits::{self, Invalid, Problem};

/// Any `async fn(&Run<A>, I) -> Result<O>`. The trait exists to name a future that borrows the run.
pub trait WorkflowFn<'run, A: 'run, I, O>: Send + Sync + 'static {
    /// The function's future.
    type Future: Future<Output = Result<O>> + Send + 'run;

    /// Calls the function.
    fn call(&self, run: &'run Run<A>, input: I) -> Self::Future;
}

impl<'run, A: 'run, I, O, F, Fut> WorkflowFn<'run, A, I, O> for F
where
    F: Fn(&'run Run<A>, I) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<O>> + Send + 'run,
{
    type Future = Fut;

    fn call(&self, run: &'run Run<A>, input: I) -> Fut {
        self(run, input)
    }
}

/// A running workflow. The outer error is an input that does not have its type.
pub(super) type Running = BoxFuture<'static, Result<Result<Encoded>, Problem>>;

/// Lets a test stand between an action and its body.
pub(crate) type Intercept = Arc<dyn Fn(Function<Encoded>) -> Function<Encoded> + Send + Sync>;
type Begin = Arc<dyn Fn(Arc<str>, Arc<Board>, Json) -> Running + Send + Sync>;

/// A workflow function with its types erased.
#[derive(Clone)]
pub(crate) struct Code {
    pub(super) name: String,
    pub(super) intercept: Option<Intercept>,
    pub(super) begin: Begin,
    pub(super) accepts: Accepts,
}

impl Code {
    pub(super) fn none() -> Arc<Self> {
        let begin = Arc::new(|_, _, _| -> Running { Box::pin(std::future::pending()) });
        Arc::new(Self { name: String::new(), intercept: None, begin, accepts: |_| Ok(()) })
    }
}

/// Workflows by name, and the value that their steps share.
#[must_use]
pub struct Registry<A = ()> {
    app: Arc<A>,
    workflows: Workflows,
}

impl<A: Send + Sync + 'static> Registry<A> {
    /// Step bodies reach `app` through [`Step::app`](crate::Step::app): put clients and pools in it.
    pub fn new(app: A) -> Self {
        Self { app: Arc::new(app), workflows: Workflows::default() }
    }

    pub(crate) fn app(&self) -> Arc<A> {
        Arc::clone(&self.app)
    }

    /// Adds a workflow. A name that is invalid or used twice is an error when a worker starts.
    pub fn workflow<I, O, F>(mut self, name: impl Into<Workflow<I, O>>, function: F) -> Self
    where
        I: DeserializeOwned + Send + 'static,
        O: Serialize + 'static,
        F: for<'run> WorkflowFn<'run, A, I, O>,
    {
        let (name, app, function) = (name.into().name, Arc::clone(&self.app), Arc::new(function));
        let begin = Arc::new(move |id, board, input: Json| -> Running {
            let (run, function) = (Run { id, app: Arc::clone(&app), board }, Arc::clone(&function));
            Box::pin(async move {
                let input = { input }.decode()?;
                Ok(function.call(&run, input).await.map(|output| Json::encode(&output)))
            })
        });
        let earlier = self.workflows.code.insert(
            name.to_string(),
            Arc::new(Code { name: name.to_string(), intercept: None, begin, accepts: accepts::<I> }),
        );
        if let Err(problem) = earlier.map_or_else(|| limits::identifier(&name), |_| Err(Problem::Repeated)) {
            self.workflows.mistake = Some(problem.of(format!("the workflow name {name:?}")));
        }
        self
    }

    /// Carries a value to whatever is given these workflows, as an exposed agent's profile goes to a server.
    #[doc(hidden)]
    pub fn attach(mut self, value: impl Any + Send + Sync) -> Self {
        self.workflows.attached.push(Arc::new(value));
        self
    }
}

/// A [`Registry`] with its application type erased.
#[derive(Clone, Default)]
pub struct Workflows {
    code: BTreeMap<String, Arc<Code>>,
    attached: Vec<Arc<dyn Any + Send + Sync>>,
    pub(crate) mistake: Option<Invalid>,
}

impl<A> From<Registry<A>> for Workflows {
    fn from(registry: Registry<A>) -> Self {
        registry.workflows
    }
}

impl Workflows {
    /// These workflows and those of `more`.
    #[must_use]
    pub fn and(mut self, more: impl Into<Self>) -> Self {
        let more = more.into();
        let repeated = more.code.keys().find(|name| self.code.contains_key(*name));
        self.mistake = self
            .mistake
            .or(more.mistake)
            .or(repeated.map(|name| Problem::Repeated.of(format!("the workflow name {name:?}"))));
        self.code.extend(more.code);
        self.attached.extend(more.attached);
        self
    }

    /// The values of this type that were [attached](Registry::attach).
    #[doc(hidden)]
    pub fn attached<T: Any>(&self) -> impl Iterator<Item = &T> {
        self.attached.iter().filter_map(|value| value.downcast_ref())
    }

    /// The workflows' names, sorted.
    pub fn names(&self) -> Vec<String> {
        self.code.keys().cloned().collect()
    }

    /// Refuses an input that one of these workflows could not take. Any other workflow passes.
    #[doc(hidden)]
    pub fn check_input(&self, workflow: &str, input: &Json) -> Result<(), Invalid> {
        let checked = self.get(workflow).map_or(Ok(()), |code| (code.accepts)(input));
        checked.map_err(|problem| problem.of(format!("the input of {workflow}")))
    }

    pub(crate) fn intercept(mut self, intercept: &Intercept) -> Self {
        self.code.values_mut().for_each(|code| Arc::make_mut(code).intercept = Some(Arc::clone(intercept)));
        self
    }

    pub(crate) fn get(&self, workflow: &str) -> Option<&Arc<Code>> {
        self.code.get(workflow)
    }
}
