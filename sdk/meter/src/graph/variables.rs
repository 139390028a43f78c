//! Finds the variables that a tensor depends on.

use std::collections::BinaryHeap;

use candle_core::Tensor;

use super::ids::tensor_id;
use super::op_reader::operator;
use super::operator::inputs;

/// Every variable that `root` depends on, some perhaps more than once.
pub(crate) fn find_variables(root: &Tensor) -> Vec<&Tensor> {
    newest_first(root).unwrap_or_else(|| {
        let mut nodes = root.sorted_nodes();
        nodes.retain(|node| node.is_variable());
        nodes
    })
}

/// A node is newer than its inputs, so in this order all visits to a node come together. That needs
/// no set of visited nodes, which is most of what `sorted_nodes` costs.
fn newest_first(root: &Tensor) -> Option<Vec<&Tensor>> {
    let (mut found, mut nodes) = (Vec::new(), vec![root]);
    let (mut waiting, mut last) = (BinaryHeap::from([(tensor_id(root), 0)]), None);
    while let Some((id, index)) = waiting.pop() {
        let node = nodes[index];
        if last.replace(node.id()) == Some(node.id()) {
            continue;
        }
        for input in inputs(operator(node)?)? {
            if input.is_variable() {
                found.push(input);
            } else if tensor_id(input) >= id {
                return None;
            } else if input.track_op() {
                waiting.push((tensor_id(input), nodes.len()));
                nodes.push(input);
            }
        }
    }
    Some(found)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use candle_core::{Device, Var};

    use super::*;

    #[test]
    fn each_node_of_a_residual_stack_is_walked_once() -> candle_core::Result<()> {
        let weights: Vec<_> = (0..64)
            .map(|_| Var::new(1f32, &Device::Cpu).unwrap())
            .collect();
        let input = Tensor::new(0f32, &Device::Cpu)?;
        let output = (weights.iter()).try_fold(input, |x, weight| x.mul(weight)?.tanh()? + x)?;
        let found = newest_first(&output).unwrap();
        assert_eq!(found.len(), 64);
        let found: BTreeSet<_> = found.into_iter().map(tensor_id).collect();
        assert_eq!(
            found,
            weights.iter().map(|weight| tensor_id(weight)).collect()
        );
        Ok(())
    }
}
