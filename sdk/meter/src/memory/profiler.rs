//! Decides which backward passes get an account: the first, and any that holds more.

use crate::graph::{Role, SnapshotList};

/// A pass must exceed the last by this share of it, so that a growing run has only so many.
const MIN_RISE: f64 = 0.02;
/// The meter's own memory varies by about this much.
const MIN_RISE_BYTES: u64 = 256 << 10;

#[derive(Default)]
pub(crate) struct MemoryProfiler {
    /// The size of the graph, and the allocated bytes, of the largest passes so far.
    largest: Option<(u64, u64)>,
}

impl MemoryProfiler {
    /// Whether the pass of the last of the `graphs` should get an account. If so, later passes are
    /// compared with it.
    pub(crate) fn is_new_peak(
        &mut self,
        graphs: &SnapshotList,
        allocated_bytes: Option<u64>,
    ) -> bool {
        let Some(graph) = graphs.iter().next_back() else {
            return false;
        };
        let graph_bytes = graph
            .with_role(Role::Differentiated)
            .map(|node| node.bytes)
            .sum();
        let allocated_bytes = allocated_bytes.unwrap_or(0);
        let exceeds = |bytes: u64, most: u64| bytes as f64 > (1.0 + MIN_RISE) * most as f64;
        let is_new_peak = self.largest.is_none_or(|(graph, allocated)| {
            exceeds(graph_bytes, graph) || exceeds(allocated_bytes, allocated + MIN_RISE_BYTES)
        });
        if is_new_peak {
            let (graph, allocated) = self.largest.unwrap_or_default();
            self.largest = Some((graph_bytes.max(graph), allocated_bytes.max(allocated)));
        }
        is_new_peak
    }
}
