//! Times recomputed blocks. The layer calls of a block's second run are matched with those of its
//! first, so that its layers get the same rows, names and backward times as if it had been kept.

use candle_core::Tensor;
use candle_meter_record::clock;

use super::backward::probe_graph;
use super::local::{self, SpanGuard};
use super::mark::Activity;
use super::scope_id::ScopeId;
use super::thread_state::Interest;
use crate::graph::{CallId, GraphSnapshot};

/// Where in a trace a block first ran.
#[derive(Clone, Copy)]
pub(crate) struct BlockPosition {
    trace: ScopeId,
    pub(crate) call: CallId,
    /// The index of the first layer call inside the block.
    first_inner_call: usize,
}

/// The position of a block that starts now, or `None` if layers are not being recorded.
pub(crate) fn block_position() -> Option<BlockPosition> {
    local::with_active(|state| {
        let trace = state.trace_mut();
        let (call, first_inner_call) = match trace.activity() {
            Activity::Forward(call) => (call, trace.calls.len()),
            Activity::Recompute(call) => (call, trace.next_replayed_call),
            _ => return None,
        };
        trace.has_detail().then_some(BlockPosition {
            trace: trace.id,
            call,
            first_inner_call,
        })
    })
}

/// Takes a snapshot of a block's graph before it is dropped. `proxies` are the ids of the variables
/// that are only copies of the block's inputs, and so are not parameters.
pub(crate) fn snapshot_dropped_graph(output: &Tensor, proxies: &[usize]) {
    local::with_active(|state| {
        let trace = state.trace_mut();
        (trace.has_detail() && matches!(trace.activity(), Activity::Forward(_))).then(|| {
            let start = clock::now();
            let (snapshot, tensors) =
                GraphSnapshot::take(output, &state.frame.trace.calls.owners, proxies);
            state.inspect_graph(snapshot.view(), &tensors, false);
            let trace = state.trace_mut();
            trace.untimed_cost += clock::since(start);
            trace.dropped_snapshots.push(snapshot);
        })
    });
}

/// Begins a block's second run, whose layers must not count as new calls. The run is timed as a
/// whole if the block first ran in another trace, or if the backward pass is not metered.
pub(crate) fn begin_replay(position: Option<BlockPosition>) -> Option<SpanGuard> {
    let span = local::with_active(|state| {
        if !state.frame.trace.has_detail() && !matches!(state.interest(), Interest::Record) {
            return None;
        }
        let trace = state.trace_mut();
        let is_metered = matches!(trace.activity(), Activity::Backward(_));
        let (call, first_inner_call) = match position {
            Some(at) if is_metered && at.trace == trace.id => (at.call, at.first_inner_call),
            _ => (CallId::UNOWNED, usize::MAX),
        };
        trace.next_replayed_call = first_inner_call;
        let span = trace.begin(Activity::Meter)?;
        trace.cross_layer_boundary(Activity::Recompute(call));
        Some(span)
    });
    span.map(SpanGuard::new)
}

/// Returns a copy of `root` with probes that split a block's own backward pass, if the
/// pass around it is being split.
pub(crate) fn attach_inner_probes(root: &Tensor) -> Option<(SpanGuard, Tensor)> {
    let (span, probed) = local::with_active(|state| {
        let trace = state.trace_mut();
        let call = match trace.activity() {
            Activity::Backward(call) if trace.pass_is_probed => call,
            _ => return None,
        };
        let span = trace.begin(Activity::Meter)?;
        let probed = probe_graph(state, root, None, Some(call)).map(|(probed, snapshot)| {
            state.trace_mut().rebuilt_snapshots.push(snapshot);
            probed
        });
        state.trace_mut().switch(Activity::Backward(call));
        Some((span, probed.unwrap_or_else(|_| root.clone())))
    })?;
    Some((SpanGuard::new(span), probed))
}
