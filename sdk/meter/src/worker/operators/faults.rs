//! Divides a step's page faults among its slices.
//!
//! They are counted after each slow node of the backward pass, and at both ends of a forward pass. Between
//! two counts, an operator's share is that of the bytes which it allocates.

use crate::capture::{Activity, Trace};
use crate::worker::slices::{Content, Slice};
use crate::worker::step_graph::StepGraph;

/// The faults of each of the `slices`, which are in the order of their marks.
pub(super) fn by_slice(trace: &Trace, graph: &StepGraph<'_>, slices: &[Slice]) -> Vec<u64> {
    let allocated = |slice: &Slice| match (slice.content, trace.marks[slice.mark].activity) {
        (Content::Node(node), Activity::Backward(_)) => {
            graph.nodes[node].work.backward.allocated_bytes
        }
        (Content::Node(node), _) => graph.nodes[node].work.forward.allocated_bytes,
        (Content::Untracked(_), _) => 0.0,
    };
    let first_after = |mark: usize| slices.partition_point(|slice| slice.mark < mark);
    let mut faults = vec![0; slices.len()];
    for (from, to) in trace
        .fault_counts
        .iter()
        .zip(trace.fault_counts.iter().skip(1))
    {
        let range = first_after(from.mark)..first_after(to.mark);
        // The added byte shares them equally among slices that are not known to allocate.
        let weights = slices[range.clone()]
            .iter()
            .map(|slice| allocated(slice) + 1.0);
        let per_byte = to.faults.saturating_sub(from.faults) as f64 / weights.clone().sum::<f64>();
        let (mut bytes, mut given) = (0.0, 0);
        for (own, weight) in faults[range].iter_mut().zip(weights) {
            bytes += weight;
            *own = (bytes * per_byte).round() as u64 - given;
            given += *own;
        }
    }
    faults
}
