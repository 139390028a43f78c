//! Finds the operator at which a NaN or an infinity began, in a graph that is still alive.

use std::cmp::Reverse;

use candle_core::{Result, Tensor, Var};
use candle_meter_record::Operator;

use super::finite::{NonFinite, scan};
use crate::graph::{GraphSnapshot, Role, SnapshotView, TensorOwners, apply, tensor_id};

/// Where values that are not finite began.
#[derive(Clone)]
pub(crate) struct Origin {
    pub(crate) step: u64,
    pub(crate) cause: Cause,
    /// What was made there.
    pub(crate) value: NonFinite,
    pub(crate) node: Option<(NodePosition, Operator)>,
    /// The tensor id of the variable concerned, or else of the last one before the node.
    pub(crate) variable: Option<usize>,
    /// The operator that then made NaN from an infinity in the forward pass.
    pub(crate) made_nan: Option<Operator>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// The node computed it from finite inputs.
    Forward,
    /// It came into the node with a constant, such as the batch or a mask.
    Constant,
    /// The variable had it when the forward pass began.
    Weights,
    /// A gradient had it first.
    Backward,
    /// The variable got it from an update, with a finite gradient.
    Update,
    /// The variable got it in an optimizer's own `backward_step`, whose gradients cannot be seen.
    BackwardStep,
}

/// Identifies a node in any step that has the same operators, whether that is detailed or not.
#[derive(Clone, Copy)]
pub(crate) struct NodePosition {
    /// See [`SnapshotView::structure`].
    pub(crate) structure: u64,
    pub(crate) index: usize,
}

impl Origin {
    pub(super) fn in_variable(
        step: u64,
        cause: Cause,
        value: NonFinite,
        variable: &Tensor,
    ) -> Self {
        Self {
            step,
            cause,
            value,
            node: None,
            variable: Some(tensor_id(variable)),
            made_nan: None,
        }
    }

    fn at(self, graph: SnapshotView<'_>, index: usize) -> Self {
        let position = NodePosition {
            structure: graph.structure(),
            index,
        };
        let mut earlier = graph.nodes[..index].iter().rev();
        let variable = earlier.find(|node| node.role == Role::Variable);
        Self {
            node: Some((position, graph.nodes[index].op.clone())),
            variable: variable.map(|node| node.tensor_id),
            ..self
        }
    }
}

/// Follows the values that are not finite from the loss back to their source. An update may have
/// changed the weights since, so an activation is followed before a weight.
pub(super) fn in_forward(loss: &Tensor, step: u64) -> Option<Origin> {
    let (snapshot, tensors) = GraphSnapshot::take(loss, &TensorOwners::default(), &[]);
    let graph = snapshot.view();
    let is_weight = graph.weights();
    let mut origin = Origin {
        variable: None,
        ..Origin::in_variable(step, Cause::Constant, scan(loss)?, loss)
    };
    let Some(mut index) = tensors.iter().position(|node| node.id() == loss.id()) else {
        return Some(origin);
    };
    while graph.nodes[index].role != Role::Variable {
        let inputs = inputs_with_values(graph, index).into_iter();
        let bad = inputs.filter_map(|input| Some((scan(tensors[input])?, input)));
        let rank = |&(value, input): &(NonFinite, usize)| {
            let is_tracked = graph.nodes[input].role != Role::Input;
            (!is_weight[input], value, is_tracked, Reverse(input))
        };
        let Some((value, input)) = bad.max_by_key(rank) else {
            origin.cause = Cause::Forward;
            return Some(origin.at(graph, index));
        };
        if value < origin.value {
            origin.made_nan = Some(graph.nodes[index].op.clone());
        }
        origin.value = value;
        if graph.nodes[input].role == Role::Input {
            return Some(origin.at(graph, index));
        }
        index = input;
    }
    Some(Origin::in_variable(
        step,
        Cause::Weights,
        origin.value,
        tensors[index],
    ))
}

/// A recomputed block has its inputs behind a chain of empty nodes.
fn inputs_with_values(graph: SnapshotView<'_>, index: usize) -> Vec<usize> {
    let (mut found, mut waiting) = (Vec::new(), vec![index]);
    while let Some(index) = waiting.pop() {
        for &input in graph.input_indices(&graph.nodes[index]) {
            match &graph.nodes[input as usize] {
                link if link.op == Operator::Recompute && link.bytes == 0 => {
                    waiting.push(input as usize)
                }
                _ => found.push(input as usize),
            }
        }
    }
    found
}

