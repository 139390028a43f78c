//! Works out the memory of each stage of a pass, and of each node, from its graph.

use serde::{Deserialize, Serialize};

use super::stage::{Footprint, Stage, sum};
use crate::{Backend, Graph, Operator};

/// The graph of a pass as it would be with no block recomputed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    /// Its nodes have no layers.
    pub graph: Graph,
    /// The index of each node's stage. They never fall.
    pub stages: Vec<u32>,
    /// The kernels that ran it.
    pub backend: Backend,
}

/// The most that a pass holds while one node is computed or differentiated.
#[derive(Clone, Copy, Debug)]
pub struct NodeLevel {
    /// The node's index.
    pub node: usize,
    /// Whether this is its backward pass.
    pub is_backward: bool,
    /// On top of what was held before the pass.
    pub bytes: u64,
}

impl Graph {
    /// The most that a forward and a backward pass of it hold together, without the variables.
    pub fn peak_bytes(&self, backend: Backend) -> f64 {
        let levels = self.walk(backend).levels.into_iter();
        levels.map(|level| level.bytes).fold(0.0, f64::max) + self.retained_bytes()
    }

    /// What it holds at the end of its forward pass.
    pub fn retained_bytes(&self) -> f64 {
        self.retained().iter().map(|own| own.bytes).sum()
    }
}

impl Pass {
    /// Sets the footprints of the `stages`.
    pub fn measure(&self, stages: &mut [Stage]) {
        let (nodes, walk) = (&self.graph.nodes, self.graph.walk(self.backend));
        let mut own = vec![Footprint::default(); stages.len()];
        let mut reader = vec![None; nodes.len()];
        for (index, (node, retained)) in nodes.iter().zip(self.graph.retained()).enumerate() {
            let Some(stage) = self.stage(index, stages) else {
                continue;
            };
            add(&mut own[stage].saved_bytes, retained.bytes);
            add(&mut own[stage].leftover_bytes, walk.leftover_bytes[index]);
            if !node.op.is_leaf() {
                own[stage].output_bytes = node.bytes() as u64;
            }
            for input in node.inputs.iter().map(|&input| input as usize) {
                if nodes.get(input).is_some_and(|input| !input.op.is_leaf())
                    && self.stage(input, stages) != Some(stage)
                    && reader[input].replace(stage) != Some(stage)
                {
                    add(&mut own[stage].input_bytes, nodes[input].bytes());
                }
            }
        }

        let later_leftovers = later_sums(own.iter().map(|stage| stage.leftover_bytes));
        for level in walk.levels {
            let Some(stage) = self.stage(level.node, stages) else {
                continue;
            };
            let (own, bytes) = (
                &mut own[stage],
                (level.bytes as u64).saturating_sub(later_leftovers[stage]),
            );
            if bytes > own.working_bytes + own.gradient_bytes {
                own.gradient_bytes = bytes.min(level.variable_bytes as u64);
                own.working_bytes = bytes - own.gradient_bytes;
            }
        }
        for (stage, footprint) in stages.iter_mut().zip(own) {
            stage.footprint = footprint;
        }
    }

    /// The level at each operator of both passes, in order, with those `stages` recomputed that were.
    pub fn levels(&self, stages: &[Stage]) -> Vec<NodeLevel> {
        let (mut levels, mut retained, mut in_stage) = (Vec::new(), 0_u64, 0_u64);
        for (node, own) in self.graph.retained().into_iter().enumerate() {
            add(&mut in_stage, own.bytes);
            if !self.graph.nodes[node].op.is_leaf() {
                let bytes = retained.saturating_add(in_stage);
                levels.push(NodeLevel {
                    node,
                    is_backward: false,
                    bytes,
                });
            }
            if let Some(stage) = self
                .stage(node, stages)
                .filter(|&stage| Some(stage) != self.stage(node + 1, stages))
            {
                retained =
                    retained.saturating_add(stages[stage].retained_bytes(stages[stage].recomputed));
                in_stage = 0;
            }
        }
        let freed = stages
            .iter()
            .map(|stage| u64::from(stage.recomputed) * stage.footprint.leftover_bytes);
        let freed_later = later_sums(freed);
        for level in self.graph.walk(self.backend).levels {
            if let Some(stage) = self.stage(level.node, stages) {
                let rebuilt = u64::from(stages[stage].recomputed) * stages[stage].rebuilt_bytes();
                let working = (level.bytes as u64).saturating_sub(freed_later[stage]);
                levels.push(NodeLevel {
                    node: level.node,
                    is_backward: true,
                    bytes: sum([retained, rebuilt, working]),
                });
            }
        }
        levels
    }

    /// The size of each variable in the graph, and so of its gradient.
    pub fn variable_bytes(&self) -> impl Iterator<Item = u64> {
        let variables = self
            .graph
            .nodes
            .iter()
            .filter(|node| node.op == Operator::Variable);
        variables.map(|node| node.bytes() as u64)
    }

    /// The element type of its largest variable.
    pub fn weight_dtype(&self) -> Option<&str> {
        let variables = self
            .graph
            .nodes
            .iter()
            .filter(|node| node.op == Operator::Variable);
        Some(&variables.max_by_key(|node| node.bytes() as u64)?.dtype)
    }

    fn stage(&self, node: usize, stages: &[Stage]) -> Option<usize> {
        Some(*self.stages.get(node)? as usize).filter(|&stage| stage < stages.len())
    }
}

fn add(total: &mut u64, bytes: f64) {
    *total = total.saturating_add(bytes as u64);
}

/// For each of the `sizes`, the sum of those after it.
fn later_sums(sizes: impl DoubleEndedIterator<Item = u64>) -> Vec<u64> {
    let mut sum = 0_u64;
    let mut sums = Vec::new();
    for size in sizes.rev() {
        sums.push(sum);
        sum = sum.saturating_add(size);
    }
    sums.reverse();
    sums
}
