//! Names that carry their types, so that the sender and the workflow cannot disagree.

use std::borrow::Cow;
use std::marker::PhantomData;

use crate::Json;

/// A workflow's name, with its input and output types.
///
/// ```
/// # use waypost_engine::Workflow;
/// const GREET: Workflow<String, String> = Workflow::new("greet");
/// ```
pub struct Workflow<I, O> {
    pub(crate) name: Cow<'static, str>,
    types: PhantomData<fn(I) -> O>,
}

impl<I, O> Workflow<I, O> {
    /// Names a workflow.
    pub const fn new(name: &'static str) -> Self {
        Self { name: Cow::Borrowed(name), types: PhantomData }
    }
}

impl<I, O> From<&str> for Workflow<I, O> {
    fn from(name: &str) -> Self {
        Self { name: name.to_owned().into(), types: PhantomData }
    }
}

/// What can name the workflow of a new run: a [`Workflow`], or a plain `&str`, which takes any
/// input and gives [`Json`].
pub trait Startable<I: ?Sized> {
    /// The run's output.
    type Output;

    /// The workflow's name.
    fn name(&self) -> &str;
}

impl<I, O> Startable<I> for Workflow<I, O> {
    type Output = O;

    fn name(&self) -> &str {
        &self.name
    }
}

impl<I: ?Sized> Startable<I> for &str {
    type Output = Json;

    fn name(&self) -> &str {
        self
    }
}

/// A signal's name, with the type of its value. A plain `&str` converts to one.
///
/// ```
/// # use waypost_engine::Signal;
/// const SHIPPED: Signal<u64> = Signal::new("shipped");
/// ```
pub struct Signal<T> {
    pub(crate) name: Cow<'static, str>,
    value: PhantomData<fn(T) -> T>,
}

impl<T> Signal<T> {
    /// Names a signal.
    pub const fn new(name: &'static str) -> Self {
        Self { name: Cow::Borrowed(name), value: PhantomData }
    }
}

impl<T> From<&str> for Signal<T> {
    fn from(name: &str) -> Self {
        Self { name: name.to_owned().into(), value: PhantomData }
    }
}
