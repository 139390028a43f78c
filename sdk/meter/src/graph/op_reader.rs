//! Reads the `Op` that a tensor stores. All the unsafe code for that is here.
//!
//! candle's `Op` is a public type, but its getter is private, so this finds where a tensor keeps it.
//! If candle makes the getter public, only this file changes.

use std::ptr::from_ref;
use std::sync::LazyLock;

use candle_core::op::{BinaryOp, Op, UnaryOp};
use candle_core::{DType, Device, Tensor, Var};

use super::op_check;
use super::operator::{first_input, inputs};

/// The offset of the `Op` in a tensor's body. `None` unless two different operators give the same
/// one, and every operator that [`op_check`] builds reads back from it as it was built.
static OFFSET: LazyLock<Option<usize>> = LazyLock::new(|| {
    let x = Var::zeros(1, DType::F32, &Device::Cpu).ok()?.into_inner();
    let offset = offset_in(&x.neg().ok()?, &Op::Unary(x.clone(), UnaryOp::Neg))?;
    let sum = Op::Binary(x.clone(), x.clone(), BinaryOp::Add);
    if offset_in(&x.add(&x).ok()?, &sum)? != offset {
        return None;
    }
    // SAFETY: two operators were observed at this offset.
    op_check::all_read_back(|tensor| unsafe { op_at(tensor, offset) }).then_some(offset)
});

/// `sorted_nodes` returns a reference to the field that holds a node's first input. An `Op` of our
/// own, of the same variant, tells how far into the `Op` that field is.
fn offset_in(node: &Tensor, same_variant: &Op) -> Option<usize> {
    let into_op = from_ref(first_input(same_variant)?).addr() - from_ref(same_variant).addr();
    let field = from_ref::<Tensor>(node.sorted_nodes().get(1)?).addr();
    let (op, body) = (field.checked_sub(into_op)?, &**node);
    let offset = op.checked_sub(from_ref(body).addr())?;
    (offset + size_of::<Op>() <= size_of_val(body) && op % align_of::<Op>() == 0).then_some(offset)
}

/// # Safety
///
/// A tensor's body must keep its `Op` at `offset`.
#[inline]
unsafe fn op_at(tensor: &Tensor, offset: usize) -> Option<&Op> {
    let has_op = tensor.track_op() && !tensor.is_variable();
    // SAFETY: a tensor that is tracked and is no variable has an operator. Every body has it inline
    // at the same offset, and nothing writes it while the tensor lives.
    has_op.then(|| unsafe { &*from_ref(&**tensor).byte_add(offset).cast::<Op>() })
}

/// Whether this version of candle keeps operators where they can be read.
pub(crate) fn can_read_operators() -> bool {
    OFFSET.is_some()
}

/// `None` for a variable or a constant, or if operators cannot be read.
#[inline]
pub(crate) fn operator(tensor: &Tensor) -> Option<&Op> {
    // SAFETY: the offset was observed and checked.
    unsafe { op_at(tensor, (*OFFSET)?) }
}

/// The inputs of a node, as far as they can be read.
#[inline]
pub(crate) fn known_inputs(node: &Tensor) -> impl Iterator<Item = &Tensor> {
    operator(node).and_then(inputs).into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operators_and_their_inputs_are_read() -> candle_core::Result<()> {
        let [a, b] = [1f32, 2.].map(|value| Var::new(&[[value]], &Device::Cpu).unwrap());
        let constant = a.ones_like()?;
        let read = |node: &Tensor| known_inputs(node).map(Tensor::id).collect::<Vec<_>>();
        assert_eq!(read(&a.mul(&constant)?), [a.id(), constant.id()]);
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
}
