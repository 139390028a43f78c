//! The thread-local state of capture, and the functions that reach it. Recomputation also works
//! without a meter, and keeps its own in `recompute/local.rs`.
//!
//! A thread has one [`ThreadState`] for each meter that it has used. No user code runs while they
//! are borrowed, so they cannot be re-entered.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::loaders::LoaderId;
use super::mark::Activity;
use super::optimizers::{OptimizerParams, Optimizers};
use super::session::Session;
use super::site::Site;
use super::thread_state::{Interest, ThreadState};
use super::trace::{OpenSpan, Trace};
use crate::warning::{Logger, Warning};

static RUNNING_METERS: AtomicUsize = AtomicUsize::new(0);
static STRAY_LAYER_CALLS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// One for each meter. The last is the *active* one, which layers and backward passes go to.
    static STATES: RefCell<Vec<ThreadState>> = const { RefCell::new(Vec::new()) };
    /// A copy of the active state's [`Interest`], so that a layer call can check it with one load.
    static INTEREST: Cell<Interest> = const { Cell::new(Interest::NoState) };
    /// The metered optimizers that were created on this thread. They may not have stepped yet.
    static OPTIMIZERS: RefCell<Vec<Weak<OptimizerParams>>> = const { RefCell::new(Vec::new()) };
    /// Whether a metered backward pass is in progress.
    pub(super) static IS_IN_BACKWARD: Cell<bool> = const { Cell::new(false) };
}

#[cfg(feature = "tracing")]
thread_local! {
    /// The `tracing` spans that are entered and are being recorded as layers, outermost first.
    pub(super) static ENTERED_SPANS: RefCell<Vec<(tracing::Id, SpanGuard)>> =
        const { RefCell::new(Vec::new()) };
    /// The id of a `tracing` span that was created during a forward pass and is not entered yet.
    pub(super) static TEMPORARY_SPAN: Cell<u64> = const { Cell::new(0) };
}

/// A layer call or another activity in progress. Dropping it resumes the activity it interrupted.
#[must_use]
pub struct SpanGuard {
    span: OpenSpan,
    not_send: PhantomData<*const ()>,
}

impl SpanGuard {
    #[inline]
    pub(super) fn new(span: OpenSpan) -> Self {
        let not_send = PhantomData;
        Self { span, not_send }
    }
}

impl Drop for SpanGuard {
    #[cold]
    #[inline(never)]
    fn drop(&mut self) {
        with_states(|states| {
            states.iter_mut().rev().any(|state| state.end(&self.span));
            Some(())
        });
    }
}

/// Opens a layer. With no meter running, this is one load and one branch.
#[inline]
pub fn enter<'a>(site: impl FnOnce() -> Site<'a>) -> Option<SpanGuard> {
    if !is_any_meter_running() {
        return None;
    }
    enter_if_wanted(site)
}

/// Kept out of line, so that a layer's own code compiles as it would without the meter.
#[cold]
#[inline(never)]
fn enter_if_wanted<'a>(site: impl FnOnce() -> Site<'a>) -> Option<SpanGuard> {
    match INTEREST.get() {
        Interest::Ignore => None,
        Interest::Note => with_states(|states| {
            states.last_mut()?.note_layer_outside_steps();
            None
        }),
        Interest::Record => enter_recorded(&site()),
        Interest::NoState => {
            STRAY_LAYER_CALLS.fetch_add(1, Relaxed);
            None
        }
    }
}

#[inline(never)]
fn enter_recorded(site: &Site<'_>) -> Option<SpanGuard> {
    with_states(|states| states.last_mut()?.enter(site)).map(SpanGuard::new)
}

/// Whether a layer call on this thread would be recorded.
#[cfg(feature = "tracing")]
#[inline]
pub(super) fn is_recording() -> bool {
    is_any_meter_running() && matches!(INTEREST.get(), Interest::Record)
}

/// Whether a layer call on this thread would be recorded, or at least noted.
#[cfg(feature = "tracing")]
#[inline]
pub(super) fn wants_layers() -> bool {
    is_any_meter_running() && matches!(INTEREST.get(), Interest::Record | Interest::Note)
}

#[inline]
pub(crate) fn is_any_meter_running() -> bool {
    RUNNING_METERS.load(Relaxed) > 0
}

/// How many layer calls the whole process has made on threads that no running meter knew.
pub(crate) fn stray_layer_calls() -> u64 {
    STRAY_LAYER_CALLS.load(Relaxed)
}

/// Turns capture on for a new meter.
pub(crate) fn start_session(session: Session) -> Arc<Session> {
    let session = Arc::new(session);
    RUNNING_METERS.fetch_add(1, Relaxed);
    // Creates this thread's state, so that its layer calls before the first step are not strays.
    with_state(&session, |_| ());
    session
}

/// Closes what is open on this thread. Other threads drop their states when they next use a meter.
pub(crate) fn stop_session(session: &Arc<Session>) {
    with_state(session, ThreadState::close_all);
    session.stop();
    RUNNING_METERS.fetch_sub(1, Relaxed);
    // Drops this thread's state, now that its session has stopped.
    with_state(session, |_| ());
}

