//! What runs on the training thread: it notes what the thread is doing from when, and no more.
//!
//! A thread has one [`Lane`] for each meter that it has used. A lane writes [`Trace`]s and sends
//! them to the worker. No user code runs while the lanes are borrowed, so they cannot be re-entered.

mod budget;
mod calls;
mod census;
mod gradients;
mod graph;
mod lane;
mod loaders;
mod observed;
mod operator;
mod pace;
mod pass;
mod probe;
mod replay;
mod results;
mod scales;
mod session;
mod site;
mod step;
mod surveys;
mod trace;
mod variable_names;
mod watermark;

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

pub(crate) use calls::{CallId, CallSite};
pub(crate) use census::{Census, Parameter, Roster};
pub(crate) use gradients::Gradients;
pub(crate) use graph::{Use, bytes, storage_address};
pub(crate) use lane::Lane;
pub(crate) use loaders::LoaderId;
pub(crate) use operator::{inputs, operator, variables};
pub(crate) use pace::Pace;
pub(crate) use probe::{copy_of_second, copy_storage, zeros_of_shape};
pub(crate) use replay::Place;
pub(crate) use results::observe;
pub use results::{Returned, WithTensors, WithoutTensors, run_once};
pub(crate) use scales::Weighing;
pub(crate) use session::Session;
pub use site::Site;
pub(crate) use site::{Identity, Origin, shortened};
pub(crate) use step::{OpenStep, StepFacts};
pub(crate) use trace::{Activity, Mark, Subject, Trace};
pub(crate) use watermark::{next_ordinal, number, ordinal};

static RUNNING_METERS: AtomicUsize = AtomicUsize::new(0);
static STRAY_LAYER_CALLS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The active lane, the one that free functions and the attribute use, is the last.
    static LANES: RefCell<Vec<Lane>> = const { RefCell::new(Vec::new()) };
    /// What the active lane wants of a layer call, kept apart so that asking costs one load.
    static INTEREST: Cell<Interest> = const { Cell::new(Interest::NoLane) };
    static LAST_TOKEN: Cell<u64> = const { Cell::new(0) };
}

#[derive(Clone, Copy)]
enum Interest {
    NoLane,
    Ignore,
    /// Only that a layer was called between two steps.
    Note,
    Record,
}

/// Names a trace, step or phase within its thread, so that a guard that outlives it does nothing.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Token(u64);

impl Token {
    fn new() -> Self {
        LAST_TOKEN.set(LAST_TOKEN.get() + 1);
        Self(LAST_TOKEN.get())
    }
}

/// A layer call or another activity under way. Dropping it resumes what it interrupted.
#[must_use]
pub struct Span {
    trace: Token,
    interrupted: Activity,
    not_send: PhantomData<*const ()>,
}

impl Drop for Span {
    #[cold]
    #[inline(never)]
    fn drop(&mut self) {
        with_lanes(|lanes| {
            lanes.iter_mut().rev().any(|lane| lane.end(self));
            Some(())
        });
    }
}

/// Opens a layer. With no meter running, this is one load and one branch.
#[inline]
pub fn enter<'a>(site: impl FnOnce() -> Site<'a>) -> Option<Span> {
    if !is_any_meter_running() {
        return None;
    }
    enter_if_wanted(site)
}

/// Out of line, so that a layer's own code stays as it would be without the meter.
#[cold]
#[inline(never)]
fn enter_if_wanted<'a>(site: impl FnOnce() -> Site<'a>) -> Option<Span> {
    match INTEREST.get() {
        Interest::Ignore => None,
        Interest::Note => with_lanes(|lanes| {
            lanes.last_mut()?.note_layer_outside_steps();
            None
        }),
        Interest::Record => enter_recorded(&site()),
        Interest::NoLane => {
            STRAY_LAYER_CALLS.fetch_add(1, Relaxed);
            None
        }
    }
}

#[inline(never)]
fn enter_recorded(site: &Site<'_>) -> Option<Span> {
    with_lanes(|lanes| lanes.last_mut()?.enter(site))
}

