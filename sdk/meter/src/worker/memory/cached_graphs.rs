//! Detects results that were computed before a step and stored with their graphs, and gives the
//! finding `cached-graphs`.

use candle_meter_analysis::cell;
use candle_meter_record::{Finding, FindingCode, Memory};
use rustc_hash::FxHashSet;

use crate::capture::Trace;
use crate::graph::{Node, Role};

/// A result's graph must be this many times as large as the result.
const MIN_GRAPH_RATIO: u64 = 4;
/// The graphs that were seen, or all that is held besides the model, must have this size.
const MIN_BYTES: u64 = 32 << 20;

#[derive(Default)]
pub(super) struct CachedGraphDetector {
    /// The first id of the last detailed training step.
    last_start: Option<usize>,
    /// The newest old node of the last step that had some, and the size of all such graphs so far.
    last_result: Option<usize>,
    seen_bytes: u64,
}

impl CachedGraphDetector {
    /// A graph that reaches into the step before is a state that was not detached, and one that
    /// every step shares is a view of the weights. Neither is a cache.
    pub(super) fn add<'a>(
        &mut self,
        trace: &Trace,
        step: u64,
        account: &Memory,
        path: impl Fn(usize) -> Option<&'a str>,
    ) -> Option<Finding> {
        let graph = trace.snapshots.iter().next()?;
        let start = trace
            .marks
            .iter()
            .find_map(|mark| mark.position.boundary())?;
        let last_start = self.last_start.replace(start)?;
        let is_old = |node: &&Node| node.role == Role::Differentiated && node.tensor_id < start;
        let newest = graph
            .nodes
            .iter()
            .filter(is_old)
            .map(|node| node.tensor_id)
            .max()?;
        let own = graph
            .nodes
            .iter()
            .filter(is_old)
            .filter(|node| !graph.is_view(node));
        let graph_bytes: u64 = own.map(|node| node.bytes).sum();

        let (mut results, mut result_bytes, mut layer) = (FxHashSet::default(), 0, None);
        for node in graph.nodes.iter().filter(|node| node.tensor_id > start) {
            for result in graph.inputs(node).filter(is_old) {
                result_bytes += u64::from(results.insert(result.tensor_id)) * result.bytes;
                layer = layer.or(path(node.owner.index()));
            }
        }
        if newest > last_start || graph_bytes < MIN_GRAPH_RATIO * result_bytes.max(1) {
            return None;
        }
        let is_another = self
            .last_result
            .replace(newest)
            .is_some_and(|last| last != newest);
        self.seen_bytes += u64::from(is_another) * graph_bytes;
        if !is_another || self.seen_bytes.max(account.other_bytes.unwrap_or(0)) < MIN_BYTES {
            return None;
        }
        let held = account.other_bytes.map(|bytes| {
            format!(
                " The program holds {} besides its model and its optimizer.",
                cell::bytes(Some(bytes))
            )
        });
        let message = format!(
            "Steps train on stored results that still have their graphs. At step {step}, {} of \
             results entered {}, and kept {} of activations alive.{} Call `detach()` on a result \
             before you store it.",
            cell::bytes(Some(result_bytes)),
            layer.map_or("the model".to_owned(), |layer| format!("`{layer}`")),
            cell::bytes(Some(graph_bytes)),
            held.unwrap_or_default(),
        );
        Some(
            Finding::new(FindingCode::CachedGraphs, message)
                .in_layer(layer)
                .since(step),
        )
    }
}
