//! Cuts a graph's operations, in the order in which they run, into a chain of stages. It cuts where
//! few tensors are live, since those are what a recomputed segment must keep.

use std::collections::BTreeSet;
use std::ops::Range;

use super::problem::Stage;

/// A stage is cut further only if it has more operations than this.
const LONG_STAGE_OPERATIONS: usize = 32;
/// It must also have more than one in this many of all the operations.
const LONG_STAGE_SHARE: usize = 16;
/// Each round of cuts allows the next higher number of live tensors, so this many are plenty.
const CUT_ROUNDS: usize = 64;

/// A node of the graph that is computed from others.
pub(super) struct Operation {
    /// Its index in the file.
    pub(super) node: usize,
    /// The size of its result.
    pub(super) bytes: u64,
    pub(super) flops: f64,
    pub(super) is_recomputable: bool,
}

pub(super) struct Schedule {
    operations: Vec<Operation>,
    /// For each operation, the position of the last one that needs its result.
    last_use: Vec<usize>,
}

impl Schedule {
    /// `operations` are in topological order, and `inputs[node]` lists the nodes that a node reads.
    pub(super) fn new(operations: Vec<Operation>, inputs: &[Vec<usize>]) -> Self {
        let mut by_node = vec![0; inputs.len()];
        for (position, operation) in operations.iter().enumerate() {
            by_node[operation.node] = position;
            for &input in &inputs[operation.node] {
                by_node[input] = position;
            }
        }
        // The last result is needed after the end.
        if let Some(last) = operations.last() {
            by_node[last.node] = operations.len();
        }
        Self {
            last_use: operations
                .iter()
                .map(|operation| by_node[operation.node])
                .collect(),
            operations,
        }
    }

    /// The sum of `weight` over the results that are live just before each position, and at the
    /// end.
    fn live(&self, weight: impl Fn(&Operation) -> u64) -> Vec<u64> {
        let (mut live, mut freed) = (vec![0], vec![0; self.operations.len() + 1]);
        for (position, operation) in self.operations.iter().enumerate() {
            freed[self.last_use[position]] += weight(operation);
            live.push(live[position] + weight(operation) - freed[position]);
        }
        live
    }

    /// Cuts wherever at most one tensor is live, and around each operation that must not be
    /// recomputed. A stage that is still long, as under a mask that every block reads, is cut
    /// wherever the fewest tensors are live.
    fn cuts(&self) -> Vec<usize> {
        let count = self.operations.len();
        let live = self.live(|operation| u64::from(operation.bytes > 0));
        let is_cut = |&position: &usize| {
            live[position] <= 1
                || !self.operations[position - 1].is_recomputable
                || !self.operations[position].is_recomputable
        };
        let mut cuts: BTreeSet<_> = (1..count).filter(is_cut).chain([0, count]).collect();
        let longest = LONG_STAGE_OPERATIONS.max(count / LONG_STAGE_SHARE);
        for _ in 0..CUT_ROUNDS {
            let stages = cuts.iter().zip(cuts.iter().skip(1));
            let long = stages.filter(|(start, end)| *end - *start > longest);
            let interiors: Vec<_> = long.map(|(start, &end)| start + 1..end).collect();
            for interior in interiors {
                let fewest = live[interior.clone()].iter().min();
                cuts.extend(interior.filter(|&position| Some(&live[position]) == fewest));
            }
        }
        cuts.into_iter().collect()
    }

    pub(super) fn stages(&self) -> Vec<Stage> {
        let (cuts, live_bytes) = (self.cuts(), self.live(|operation| operation.bytes));
        let stage_at = |position: usize| cuts.partition_point(|&cut| cut <= position) - 1;
        let stage = |range: Range<usize>| {
            let operations = || self.operations[range.clone()].iter();
            Stage {
                cost: operations().fold(0.0, |sum, operation| sum + operation.flops),
                saved_bytes: operations().map(|operation| operation.bytes).sum(),
                pair_bytes: live_bytes[range.start] + live_bytes[range.end],
                outputs: operations()
                    .zip(&self.last_use[range.clone()])
                    .filter(|&(_, &last_use)| last_use >= range.end)
                    .map(|(operation, &last_use)| (stage_at(last_use), operation.bytes))
                    .collect(),
                is_recomputable: operations().all(|operation| operation.is_recomputable),
                nodes: operations().map(|operation| operation.node).collect(),
            }
        };
        cuts.windows(2)
            .map(|pair| stage(pair[0]..pair[1]))
            .collect()
    }
}
