//! Finds the nodes of a norm, which does most of its work before it meets its first weight.

use candle_meter_record::Operator;

use super::pass::Pass;

/// If the node at `scale` multiplies a normalised tensor with a weight, gives the normalisation to
/// `module` too, and returns true.
pub(super) fn extend(
    pass: Pass<'_>,
    modules: &mut [Option<usize>],
    scale: usize,
    module: usize,
) -> bool {
    let Some(mut first) = start_of_normalisation(pass, modules, scale) else {
        return false;
    };
    let own = modules[scale..].iter();
    let mut last = scale + own.take_while(|&&own| own == Some(module)).count() - 1;
    (first, last) = with_layout_changes(pass, modules, first, last).unwrap_or((first, last));
    modules[first..=last].fill(Some(module));
    true
}

/// Goes back from the `scale` through each part of the graph that combines one tensor with a sum
/// over it, as subtracting a mean and dividing by a deviation do.
fn start_of_normalisation(
    pass: Pass<'_>,
    modules: &[Option<usize>],
    scale: usize,
) -> Option<usize> {
    let is_data = |input: &usize| {
        let node = &pass.graph.nodes[*input];
        node.variable.is_none() && node.op != Operator::Constant
    };
    let data_of = |position| pass.inputs(position).iter().copied().filter(is_data);
    let mut needed: Vec<_> = data_of(scale).collect();
    let (mut start, mut has_sum, mut has_branched) = (None, false, false);
    for position in (0..scale).rev() {
        let (node, op) = (pass.nodes[position], pass.op(position));
        if !is_data(&node) {
            continue;
        }
        if modules[position].is_some() || !needed.contains(&node) || !can_normalise(op) {
            break;
        }
        needed.retain(|&other| other != node);
        for input in data_of(position) {
            if !needed.contains(&input) {
                needed.push(input);
            }
        }
        has_sum |= *op == Operator::Sum;
        match needed.len() {
            1 if has_branched && has_sum => {
                (start, has_sum, has_branched) = (Some(position), false, false)
            }
            1 if !has_branched && changes_layout(op) => {}
            // A frozen batch norm's statistics are constants.
            ..=1 if !has_branched && matches!(op, Operator::Sub | Operator::Div) => {
                start = Some(position)
            }
            2.. => has_branched = true,
            _ => break,
        }
    }
    start
}

/// A batch norm transposes its input and a half-precision norm widens it, and each undoes that
/// afterwards. Returns the first and last node with such changes, if there are any.
fn with_layout_changes(
    pass: Pass<'_>,
    modules: &[Option<usize>],
    first: usize,
    last: usize,
) -> Option<(usize, usize)> {
    let graph = pass.graph;
    let is_change =
        |position: usize| modules[position].is_none() && changes_layout(pass.op(position));
    let form = |node: usize| (graph.dims(node), graph.nodes[node].dtype);
    let before = (0..first).rev().take_while(|&position| is_change(position));
    let after = (last + 1..pass.nodes.len())
        .take_while(|&position| is_change(position) && pass.follows(position - 1));
    let undone = after.filter_map(|end| {
        let restores = |&start: &usize| form(pass.inputs(start)[0]) == form(pass.nodes[end]);
        // A copy before the norm has nothing to undo it.
        let starts = before.clone().take(end - last + 1);
        Some((starts.filter(restores).last()?, end))
    });
    undone.last()
}

fn changes_layout(op: &Operator) -> bool {
    use Operator::*;
    matches!(op, Reshape | Transpose | Permute | Copy | ToDtype)
}

fn can_normalise(op: &Operator) -> bool {
    use Operator::*;
    let is_arithmetic = matches!(
        op,
        Add | Sub | Mul | Div | Sqr | Sqrt | Recip | Affine | Powf { .. }
    );
    is_arithmetic || matches!(op, Sum | Broadcast) || changes_layout(op)
}
