//! Where a step's backward time is measured.
//!
//! [`begin_backward`] writes an [`Activity::Backward`] mark, and dropping its guard writes the mark
//! that ends it. In a detailed step, [probes](super::probe) add a mark for each node in between.
//! `Timeline::split`, in `worker/timeline.rs`, later adds up the time between these marks.

use candle_core::Tensor;

use super::local::{self, IS_IN_BACKWARD, SpanGuard};
use super::mark::Activity;
use super::phase::PhaseFrame;
use super::thread_state::ThreadState;
use super::trace::{OpenSpan, Trace};
use super::{memory, probe};
use crate::device::device_label;
use crate::graph::{CallId, GradientSource, GraphSnapshot};
use crate::memory::Blocks;
use crate::warning::Warning;

/// Backward time that belongs to no layer.
const UNOWNED_BACKWARD: Activity = Activity::Backward(CallId::UNOWNED);

/// A backward pass in progress, in every meter that has a step open on this thread.
pub(crate) struct BackwardGuard {
    span: Option<SpanGuard>,
    _outer_spans: Vec<SpanGuard>,
    /// Whether it runs inside another metered pass, such as an optimizer's `backward_step`.
    pub(crate) is_nested: bool,
}

impl Drop for BackwardGuard {
    fn drop(&mut self) {
        IS_IN_BACKWARD.set(self.is_nested);
        if !self.is_nested {
            local::with_active(|state| {
                state.session.memory.end_of_work();
                state.begin_forward_pass()
            });
        }
    }
}

/// Starts to time a backward pass. If the pass needs probes, this also returns a copy of the loss
/// that has them, on which the caller must run the pass.
///
/// `end` is any variable on the loss's device. If it is given, a probe on it marks the end of the
/// pass, and the time from there until the guard is dropped is the optimizer's.
pub(crate) fn begin_backward(
    loss: &Tensor,
    end: Option<&Tensor>,
    blocks: &Blocks,
) -> (BackwardGuard, Option<Tensor>) {
    let _outer_spans = local::begin_in_outer_steps(begin_in_outer_step);
    let (span, probed) =
        local::with_active(|state| begin_in_active(state, loss, end, blocks)).unzip();
    let guard = BackwardGuard {
        span: span.map(SpanGuard::new),
        _outer_spans,
        is_nested: IS_IN_BACKWARD.replace(true),
    };
    (guard, probed.flatten())
}

fn begin_in_active(
    state: &mut ThreadState,
    loss: &Tensor,
    end: Option<&Tensor>,
    blocks: &Blocks,
) -> Option<(OpenSpan, Option<Tensor>)> {
    try_begin_pass(state)?;
    let optimizers = local::optimizers();
    let has_health_work = state.read_loss(loss, &optimizers);
    let (session, trace) = (&state.session, &mut state.frame.trace);
    let (declared, found) = (session.device.location(), loss.device().location());
    if declared != found && !loss.device().is_cpu() {
        let (declared, found) = (device_label(declared), device_label(found));
        trace.warn(Warning::OtherDevice { declared, found });
    }

    let (span, probed) = if trace.has_detail() || has_health_work {
        let (span, has_detail) = (trace.begin(Activity::Meter)?, trace.has_detail());
        state.prepare_pass(loss, &optimizers);
        let probed = has_detail
            .then(|| attach_node_probes(state, loss, end))
            .flatten();
        if probed.is_some() {
            memory::take_snapshot(state, loss, blocks);
        }
        state.trace_mut().switch(UNOWNED_BACKWARD);
        (span, probed)
    } else {
        (trace.begin(UNOWNED_BACKWARD)?, None)
    };
    let with_end_probe = || attach_end_probe(state.trace_mut(), loss, end?);
    Some((span, probed.or_else(with_end_probe)))
}

/// Starts timing the pass in an outer meter, whose step encloses another meter's. The layers go to that other meter.
fn begin_in_outer_step(state: &mut ThreadState) -> Option<OpenSpan> {
    try_begin_pass(state)?;
    let reason = "its layers go to another meter, whose step or phase is inside this one's";
    let trace = state.trace_mut();
    if trace.has_detail() {
        trace.warn(Warning::WholeBackward(reason.to_owned()));
    }
    trace.begin(UNOWNED_BACKWARD)
}

