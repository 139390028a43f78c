//! Reads the operator that created a graph node, and that node's inputs.
//!
//! candle's `Op` is a public type, but its getter is private, so this finds where a tensor stores
//! it.

use std::collections::BinaryHeap;
use std::ptr::from_ref;
use std::sync::LazyLock;

use candle_core::op::{BinaryOp, Op, UnaryOp};
use candle_core::{DType, Device, Tensor, Var};

use super::ids::tensor_id;

/// The offset of the `Op` in a tensor's body. `None` unless two different operators give the same
/// one.
static OFFSET: LazyLock<Option<usize>> = LazyLock::new(|| {
    let x = Var::zeros(1, DType::F32, &Device::Cpu).ok()?.into_inner();
    let negation = offset_in(&x.neg().ok()?, &Op::Unary(x.clone(), UnaryOp::Neg))?;
    let sum = Op::Binary(x.clone(), x.clone(), BinaryOp::Add);
    (offset_in(&x.add(&x).ok()?, &sum)? == negation).then_some(negation)
});

/// `sorted_nodes` returns a reference to the field that holds a node's first input. An `Op` of our
/// own, of the same variant, tells how far into the `Op` that field is.
fn offset_in(node: &Tensor, same_variant: &Op) -> Option<usize> {
    let own_field = inputs(same_variant)?.next()?;
    let into_op = from_ref(own_field).addr() - from_ref(same_variant).addr();
    let field = from_ref::<Tensor>(node.sorted_nodes().get(1)?).addr();
    let (op, body) = (field.checked_sub(into_op)?, &**node);
    let offset = op.checked_sub(from_ref(body).addr())?;
    (offset + size_of::<Op>() <= size_of_val(body) && op % align_of::<Op>() == 0).then_some(offset)
}

/// `None` for a variable or a constant, or if this version of candle keeps operators elsewhere.
#[inline]
pub(crate) fn operator(tensor: &Tensor) -> Option<&Op> {
    if tensor.is_variable() || !tensor.track_op() {
        return None;
    }
    let offset = (*OFFSET)?;
    // SAFETY: a tensor that is tracked and is no variable has an operator. Every body has it inline
    // at the offset that was observed, and nothing writes it while the tensor lives.
    Some(unsafe { &*from_ref(&**tensor).byte_add(offset).cast::<Op>() })
}

/// All of an operator's inputs, whether they get a gradient or not. `None` for an operator that a
/// later candle has added.
#[inline]
pub(crate) fn inputs(op: &Op) -> Option<impl Iterator<Item = &Tensor>> {
    let (first, more): (&[Tensor], _) = match op {
        Op::Cat(all, _) => (all, [None; 3]),
        Op::Unary(arg, _)
        | Op::Cmp(arg, _)
        | Op::Reduce(arg, ..)
        | Op::AvgPool2D { arg, .. }
        | Op::MaxPool2D { arg, .. }
        | Op::UpsampleNearest1D { arg, .. }
        | Op::UpsampleNearest2D { arg, .. }
        | Op::UpsampleBilinear2D { arg, .. }
        | Op::Affine { arg, .. }
        | Op::ToDType(arg)
        | Op::Copy(arg)
        | Op::Broadcast(arg)
        | Op::Narrow(arg, ..)
        | Op::Reshape(arg)
        | Op::ToDevice(arg)
        | Op::Transpose(arg, ..)
        | Op::Permute(arg, _)
        | Op::Elu(arg, _)
        | Op::Powf(arg, _)
        | Op::CustomOp1(arg, _) => (&[], [Some(arg), None, None]),
        Op::Binary(arg, kernel, _)
        | Op::Matmul(arg, kernel)
        | Op::Gather(arg, kernel, _)
        | Op::IndexSelect(arg, kernel, _)
        | Op::SliceScatter0(arg, kernel, _)
        | Op::Conv1D { arg, kernel, .. }
        | Op::ConvTranspose1D { arg, kernel, .. }
        | Op::Conv2D { arg, kernel, .. }
        | Op::ConvTranspose2D { arg, kernel, .. }
        | Op::CustomOp2(arg, kernel, _) => (&[], [Some(arg), Some(kernel), None]),
        Op::Scatter(a, b, c, _)
        | Op::ScatterAdd(a, b, c, _)
        | Op::IndexAdd(a, b, c, _)
        | Op::WhereCond(a, b, c)
        | Op::CustomOp3(a, b, c, _) => (&[], [Some(a), Some(b), Some(c)]),
        #[allow(
            unreachable_patterns,
            reason = "a new operator must not fail the build"
        )]
        _ => return None,
    };
    Some(first.iter().chain(more.into_iter().flatten()))
}

/// The inputs of a node, as far as they can be read.
#[inline]
pub(super) fn known_inputs(node: &Tensor) -> impl Iterator<Item = &Tensor> {
    operator(node).and_then(inputs).into_iter().flatten()
}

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

    use super::*;

    #[test]
    fn operators_and_their_inputs_are_read() -> candle_core::Result<()> {
        let [a, b] = [1f32, 2.].map(|value| Var::new(&[[value]], &Device::Cpu).unwrap());
        let constant = a.ones_like()?;
        let read = |node: &Tensor| known_inputs(node).map(Tensor::id).collect::<Vec<_>>();
        assert_eq!(read(&a.matmul(&constant)?), [a.id(), constant.id()]);
        assert_eq!(read(&Tensor::cat(&[&*b, &*a], 0)?), [b.id(), a.id()]);
        assert!(matches!(
            operator(&a.affine(3., 4.)?),
            Some(Op::Affine {
                mul: 3.,
                add: 4.,
                ..
            })
        ));
        assert!(operator(&a).is_none() && operator(&constant).is_none());
        Ok(())
    }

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