/// Whether a layer call on this thread would be recorded.
#[cfg(feature = "tracing")]
#[inline]
pub(crate) fn is_recording() -> bool {
    is_any_meter_running() && matches!(INTEREST.get(), Interest::Record)
}

/// Whether it would be recorded, or at least noted.
#[cfg(feature = "tracing")]
#[inline]
pub(crate) fn wants_layers() -> bool {
    is_any_meter_running() && matches!(INTEREST.get(), Interest::Record | Interest::Note)
}

#[inline]
pub(crate) fn is_any_meter_running() -> bool {
    RUNNING_METERS.load(Relaxed) > 0
}

/// Layer calls so far, in the whole process, on threads that no running meter knew.
pub(crate) fn stray_layer_calls() -> u64 {
    STRAY_LAYER_CALLS.load(Relaxed)
}

pub(crate) fn with_active_lane<T>(action: impl FnOnce(&mut Lane) -> Option<T>) -> Option<T> {
    with_lanes(|lanes| action(lanes.last_mut().filter(|lane| lane.is_running())?))
}

pub(crate) fn with_active_trace(action: impl FnOnce(&mut Trace)) {
    with_lanes(|lanes| lanes.last_mut().map(Lane::trace_mut).map(action));
}

/// Begins something in each other lane that has a step open, as that step has the work in it too.
pub(crate) fn in_outer_steps(begin: impl FnMut(&mut Lane) -> Option<Span>) -> Vec<Span> {
    let spans = with_lanes(|lanes| {
        let (_, outer) = lanes.split_last_mut()?;
        let in_steps = outer.iter_mut().filter(|lane| lane.is_in_step());
        Some(in_steps.filter_map(begin).collect())
    });
    spans.unwrap_or_default()
}

/// Acts on the active lane, and on each other that has a step open.
pub(crate) fn with_each_lane(action: impl FnMut(&mut Lane)) {
    with_lanes(|lanes| {
        let (active, outer) = lanes.split_last_mut()?;
        let in_steps = outer.iter_mut().filter(|lane| lane.is_in_step());
        in_steps.chain([active]).for_each(action);
        Some(())
    });
}

/// Acts on this thread's lane of `session`, which is made if need be.
pub(crate) fn with_lane<T>(
    session: &Arc<Session>,
    action: impl FnOnce(&mut Lane) -> T,
) -> Option<T> {
    with_lanes(|lanes| {
        let index = find_or_add(lanes, session)?;
        let outcome = action(&mut lanes[index]);
        // A lane with nothing open yields to one that has.
        lanes.sort_by_key(Lane::has_open_scope);
        Some(outcome)
    })
}

/// Like [`with_lane`], and makes that lane the active one.
pub(crate) fn with_lane_in_front<T>(
    session: &Arc<Session>,
    action: impl FnOnce(&mut Lane) -> T,
) -> Option<T> {
    with_lanes(|lanes| {
        let index = find_or_add(lanes, session)?;
        lanes[index..].rotate_left(1);
        lanes.last_mut().map(action)
    })
}

fn find_or_add(lanes: &mut Vec<Lane>, session: &Arc<Session>) -> Option<usize> {
    lanes.retain(Lane::is_running);
    let found = lanes.iter().position(|lane| lane.belongs_to(session));
    found.or_else(|| {
        session.is_running().then(|| {
            lanes.insert(0, Lane::new(session.clone()));
            0
        })
    })
}

/// Does nothing in a thread that is shutting down.
#[inline]
fn with_lanes<T>(action: impl FnOnce(&mut Vec<Lane>) -> Option<T>) -> Option<T> {
    let outcome = LANES.try_with(|lanes| {
        let mut lanes = lanes.try_borrow_mut().ok()?;
        let outcome = action(&mut lanes);
        INTEREST.set(lanes.last().map_or(Interest::NoLane, Lane::interest));
        outcome
    });
    outcome.ok().flatten()
}
