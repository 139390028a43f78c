//! The guards and the iterator through which a program marks its loop.

use std::fmt::{self, Debug};
use std::marker::PhantomData;
use std::sync::Arc;

use candle_meter_record::Reference;

use crate::capture::{self, Lane, LoaderId, OpenStep, Session, Token};

/// An open step or phase: which meter's, and which one. It stays on the thread that it describes.
struct Handle {
    open: Option<(Arc<Session>, Token)>,
    not_send: PhantomData<*const ()>,
}

impl Handle {
    fn open(session: Option<&Arc<Session>>, open: impl FnOnce(&mut Lane) -> Token) -> Self {
        let open = session.and_then(|session| {
            let token = capture::with_lane_in_front(session, open)?;
            Some((session.clone(), token))
        });
        Self {
            open,
            not_send: PhantomData,
        }
    }

    fn with<T>(&self, action: impl FnOnce(&mut Lane, Token) -> T) -> Option<T> {
        let (session, token) = self.open.as_ref()?;
        capture::with_lane(session, |lane| action(lane, *token))
    }
}

impl Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.open.is_some() { "on" } else { "off" })
    }
}

/// An open step, from [`Meter::step`](crate::Meter::step). Dropping it ends the step.
///
/// Its methods take numbers that the host has already: the meter never reads a tensor.
///
/// ```compile_fail,E0277
/// fn send(step: candle_meter::Step) {
///     std::thread::spawn(move || drop(step));
/// }
/// ```
#[derive(Debug)]
#[must_use = "the step ends when this guard is dropped: bind it, as in `let _step = meter.step()`"]
pub struct Step(Handle);

impl Step {
    pub(crate) fn open(session: Option<&Arc<Session>>) -> Self {
        Self(Handle::open(session, Lane::open_step))
    }

    /// Adds to the step's samples. A negative count is ignored.
    pub fn samples(&self, count: impl TryInto<u64>) -> &Self {
        let count = count.try_into().ok();
        self.update(|step| step.add_samples(count))
    }

    /// Adds to the step's tokens. A negative count is ignored.
    pub fn tokens(&self, count: impl TryInto<u64>) -> &Self {
        let count = count.try_into().ok();
        self.update(|step| step.add_tokens(count))
    }

    /// Gives the step's loss. Given several, as in gradient accumulation, it keeps their mean.
    pub fn loss(&self, loss: impl Into<f64>) -> &Self {
        let loss = loss.into();
        self.update(|step| step.add_loss(loss))
    }

    /// Gives any other number, such as the learning rate. Given a name twice, it keeps the last.
    pub fn record(&self, name: impl AsRef<str>, value: impl Into<f64>) -> &Self {
        let (name, value) = (name.as_ref(), value.into());
        self.update(|step| step.set(name, value))
    }

    /// Counts `load` as the step's wait for data, and returns what it returns.
    pub fn data<T>(&self, load: impl FnOnce() -> T) -> T {
        let _data = self.0.with(|lane, _| lane.begin_fetch(LoaderId::IN_STEP));
        load()
    }

    fn update(&self, update: impl FnOnce(&mut OpenStep)) -> &Self {
        self.0.with(|lane, token| lane.step_mut(token).map(update));
        self
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        self.0.with(Lane::close_step);
    }
}

/// An open phase, from [`Meter::phase`](crate::Meter::phase). Dropping it ends the phase.
#[derive(Debug)]
#[must_use = "the phase ends when this guard is dropped: bind it, as in `let _phase = ...`"]
pub struct Phase(Handle);

impl Phase {
    pub(crate) fn open(
        session: Option<&Arc<Session>>,
        name: &str,
        reference: Option<Reference>,
    ) -> Self {
        Self(Handle::open(session, |lane| {
            lane.open_phase(name, reference)
        }))
    }
}

impl Drop for Phase {
    fn drop(&mut self) {
        self.0.with(Lane::close_phase);
    }
}

/// Batches whose wait is measured, from [`Meter::data`](crate::Meter::data).
#[must_use = "iterators are lazy and do nothing unless consumed"]
pub struct Data<I> {
    loader: Option<Loader>,
    batches: I,
}

/// Apart from [`Data`], as a `Drop` on that would make what the batches borrow have to outlive it.
struct Loader {
    session: Arc<Session>,
    id: LoaderId,
}

impl Drop for Loader {
    fn drop(&mut self) {
        capture::with_lane(&self.session, |lane| lane.note_dropped(self.id));
    }
}

impl<I> Data<I> {
    pub(crate) fn new(session: Option<Arc<Session>>, batches: I) -> Self {
        let loader = session.map(|session| Loader {
            session,
            id: LoaderId::new(),
        });
        Self { loader, batches }
    }
}

impl<I: Iterator> Iterator for Data<I> {
    type Item = I::Item;

    fn next(&mut self) -> Option<I::Item> {
        let _fetch = self.loader.as_ref().and_then(|Loader { session, id }| {
            capture::with_lane(session, |lane| lane.begin_fetch(*id))
        });
        self.batches.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.batches.size_hint()
    }
}

impl<I: ExactSizeIterator> ExactSizeIterator for Data<I> {}

impl<I: Debug> Debug for Data<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Data").field(&self.batches).finish()
    }
}