/// Notes that a pass begins. Returns `None` if this state should not time it.
fn try_begin_pass(state: &mut ThreadState) -> Option<()> {
    state.has_fresh_gradients = true;
    if state.frame.step.is_some() && state.frame.loaders.has_unknown_loader() {
        state.frame.loaders.end_forward(state.tensors_so_far());
    }
    let PhaseFrame {
        trace, step, phase, ..
    } = &mut state.frame;
    match (trace.activity(), step, phase) {
        // A pass inside another counts towards the layer that started it, and a pass inside a
        // calibration towards the meter.
        (Activity::Backward(_) | Activity::Recompute(_) | Activity::Meter, ..) => return None,
        (_, None, None) => {
            trace.missed_a_pass = true;
            return None;
        }
        (_, Some(step), _) => (step.info.backward, step.sampling) = (true, None),
        (_, None, Some(phase)) => phase.has_out_of_step_backward = true,
    }
    state.session.memory.end_of_work();
    trace.passes += 1;
    trace.pending_nodes.clear();
    (trace.pass_has_started, trace.pass_is_probed) = (false, false);
    Some(())
}

/// Takes a snapshot of the graph, and returns a copy of the loss with probes for its nodes.
/// Returns `None`, with a warning, if the pass cannot be split.
fn attach_node_probes(
    state: &mut ThreadState,
    loss: &Tensor,
    end: Option<&Tensor>,
) -> Option<Tensor> {
    let probed = probe_graph(state, loss, end, None);
    let trace = &mut state.frame.trace;
    let (probed, snapshot) = probed
        .map_err(|reason| trace.warn(Warning::WholeBackward(reason)))
        .ok()?;
    trace.names = state.session.variables().names();
    (state.session.memory.running).update(|work| work.names = trace.names.clone());
    trace.snapshots.push(snapshot);
    Some(probed)
}

/// Returns a copy of `root` with probes, and a snapshot of its graph, or the reason why not. In a
/// recomputed block, the nodes that no call created belong to the `enclosing` one.
pub(super) fn probe_graph(
    state: &mut ThreadState,
    root: &Tensor,
    end: Option<&Tensor>,
    enclosing: Option<CallId>,
) -> Result<(Tensor, GraphSnapshot), String> {
    let trace = &mut state.frame.trace;
    if trace.id_source.is_none() {
        return Err("the meter cannot read tensor ids in this version of candle".to_owned());
    }
    let (mut snapshot, tensors) = GraphSnapshot::take(root, &trace.calls.owners, &[]);
    snapshot.give_unowned_to(enclosing.unwrap_or_default());
    let points = probe::points(snapshot.view(), &tensors, root)
        .ok_or("its layers are on more than one device")?;
    if enclosing.is_none() {
        state.inspect_graph(snapshot.view(), &tensors, true);
    }
    let trace = &mut state.frame.trace;
    if state.frame.step.is_some() && trace.has_device_time() {
        state.reruns.run_due(trace, snapshot.view(), &tensors);
    }
    let probed = probe::attach(trace, end, &points, root);
    Ok((
        probed.map_err(|error| format!("a probe failed: {error}"))?,
        snapshot,
    ))
}

/// Returns a copy of the loss with one probe, which marks where the pass ends.
fn attach_end_probe(trace: &mut Trace, loss: &Tensor, end: &Tensor) -> Option<Tensor> {
    let reason = |error| format!("a probe failed, so it includes the update too: {error}");
    probe::attach_end(trace, end, loss)
        .map_err(|error| trace.warn(Warning::WholeBackward(reason(error))))
        .ok()
}

/// Call this after a pass with probes: the time from here on goes to the meter, not to the last layer.
pub(crate) fn begin_probe_cleanup() {
    local::with_active_trace(|trace| {
        if trace.has_detail() {
            trace.switch(Activity::Meter);
        }
    });
}

/// Looks at the gradients of a pass that has ended.
pub(crate) fn inspect_gradients(
    pass: &BackwardGuard,
    loss: &Tensor,
    gradients: GradientSource<'_>,
) {
    local::with_active(|state| {
        pass.span.as_ref().and(state.frame.step.as_ref())?;
        let optimizers = local::optimizers();
        state.check_gradients(loss, gradients, &optimizers);
        state.add_coverage(gradients, || optimizers)
    });
}
