//! Finds where the graph starts afresh within a step, so that the layers before cannot be seen.

use std::ops::Range;

use candle_meter_record::{Operator, sort};

use crate::capture::Trace;
use crate::graph::CallId;
use crate::worker::step_graph::StepGraph;

/// A weight whose data was computed in this step, and is not tracked. That is the first layer after
/// a fused operation or a `detach`, or just the model's first.
pub(in crate::worker) struct Cut {
    /// The tensor id of the weight's variable.
    pub(in crate::worker) variable: usize,
    /// The call that uses the weight.
    pub(in crate::worker) call: CallId,
    /// The ids from the graph's previous node to the data, which is the last of them.
    pub(in crate::worker) untracked: Range<usize>,
}

/// In the order of their data.
pub(in crate::worker) fn find_cuts(trace: &Trace, graph: &StepGraph<'_>) -> Vec<Cut> {
    let mut previous = trace.calls.meter_ids.first().copied().unwrap_or(0);
    let (mut starts, mut cuts) = (Vec::with_capacity(graph.nodes.len()), Vec::new());
    for (index, node) in graph.nodes.iter().enumerate() {
        starts.push(previous + 1);
        if node.op.is_leaf() || node.variable.is_some() || node.mark.is_none() {
            continue;
        }
        previous = node.tensor_id;
        let &[a, b] = graph.inputs(index) else {
            continue;
        };
        let cut = |(weight, data): (usize, usize)| {
            let constant = &graph.nodes[data];
            let is_computed = constant.op == Operator::Constant && constant.mark.is_some();
            (is_computed && constant.dtype.is_float()).then_some(Cut {
                variable: graph.nodes[graph.nodes[weight].variable?].tensor_id,
                call: node.owner,
                untracked: starts[data]..constant.tensor_id + 1,
            })
        };
        cuts.extend([(a, b), (b, a)].into_iter().filter_map(cut));
    }
    sort::by(&mut cuts, |a, b| a.untracked.end.cmp(&b.untracked.end));
    cuts
}
