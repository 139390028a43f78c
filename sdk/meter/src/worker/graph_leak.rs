//! Detects a graph that grows because it stays attached to those of earlier steps, and gives the
//! finding `graph-growth`.

use candle_meter_analysis::cell;
use candle_meter_record::{Finding, FindingCode};

use crate::capture::Trace;
use crate::graph::{CallId, Role};

/// The number of nodes from earlier steps must have grown in this many detailed steps in a row. The
/// first five steps are all detailed, and the first has no such nodes.
const MIN_RISES: u32 = 4;

#[derive(Default)]
pub(super) struct GraphLeakDetector {
    /// The id of the newest tensor in the last detailed step's graph.
    newest: usize,
    nodes: usize,
    rises: u32,
    since_step: u64,
}

impl GraphLeakDetector {
    /// Checks a detailed step. `path` gives the layer of a call.
    pub(super) fn add<'a>(
        &mut self,
        trace: &Trace,
        step: u64,
        path: impl Fn(CallId) -> Option<&'a str>,
    ) -> Option<Finding> {
        let first = trace.snapshots.iter().next()?;
        let nodes: Vec<_> = first.with_role(Role::Differentiated).collect();
        let cutoff = self.newest;
        let old = || nodes.iter().filter(|node| node.tensor_id <= cutoff);
        let inherited = old().count();
        let all = trace.snapshots.iter().flat_map(|snapshot| snapshot.nodes);
        self.newest = all.map(|node| node.tensor_id).fold(cutoff, usize::max);
        let grew = inherited > std::mem::replace(&mut self.nodes, inherited);
        self.rises = if grew {
            self.rises.saturating_add(1)
        } else {
            0
        };
        if self.rises == 1 {
            self.since_step = step;
        }
        if self.rises != MIN_RISES {
            return None;
        }
        // The walk lists a node after its inputs, so the next new node has an old one as an input.
        let last_old = nodes.iter().rposition(|node| node.tensor_id <= cutoff)?;
        let mut later = nodes[last_old..].iter();
        let layer = later
            .find(|node| node.tensor_id > cutoff)
            .and_then(|node| path(node.owner));
        let message = format!(
            "The graph grows from step to step. At step {step}, {inherited} of its {} operations, \
             with {}, were from earlier steps, and entered this step {}. Call `detach()` on what \
             is kept for the next step, such as a hidden state or a cache.",
            nodes.len(),
            cell::bytes(Some(old().map(|node| node.bytes).sum())),
            layer.map_or("outside every layer".to_owned(), |layer| format!(
                "at `{layer}`"
            )),
        );
        Some(
            Finding::new(FindingCode::GraphGrowth, message)
                .in_layer(layer)
                .since(self.since_step),
        )
    }
}
