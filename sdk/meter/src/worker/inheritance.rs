//! A graph that carries on from the steps before.

use candle_meter_analysis::cell;
use candle_meter_record::{Finding, FindingCode};

use crate::capture::{CallId, Trace};

/// What a step inherits must have grown in so many detailed steps in a row. The first five are all
/// detailed, and the first inherits nothing.
const RISES: u32 = 4;

#[derive(Default)]
pub(super) struct Inheritance {
    /// The number of the newest tensor in the last detailed step's graph.
    newest: usize,
    nodes: usize,
    rises: u32,
    since_step: u64,
}

impl Inheritance {
    /// Takes a detailed step. `path` gives the layer of a call.
    pub(super) fn add<'a>(
        &mut self,
        trace: &Trace,
        step: u64,
        path: impl Fn(CallId) -> Option<&'a str>,
    ) -> Option<Finding> {
        let nodes = trace.surveys.iter().next()?.nodes;
        let horizon = self.newest;
        let old = || nodes.iter().filter(|node| node.ordinal <= horizon);
        let inherited = old().count();
        let all = trace.surveys.iter().flat_map(|survey| survey.nodes);
        self.newest = all.map(|node| node.ordinal).fold(horizon, usize::max);
        let grew = inherited > std::mem::replace(&mut self.nodes, inherited);
        self.rises = if grew {
            self.rises.saturating_add(1)
        } else {
            0
        };
        if self.rises == 1 {
            self.since_step = step;
        }
        if self.rises != RISES {
            return None;
        }
        // The walk lists a node after its inputs, so the next of this step's has taken an old one.
        let last_old = nodes.iter().rposition(|node| node.ordinal <= horizon)?;
        let mut later = nodes[last_old..].iter();
        let layer = later
            .find(|node| node.ordinal > horizon)
            .and_then(|node| path(node.owner));
        let message = format!(
            "The graph grows from step to step. At step {step}, {inherited} of its {} operations, \
             with {}, were from earlier steps, and came in {}. Call `detach()` on what is kept for \
             the next step, such as a hidden state or a cache.",
            nodes.len(),
            cell::bytes(Some(old().map(|node| node.bytes as u64).sum())),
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