/// Adds an optimizer to [`optimizers`], for as long as the caller keeps `params` alive.
pub(crate) fn register_optimizer(params: &Arc<OptimizerParams>) {
    let _ = OPTIMIZERS.try_with(|known| {
        let mut known = known.borrow_mut();
        known.retain(|params| params.strong_count() > 0);
        known.push(Arc::downgrade(params));
    });
}

/// The metered optimizers that were created on this thread and still exist.
pub(crate) fn optimizers() -> Optimizers {
    let alive =
        OPTIMIZERS.try_with(|known| known.borrow().iter().flat_map(Weak::upgrade).collect());
    Optimizers(alive.unwrap_or_default())
}

/// Adds a warning to the active run, or logs it at once if no run is being recorded.
pub(crate) fn warn(warning: Warning) {
    let mut pending = Some(warning);
    with_active(|state| {
        pending
            .take()
            .map(|warning| state.trace_mut().warn(warning))
    });
    if let Some(warning) = pending {
        Logger::new(false).log(&warning.finding());
    }
}

/// Counts the time until the guard is dropped as the active meter's own work.
pub(crate) fn begin_overhead() -> Option<SpanGuard> {
    with_active(|state| state.trace_mut().begin(Activity::Meter)).map(SpanGuard::new)
}

/// Counts the time until the guard is dropped as the own work of this `session`'s meter.
pub(crate) fn begin_overhead_in(session: &Arc<Session>) -> Option<SpanGuard> {
    with_state(session, |state| state.trace_mut().begin(Activity::Meter))?.map(SpanGuard::new)
}

/// Counts the time until the guard is dropped as waiting for data from `loader`.
pub(crate) fn begin_fetch(session: &Arc<Session>, loader: LoaderId) -> Option<SpanGuard> {
    with_state(session, |state| state.begin_fetch(loader))?.map(SpanGuard::new)
}

/// Begins a span in each inactive state that has a step open, as that step contains the work too.
pub(super) fn begin_in_outer_steps(
    begin: impl FnMut(&mut ThreadState) -> Option<OpenSpan>,
) -> Vec<SpanGuard> {
    let guards = with_states(|states| {
        let (_, outer) = states.split_last_mut()?;
        let in_steps = outer.iter_mut().filter(|state| state.is_in_step());
        Some(in_steps.filter_map(begin).map(SpanGuard::new).collect())
    });
    guards.unwrap_or_default()
}

/// Acts on the active state, if its meter is running.
pub(super) fn with_active<T>(action: impl FnOnce(&mut ThreadState) -> Option<T>) -> Option<T> {
    with_states(|states| action(states.last_mut().filter(|state| state.is_running())?))
}

/// Acts on the trace that the active state is writing.
pub(super) fn with_active_trace(action: impl FnOnce(&mut Trace)) {
    with_states(|states| states.last_mut().map(ThreadState::trace_mut).map(action));
}

/// Acts on the active state, and on each other that has a step open.
pub(super) fn with_active_and_outer(action: impl FnMut(&mut ThreadState)) {
    with_states(|states| {
        let (active, outer) = states.split_last_mut()?;
        let in_steps = outer.iter_mut().filter(|state| state.is_in_step());
        in_steps.chain([active]).for_each(action);
        Some(())
    });
}

/// Acts on this thread's state for `session`, and creates it if necessary.
pub(crate) fn with_state<T>(
    session: &Arc<Session>,
    action: impl FnOnce(&mut ThreadState) -> T,
) -> Option<T> {
    with_states(|states| {
        let index = find_or_add(states, session)?;
        let outcome = action(&mut states[index]);
        // A state with an open step or phase takes over as the active one from a state with none.
        states.sort_by_key(ThreadState::has_open_scope);
        Some(outcome)
    })
}

/// Like [`with_state`], and makes that state the active one.
pub(crate) fn activate_state<T>(
    session: &Arc<Session>,
    action: impl FnOnce(&mut ThreadState) -> T,
) -> Option<T> {
    with_states(|states| {
        let index = find_or_add(states, session)?;
        states[index..].rotate_left(1);
        states.last_mut().map(action)
    })
}

fn find_or_add(states: &mut Vec<ThreadState>, session: &Arc<Session>) -> Option<usize> {
    states.retain(ThreadState::is_running);
    let found = states.iter().position(|state| state.belongs_to(session));
    found.or_else(|| {
        session.is_running().then(|| {
            states.insert(0, ThreadState::new(session.clone()));
            0
        })
    })
}

/// Borrows the states, and then updates [`INTEREST`]. Does nothing in a thread that is exiting.
#[inline]
fn with_states<T>(action: impl FnOnce(&mut Vec<ThreadState>) -> Option<T>) -> Option<T> {
    let outcome = STATES.try_with(|states| {
        let mut states = states.try_borrow_mut().ok()?;
        let outcome = action(&mut states);
        INTEREST.set(
            states
                .last()
                .map_or(Interest::NoState, ThreadState::interest),
        );
        outcome
    });
    outcome.ok().flatten()
}
