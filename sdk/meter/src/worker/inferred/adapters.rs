//! Finds the frozen product that an adapter such as LoRA belongs to. It uses no variable, so nothing
//! else would tell its module.

use candle_meter_record::Operator;

use super::modules::Scope;
use super::pass::Pass;
use crate::worker::step_graph::StepGraph;

/// Enough for two linear layers with their reshapes, a dropout, a scale and changes of type.
const MAX_BRANCH_NODES: usize = 16;

/// If the node at `sum` adds a frozen product and an adapter with the same input, gives it, the
/// frozen branch and the end of the adapter's to the module around the adapter's weights.
///
/// If that input is not tracked, the frozen branch is only a constant, whose node is returned.
pub(super) fn extend_parallel(
    pass: Pass<'_>,
    scope: Scope<'_>,
    modules: &mut [Option<usize>],
    sum: usize,
) -> Option<usize> {
    let (Operator::Add, None, &[left, right]) = (pass.op(sum), modules[sum], pass.inputs(sum))
    else {
        return None;
    };
    let (graph, mut chains) = (pass.graph, [left, right].map(|last| chain(pass, last)));
    let fork = chains[0]
        .iter()
        .copied()
        .find(|node| chains[1].contains(node));
    for chain in &mut chains {
        chain.retain(|&node| Some(node) > fork);
    }
    let [left, right] = &chains;
    let ((Some(module), None, adapter, frozen) | (None, Some(module), frozen, adapter)) = (
        module_of(pass, scope, modules, left),
        module_of(pass, scope, modules, right),
        left,
        right,
    ) else {
        return None;
    };
    let untracked = match (fork, &frozen[..]) {
        _ if module == scope.base => return None,
        (Some(_), _) if frozen.iter().any(|&node| graph.nodes[node].op.is_product()) => None,
        (None, &[constant]) if is_untracked_product(graph, constant, adapter) => Some(constant),
        _ => return None,
    };
    modules[sum] = Some(module);
    for branch in [adapter, frozen] {
        for position in positions(pass, branch) {
            if modules[position].is_some() {
                break;
            }
            modules[position] = Some(module);
        }
    }
    untracked
}

/// A residual sum looks much the same, but its branch is not linear, or begins at that constant.
fn is_untracked_product(graph: &StepGraph<'_>, constant: usize, adapter: &[usize]) -> bool {
    use Operator::*;
    let (result, ops) = (
        &graph.nodes[constant],
        adapter.iter().map(|&node| &graph.nodes[node].op),
    );
    let is_linear = |op: &Operator| {
        op.is_product() || matches!(op, Reshape | Transpose | Copy | ToDtype | Affine | Mul)
    };
    let mut inputs = adapter.iter().flat_map(|&node| graph.inputs(node));
    result.op == Constant
        && result.mark.is_some()
        && !graph.is_broadcast(constant)
        && ops.clone().all(is_linear)
        && ops.filter(|op| op.is_product()).count() == 2
        && inputs.all(|&input| graph.nodes[input].storage != result.storage)
}

/// If the node at `product` uses a [merged weight](merged_weight), gives both and a frozen bias to
/// the module around the adapter's weights.
pub(super) fn extend_merged(
    pass: Pass<'_>,
    scope: Scope<'_>,
    modules: &mut [Option<usize>],
    product: usize,
) -> Option<()> {
    let graph = pass.graph;
    if !pass.op(product).is_product() || modules[product].is_some() {
        return None;
    }
    let weight = (pass.inputs(product).iter()).find_map(|&input| merged_weight(graph, input))?;
    let module = module_of(pass, scope, modules, &weight)?;
    let ends_layer = |&position: &usize| match *pass.inputs(position) {
        [x, ..] if x != pass.nodes[position - 1] => false,
        [_] => *pass.op(position) == Operator::Reshape,
        [_, bias] => *pass.op(position) == Operator::Add && graph.is_broadcast(bias),
        _ => false,
    };
    let end = (product + 1..pass.nodes.len())
        .take(2)
        .take_while(ends_layer);
    for position in positions(pass, &weight).chain([product]).chain(end) {
        modules[position].get_or_insert(module);
    }
    Some(())
}

/// If the node is a view of a frozen weight plus a product of two weights, returns all from it back
/// to that product.
pub(in crate::worker) fn merged_weight(graph: &StepGraph<'_>, node: usize) -> Option<Vec<usize>> {
    let is_weight = |input: usize| graph.nodes[input].variable.is_some();
    let origin = |node: usize, op: Operator| {
        let origin = graph.with_sole_inputs(node).last()?;
        let inputs = <[usize; 2]>::try_from(graph.inputs(origin)).ok()?;
        (graph.nodes[origin].op == op).then_some(inputs)
    };
    let is_update_of = |&(update, frozen): &(usize, usize)| {
        origin(update, Operator::Matmul).is_some_and(|factors| factors.into_iter().all(is_weight))
            && (is_weight(frozen) || graph.nodes[frozen].op == Operator::Constant)
            && !graph.is_broadcast(frozen)
    };
    let [a, b] = origin(node, Operator::Add)?;
    let (update, _) = [(a, b), (b, a)].into_iter().find(is_update_of)?;
    let views = graph.with_sole_inputs(node);
    Some(views.chain(graph.with_sole_inputs(update)).collect())
}

/// The innermost module that has all those of the nodes, if any has one.
fn module_of(
    pass: Pass<'_>,
    scope: Scope<'_>,
    modules: &[Option<usize>],
    nodes: &[usize],
) -> Option<usize> {
    let own = positions(pass, nodes).filter_map(|position| modules[position]);
    own.reduce(|a, b| scope.common(a, b))
}

fn positions(pass: Pass<'_>, nodes: &[usize]) -> impl Iterator<Item = usize> {
    (nodes.iter()).filter_map(move |node| pass.nodes.binary_search(node).ok())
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
