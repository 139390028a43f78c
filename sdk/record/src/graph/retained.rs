//! The memory that a graph holds from its forward pass until it is dropped.

use super::{Graph, Node, Operator};

/// What one node adds to its graph's memory. A view and a variable add nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Retained {
    /// An operator's result, or a constant such as a batch or a mask.
    pub bytes: f64,
    /// A weight that is no variable. The model holds it with or without the graph.
    pub frozen_bytes: f64,
}

impl Graph {
    /// The memory of each node.
    pub fn retained(&self) -> Vec<Retained> {
        let is_frozen = self.frozen_weights();
        let mut all = vec![Retained::default(); self.nodes.len()];
        for (index, (node, work)) in self
            .nodes
            .iter()
            .zip(self.forward_work(|_, _| {}))
            .enumerate()
        {
            let storage = (node.storage as usize).min(index);
            match node.op {
                Operator::Variable => {}
                // Only the views of a constant's storage are known, so the largest stands for it.
                Operator::Constant if self.nodes[storage].op == Operator::Constant => {
                    let Retained {
                        bytes,
                        frozen_bytes,
                    } = &mut all[storage];
                    let size = node.distinct_bytes().max(*bytes).max(*frozen_bytes);
                    (*bytes, *frozen_bytes) = match is_frozen[index] || *frozen_bytes > 0.0 {
                        true => (0.0, size),
                        false => (size, 0.0),
                    };
                }
                _ if storage == index => all[index].bytes = node.bytes().max(work.allocated_bytes),
                _ => {}
            }
        }
        all
    }

    /// Whether each node is computed from variables alone.
    pub(super) fn weights(&self) -> Vec<bool> {
        let mut is_weight = Vec::<bool>::with_capacity(self.nodes.len());
        for node in &self.nodes {
            let is_of_weight = |&input: &u32| is_weight.get(input as usize) == Some(&true);
            let is_derived = !node.inputs.is_empty() && node.inputs.iter().all(is_of_weight);
            is_weight.push(node.op == Operator::Variable || is_derived);
        }
        is_weight
    }

    /// Whether each node is a constant that is used as a weight: a matrix that data is multiplied
    /// with, a convolution's kernel, or one to which an adapter's product is added.
    pub(super) fn frozen_weights(&self) -> Vec<bool> {
        let (is_weight, mut is_frozen) = (self.weights(), vec![false; self.nodes.len()]);
        let is_matrix = |node: &Node| node.dims.len() == 2 || node.strides.first() == Some(&0);
        for node in &self.nodes {
            let (&[a, b], &[first, second]) = (&node.inputs[..], &self.inputs(node)[..]) else {
                continue;
            };
            let is_update = |index: u32, input: &Node| {
                is_weight[index as usize] && input.dims.len() == 2 && !input.strides.contains(&0)
            };
            let weight = match node.op {
                Operator::Add if is_update(b, second) => a,
                Operator::Add if is_update(a, first) => b,
                Operator::Matmul if !is_matrix(second) => continue,
                _ if node.op.is_product() && !is_weight[a as usize] => b,
                _ => continue,
            };
            is_frozen[weight as usize] = self.nodes[weight as usize].op == Operator::Constant;
        }
        is_frozen
    }
}
