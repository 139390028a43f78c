//! Finds the frozen product beside an adapter such as LoRA. It uses no variable, and comes before
//! the adapter's first, so nothing else would tell its module.

use candle_meter_record::Operator;

use super::modules::Scope;
use super::pass::Pass;

/// Enough for two linear layers with their reshapes, a dropout, a scale and changes of type.
const MAX_BRANCH_NODES: usize = 16;

/// If the node at `sum` adds a frozen product and an adapter with the same input, gives it, the
/// frozen branch and the end of the adapter's to the module around the adapter's weights.
pub(super) fn extend(pass: Pass<'_>, scope: Scope<'_>, modules: &mut [Option<usize>], sum: usize) {
    let (Operator::Add, None, &[left, right]) = (pass.op(sum), modules[sum], pass.inputs(sum))
    else {
        return;
    };
    let (left, right) = (chain(pass, left), chain(pass, right));
    let Some(fork) = left.iter().find(|node| right.contains(node)) else {
        return;
    };
    let [left, right] = [&left, &right].map(|chain| {
        let branch = chain.iter().take_while(|&node| node != fork);
        let positions = branch.filter_map(|node| pass.nodes.binary_search(node).ok());
        positions.collect::<Vec<_>>()
    });
    let module_of = |branch: &[usize]| {
        let own = branch.iter().filter_map(|&position| modules[position]);
        own.reduce(|a, b| scope.common(a, b))
    };
    let ((Some(module), None, _, frozen) | (None, Some(module), frozen, _)) =
        (module_of(&left), module_of(&right), &left, &right)
    else {
        return;
    };
    if module != scope.base
        && frozen
            .iter()
            .any(|&position| pass.op(position).is_product())
    {
        modules[sum] = Some(module);
        for branch in [left, right] {
            let free = branch
                .iter()
                .take_while(|&&position| modules[position].is_none());
            for &position in &branch[..free.count()] {
                modules[position] = Some(module);
            }
        }
    }
}

/// The node and those before it, for as long as each has one input that is no weight or constant.
fn chain(pass: Pass<'_>, last: usize) -> Vec<usize> {
    let graph = pass.graph;
    let only_input = |&node: &usize| {
        let mut data = graph.inputs(node).iter().filter(|&&input| {
            graph.nodes[input].variable.is_none() && graph.nodes[input].op != Operator::Constant
        });
        data.next().filter(|_| data.next().is_none()).copied()
    };
    let nodes = std::iter::successors(Some(last), only_input);
    nodes.take(MAX_BRANCH_NODES).collect()
}
