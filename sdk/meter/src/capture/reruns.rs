//! Times forward operators on a GPU, by running some of them again between two events.

use candle_core::Tensor;
use rustc_hash::{FxHashMap, FxHashSet};

use super::mark::Activity;
use super::trace::Trace;
use crate::graph::{SnapshotView, can_rerun, rerun};

/// With more signatures than this, the counts start again.
const MAX_SIGNATURES: usize = 1 << 16;

/// How many detailed graphs have had each [signature](SnapshotView::signature).
#[derive(Default)]
pub(super) struct Reruns(FxHashMap<u64, u64>);

impl Reruns {
    /// Runs one node of each signature that is in its 1st, 2nd, 4th, 8th graph and so on. A model's
    /// equal layers therefore cost one. Shapes that never repeat make each detailed step cost more,
    /// and the sampler then details fewer.
    pub(super) fn run_due(
        &mut self,
        trace: &mut Trace,
        graph: SnapshotView<'_>,
        tensors: &[&Tensor],
    ) {
        // With no kernel since the last event, this shows the worker what an event itself costs.
        trace.switch(Activity::Meter);
        trace.switch(Activity::Meter);
        if self.0.len() > MAX_SIGNATURES {
            self.0.clear();
        }
        let mut seen = FxHashSet::default();
        for (node, tensor) in graph.nodes.iter().zip(tensors) {
            if !can_rerun(tensor) || graph.is_view(node) || !tensor.device().is_cuda() {
                continue;
            }
            let signature = graph.signature(node);
            if !seen.insert(signature) {
                continue;
            }
            let count = self.0.entry(signature).or_default();
            *count += 1;
            if count.is_power_of_two() {
                trace.time_rerun(node.tensor_id, || matches!(rerun(tensor), Some(Ok(_))));
            }
        }
    }
}