/// Repeats the backward pass one operator at a time, until a gradient is not finite. `last_bad` is
/// the origin as far as it is known: the last variable that it reached.
///
/// A custom operation may have effects, so it is not run again and passes on ones. It is blamed if
/// no other operator is at fault.
pub(super) fn in_backward(loss: &Tensor, last_bad: Origin) -> Origin {
    let (snapshot, tensors) = GraphSnapshot::take(loss, &TensorOwners::default(), &[]);
    let graph = snapshot.view();
    match first_bad_gradient(graph, &tensors) {
        Ok(Some((index, value))) if inputs_are_finite(graph, &tensors, index, last_bad.cause) => {
            let cause = Cause::Backward;
            Origin {
                cause,
                value,
                ..last_bad
            }
            .at(graph, index)
        }
        Ok(None) if last_bad.cause == Cause::Backward => {
            let nodes = graph.nodes.iter().enumerate();
            let mut later = nodes.skip_while(|(_, node)| Some(node.tensor_id) != last_bad.variable);
            match later.find(|(_, node)| is_opaque(&node.op) && node.bytes > 0) {
                Some((index, _)) => last_bad.at(graph, index),
                None => last_bad,
            }
        }
        _ => last_bad,
    }
}

/// After an update, an operator is not to blame for the weights that it finds.
fn inputs_are_finite(
    graph: SnapshotView<'_>,
    tensors: &[&Tensor],
    index: usize,
    cause: Cause,
) -> bool {
    let is_weight = graph.weights();
    let mut inputs = graph
        .input_indices(&graph.nodes[index])
        .iter()
        .map(|&input| input as usize);
    cause == Cause::Backward
        || inputs.all(|input| !is_weight[input] || scan(tensors[input]).is_none())
}

fn is_opaque(op: &Operator) -> bool {
    matches!(op, Operator::Custom(_) | Operator::Recompute)
}

fn first_bad_gradient(
    graph: SnapshotView<'_>,
    tensors: &[&Tensor],
) -> Result<Option<(usize, NonFinite)>> {
    let mut sums: Vec<Option<Tensor>> = vec![None; tensors.len()];
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        if node.role != Role::Differentiated {
            continue;
        }
        let gradient = sums[index]
            .take()
            .map_or_else(|| tensors[index].ones_like(), Ok)?;
        let indices = graph
            .input_indices(node)
            .iter()
            .map(|&input| input as usize);
        let is_tracked = |input: usize| graph.nodes[input].role != Role::Input;
        let inputs: Vec<_> = (indices.clone())
            .map(|input| (tensors[input], is_tracked(input)))
            .collect();
        for (input, term) in indices.zip(gradient_terms(tensors[index], &inputs, &gradient)?) {
            let Some(term) = term else { continue };
            let sum = match sums[input].take() {
                Some(sum) => (sum + term)?,
                None => term,
            };
            if let Some(value) = scan(&sum) {
                return Ok(Some((index, value)));
            }
            sums[input] = Some(sum);
        }
    }
    Ok(None)
}

/// What candle's backward pass of `node` gives each of its `inputs` that is tracked.
fn gradient_terms(
    node: &Tensor,
    inputs: &[(&Tensor, bool)],
    gradient: &Tensor,
) -> Result<Vec<Option<Tensor>>> {
    let copy = |&(input, is_tracked): &(&Tensor, bool)| match is_tracked {
        true => Var::from_tensor(&input.detach()).map(Var::into_inner),
        false => Ok(input.detach()),
    };
    let copies = inputs.iter().map(copy).collect::<Result<Vec<_>>>()?;
    let Some(result) = apply(node, &copies.iter().collect::<Vec<_>>()) else {
        return Ok(vec![None; inputs.len()]);
    };
    let store = result?.mul(gradient)?.backward()?;
    let term = |copy: &Tensor| {
        store
            .get(copy)
            .filter(|_| copy.is_variable())
            .map(Tensor::detach)
    };
    Ok(copies.iter().map(term).collect())
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;

    /// As on a GPU, where the program reads its loss after the update.
    #[test]
    fn the_forward_origin_is_found_after_the_weights_have_been_corrupted() -> Result<()> {
        let [first, second] = [0f32, 1.].map(|value| Var::new(&[[value]], &Device::Cpu).unwrap());
        let loss = first.matmul(&second)?.log()?.matmul(&second.t()?)?.sin()?;
        second.set(&Tensor::new(&[[f32::NAN]], &Device::Cpu)?)?;
        let origin = in_forward(&loss, 7).unwrap();
        let operators = (origin.node.unwrap().1, origin.made_nan);
        assert_eq!(
            (origin.cause, origin.value),
            (Cause::Forward, NonFinite::Infinity)
        );
        assert_eq!(operators, (Operator::Log, Some(Operator::Sin)));
        Ok(())
    }
}
