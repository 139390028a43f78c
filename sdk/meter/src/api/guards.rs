//! The guards and the iterator through which a program marks its steps, phases and data loading.

use std::fmt::{self, Debug};
use std::marker::PhantomData;
use std::sync::Arc;

use candle_meter_record::Reference;

use crate::capture::{self, LoaderId, OpenStep, ScopeId, Session, ThreadState};

/// Refers to an open step or phase of one meter. It cannot leave the thread that opened it.
struct Handle {
    open: Option<(Arc<Session>, ScopeId)>,
    not_send: PhantomData<*const ()>,
}

impl Handle {
    fn open(
        session: Option<&Arc<Session>>,
        open: impl FnOnce(&mut ThreadState) -> ScopeId,
    ) -> Self {
        let open = session.and_then(|session| {
            let id = capture::activate_state(session, open)?;
            Some((session.clone(), id))
        });
        Self {
            open,
            not_send: PhantomData,
        }
    }

    fn with<T>(&self, action: impl FnOnce(&mut ThreadState, ScopeId) -> T) -> Option<T> {
        let (session, id) = self.open.as_ref()?;
        capture::with_state(session, |state| action(state, *id))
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
/// ```
/// # fn example(meter: candle_meter::Meter, loss: f32) {
/// let step = meter.step();
/// step.samples(32).loss(loss);
/// # }
/// ```
///
/// It cannot be sent to another thread:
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
    pub(super) fn open(session: Option<&Arc<Session>>) -> Self {
        Self(Handle::open(session, ThreadState::open_step))
    }

    /// Adds to the step's samples. A negative count is ignored.
    ///
    /// ```
    /// # fn example(meter: candle_meter::Meter) {
    /// let step = meter.step();
    /// step.samples(32);
    /// # }
    /// ```
    pub fn samples(&self, count: impl TryInto<u64>) -> &Self {
        let count = count.try_into().ok();
        self.update(|step| step.add_samples(count))
    }

    /// Adds to the step's tokens. A negative count is ignored.
    ///
    /// ```
    /// # fn example(meter: candle_meter::Meter) {
    /// let step = meter.step();
    /// step.tokens(32 * 512);
    /// # }
    /// ```
    pub fn tokens(&self, count: impl TryInto<u64>) -> &Self {
        let count = count.try_into().ok();
        self.update(|step| step.add_tokens(count))
    }

    /// Records the step's loss. If it is called several times, as in gradient accumulation, the
    /// step has the mean.
    ///
    /// ```
    /// # fn example(step: candle_meter::Step, loss: candle_core::Tensor) -> candle_core::Result<()> {
    /// step.loss(loss.to_scalar::<f32>()?);
    /// # Ok(())
    /// # }
    /// ```
    pub fn loss(&self, loss: impl Into<f64>) -> &Self {
        let loss = loss.into();
        self.update(|step| step.add_loss(loss))
    }

    /// Records any other number, such as the learning rate. If a name is given twice, the last
    /// value counts.
    ///
    /// ```
    /// # fn example(meter: candle_meter::Meter) {
    /// let step = meter.step();
    /// step.record("learning_rate", 3e-4);
    /// # }
    /// ```
    pub fn record(&self, name: impl AsRef<str>, value: impl Into<f64>) -> &Self {
        let (name, value) = (name.as_ref(), value.into());
        self.update(|step| step.set(name, value))
    }

    /// Counts `load` as the step's wait for data, and returns what it returns.
    ///
    /// ```
    /// # fn example(meter: candle_meter::Meter) {
    /// let step = meter.step();
    /// let batch = step.data(|| std::fs::read("batch.bin"));
    /// # }
    /// ```
    pub fn data<T>(&self, load: impl FnOnce() -> T) -> T {
        let open = self.0.open.as_ref();
        let _fetch = open.and_then(|(session, _)| capture::begin_fetch(session, LoaderId::IN_STEP));
        load()
    }

    fn update(&self, update: impl FnOnce(&mut OpenStep)) -> &Self {
        self.0.with(|state, id| state.update_step(id, update));
        self
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        self.0.with(ThreadState::close_step);
    }
}

/// An open phase, from [`Meter::phase`](crate::Meter::phase). Dropping it ends the phase.
///
/// ```
/// # fn example(meter: candle_meter::Meter) {
/// let phase = meter.phase("checkpoint");
/// // Save the weights here.
/// drop(phase);
/// # }
/// ```
#[derive(Debug)]
#[must_use = "the phase ends when this guard is dropped: bind it, as in `let _phase = ...`"]
pub struct Phase(Handle);

impl Phase {
    pub(super) fn open(
        session: Option<&Arc<Session>>,
        name: &str,
        reference: Option<Reference>,
    ) -> Self {
        Self(Handle::open(session, |state| {
            state.open_phase(name, reference)
        }))
    }
}

impl Drop for Phase {
    fn drop(&mut self) {
        self.0.with(ThreadState::close_phase);
    }
}

/// Batches whose wait is measured, from [`Meter::data`](crate::Meter::data).
///
/// ```
/// # fn example(meter: candle_meter::Meter) {
/// # let batches = [1, 2, 3];
/// for (index, batch) in meter.data(batches).enumerate() {
///     let _step = meter.step();
/// }
/// # }
/// ```
#[must_use = "iterators are lazy and do nothing unless consumed"]
pub struct Data<I> {
    loader: Option<Loader>,
    batches: I,
}

/// A separate type, because a `Drop` on [`Data`] would require what the batches borrow to outlive
/// it.
struct Loader {
    session: Arc<Session>,
    id: LoaderId,
}

impl Drop for Loader {
    fn drop(&mut self) {
        capture::with_state(&self.session, |state| state.note_loader_dropped(self.id));
    }
}

impl<I> Data<I> {
    pub(super) fn new(session: Option<Arc<Session>>, batches: I) -> Self {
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
        let loader = self.loader.as_ref();
        let _fetch = loader.and_then(|loader| capture::begin_fetch(&loader.session, loader.id));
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
