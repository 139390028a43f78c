//! Orders a graph's nodes so that each comes after its inputs, or finds a cycle. Nothing here
//! recurses, so a deep graph cannot overflow the stack.

use std::collections::BTreeSet;
use std::iter::successors;

use pathfinding::directed::cycle_detection::brent;

/// Orders the nodes, where `inputs[node]` lists the nodes that it reads. The order is as near to
/// the nodes' numbering as the edges allow. The error is a cycle, with its first node repeated at
/// the end.
///
/// This is Kahn's algorithm, always taking the lowest ready node. A plan depends on the order, and
/// the sorts in `petgraph` and `pathfinding` cannot be told how to break ties, so they are not
/// used.
pub(super) fn topological_order(inputs: &[Vec<usize>]) -> Result<Vec<usize>, Vec<usize>> {
    let mut readers = vec![Vec::new(); inputs.len()];
    for (node, inputs) in inputs.iter().enumerate() {
        for &input in inputs {
            readers[input].push(node);
        }
    }
    let mut pending_inputs: Vec<_> = inputs.iter().map(Vec::len).collect();
    // Nodes with no inputs go first, so that a late one does not delay the nodes that read it.
    let priority = |node: usize| (!inputs[node].is_empty(), node);
    let sources = (0..inputs.len()).filter(|&node| inputs[node].is_empty());
    let mut ready: BTreeSet<_> = sources.map(priority).collect();
    let mut order = Vec::new();
    while let Some((_, node)) = ready.pop_first() {
        order.push(node);
        for &reader in &readers[node] {
            pending_inputs[reader] -= 1;
            if pending_inputs[reader] == 0 {
                ready.insert(priority(reader));
            }
        }
    }
    let is_blocked = |node: &usize| pending_inputs[*node] > 0;
    let Some(start) = (0..inputs.len()).find(is_blocked) else {
        return Ok(order);
    };

    // Every blocked node has a blocked input, so following those must lead into a cycle.
    let blocked_input = |inputs: &Vec<usize>| inputs.iter().copied().find(is_blocked);
    let blockers: Vec<_> = inputs.iter().map(blocked_input).collect();
    let (length, first, _) = brent(Some(start), |node| blockers[node?]);
    let mut cycle: Vec<_> = successors(first, |&node| blockers[node])
        .take(length + 1)
        .collect();
    cycle.reverse();
    Err(cycle)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_is_as_near_to_the_numbering_as_the_edges_allow() {
        let inputs = [vec![], vec![5], vec![3], vec![0], vec![0], vec![]];
        assert_eq!(topological_order(&inputs), Ok(vec![0, 5, 1, 3, 2, 4]));
    }

    #[test]
    fn a_cycle_is_given_along_its_edges_without_the_nodes_that_it_blocks() {
        let inputs = [vec![2], vec![3], vec![4, 1], vec![2], vec![]];
        assert_eq!(topological_order(&inputs), Err(vec![2, 3, 1, 2]));
    }

    #[test]
    fn a_deep_graph_does_not_overflow_the_stack() {
        let count = 100_000;
        let mut inputs: Vec<_> = (0..count).map(|node| vec![(node + 1) % count]).collect();
        assert_eq!(topological_order(&inputs).unwrap_err().len(), count + 1);
        inputs[count - 1].clear();
        assert_eq!(topological_order(&inputs), Ok((0..count).rev().collect()));
    }
}
