//! Times an optimizer's update, and separates it from the backward pass in a `backward_step`.

use std::time::Duration;

use candle_core::backprop::GradStore;

use super::health_notes::Update;
use super::local::{self, SpanGuard};
use super::mark::Activity;
use super::thread_state::ThreadState;
use crate::graph::GradientSource;

/// An update in progress, in every meter that has a step open on this thread.
pub(crate) struct UpdateGuard {
    _span: Option<SpanGuard>,
    _outer_spans: Vec<SpanGuard>,
}

impl Drop for UpdateGuard {
    fn drop(&mut self) {
        local::with_active_and_outer(|state| state.session.memory.end_of_work());
    }
}

/// Counts the time until the guard is dropped as the optimizer's.
pub(crate) fn begin_update(gradients: &GradStore, update: &Update) -> UpdateGuard {
    let _outer_spans = local::begin_in_outer_steps(|state| {
        check_gradients_were_metered(state);
        state.trace_mut().begin(Activity::Optimizer)
    });
    let span = local::with_active(|state| {
        // A metered pass has told its gradients already.
        if !state.has_fresh_gradients {
            state.add_coverage(GradientSource::Stored(gradients), local::optimizers);
        }
        check_gradients_were_metered(state);
        state.note_update(update, Some(gradients));
        state.trace_mut().begin(Activity::Optimizer)
    });
    UpdateGuard {
        _span: span.map(SpanGuard::new),
        _outer_spans,
    }
}

/// Notes an update that an optimizer made inside its own `backward_step`.
pub(crate) fn note_update(update: &Update) {
    local::with_active_and_outer(check_gradients_were_metered);
    local::with_active(|state| {
        state.note_update(update, None);
        Some(())
    });
}

/// For the start of a `backward_step`, in which an optimizer may do work of its own before the
/// pass. `sort_time` is how long candle takes to sort the graph before the first probe fires.
pub(crate) fn begin_backward_step(sort_time: Duration) {
    local::with_active_and_outer(|state| state.trace_mut().sort_time = Some(sort_time));
}

/// For the end of a `backward_step`. If it never ran the pass, all its time was the optimizer's.
pub(crate) fn end_backward_step() {
    local::with_active_and_outer(|state| {
        let trace = state.trace_mut();
        trace.sort_time = None;
        if let (false, Some(last)) = (trace.pass_has_started, trace.marks.last_mut())
            && matches!(last.activity, Activity::Backward(_))
        {
            (last.activity, trace.activity) = (Activity::Optimizer, Activity::Optimizer);
        }
    });
}

/// Flags the step if an optimizer's gradients came from a pass that the meter did not see.
fn check_gradients_were_metered(state: &mut ThreadState) {
    let is_fresh = std::mem::take(&mut state.has_fresh_gradients);
    if let Some(step) = &mut state.frame.step {
        // Two updates with no layer call between them use the same gradients.
        let calls = state.frame.trace.calls.len();
        let shares_gradients = step.calls_at_update.replace(calls) == Some(calls);
        step.info.unmetered_backward |= !is_fresh && !shares_gradients;
    }
}
