//! Turns candle's `Op` into plain data.
//!
//! An operator that a later candle adds must not fail a user's build, so each `match` has an arm
//! for it. The tests are built without those arms, and then fail to compile.

#![allow(unreachable_patterns, reason = "the arms for later operators")]

use candle_core::Tensor;
use candle_core::op::{BinaryOp, Op, ReduceOp, UnaryOp};
use candle_meter_record::{Convolution, Operator};

use super::custom_op::{PLACEHOLDER, RECOMPUTATION};

/// The most bytes of a custom operation's name that are kept.
const MAX_NAME_BYTES: usize = 200;

/// Maps the variants of one of candle's enums to the operators of the same names.
macro_rules! same_names {
    ($value:expr, $kind:ident: $($name:ident)*) => {
        match $value {
            $($kind::$name => Operator::$name,)*
            #[cfg(not(test))]
            _ => Operator::Unknown,
        }
    };
}

/// The operator without its tensors.
#[inline]
pub(super) fn describe(op: &Op) -> Operator {
    let convolution = |padding, stride, dilation| Convolution {
        padding,
        stride,
        dilation,
    };
    match *op {
        Op::Binary(.., kind) => same_names!(kind, BinaryOp: Add Sub Mul Div Maximum Minimum),
        Op::Unary(_, kind) => same_names!(kind, UnaryOp:
            Exp Log Sin Cos Abs Neg Recip Sqr Sqrt Gelu GeluErf Erf Relu Silu Tanh
            Floor Ceil Round Sign
        ),
        Op::Reduce(_, ReduceOp::Sum, _) => Operator::Sum,
        Op::Reduce(_, ReduceOp::Min, _) => Operator::Min,
        Op::Reduce(_, ReduceOp::Max, _) => Operator::Max,
        Op::Reduce(_, ReduceOp::ArgMin, _) => Operator::Argmin,
        Op::Reduce(_, ReduceOp::ArgMax, _) => Operator::Argmax,
        Op::Cmp(..) => Operator::Cmp,
        Op::Matmul(..) => Operator::Matmul,
        Op::Gather(.., dim) => Operator::Gather { dim },
        Op::Scatter(.., dim) => Operator::Scatter { dim },
        Op::ScatterAdd(.., dim) => Operator::ScatterAdd { dim },
        Op::IndexSelect(.., dim) => Operator::IndexSelect { dim },
        Op::IndexAdd(.., dim) => Operator::IndexAdd { dim },
        Op::WhereCond(..) => Operator::WhereCond,
        Op::Conv1D {
            padding,
            stride,
            dilation,
            ..
        } => Operator::Conv1d(convolution(padding, stride, dilation)),
        Op::Conv2D {
            padding,
            stride,
            dilation,
            ..
        } => Operator::Conv2d(convolution(padding, stride, dilation)),
        Op::ConvTranspose1D {
            padding,
            stride,
            dilation,
            ..
        } => Operator::ConvTranspose1d(convolution(padding, stride, dilation)),
        Op::ConvTranspose2D {
            padding,
            stride,
            dilation,
            ..
        } => Operator::ConvTranspose2d(convolution(padding, stride, dilation)),
        Op::AvgPool2D { kernel_size, .. } => Operator::AvgPool2d {
            kernel: kernel_size.into(),
        },
        Op::MaxPool2D { kernel_size, .. } => Operator::MaxPool2d {
            kernel: kernel_size.into(),
        },
        Op::UpsampleNearest1D { .. } => Operator::UpsampleNearest1d,
        Op::UpsampleNearest2D { .. } => Operator::UpsampleNearest2d,
        Op::UpsampleBilinear2D { .. } => Operator::UpsampleBilinear2d,
        Op::Cat(_, dim) => Operator::Cat { dim },
        Op::Affine { .. } => Operator::Affine,
        Op::ToDType(_) => Operator::ToDtype,
        Op::Copy(_) => Operator::Copy,
        Op::Broadcast(_) => Operator::Broadcast,
        Op::Narrow(_, dim, start, _) => Operator::Narrow { dim, start },
        Op::SliceScatter0(..) => Operator::SliceScatter0,
        Op::Reshape(_) => Operator::Reshape,
        Op::ToDevice(_) => Operator::ToDevice,
        Op::Transpose(..) => Operator::Transpose,
        Op::Permute(..) => Operator::Permute,
        Op::Elu(..) => Operator::Elu,
        Op::Powf(_, power) => Operator::Powf {
            exponent: Some(power as u8).filter(|&whole| f64::from(whole) == power),
        },
        Op::CustomOp1(_, ref own) => custom(own.name()),
        Op::CustomOp2(.., ref own) => custom(own.name()),
        Op::CustomOp3(.., ref own) => custom(own.name()),
        #[cfg(not(test))]
        _ => Operator::Unknown,
    }
}

fn custom(name: &'static str) -> Operator {
    match name {
        PLACEHOLDER | RECOMPUTATION => Operator::Recompute,
        _ => Operator::Custom(name[..name.floor_char_boundary(MAX_NAME_BYTES)].into()),
    }
}

pub(super) fn first_input(op: &Op) -> Option<&Tensor> {
    inputs(op)?.next()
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
        #[cfg(not(test))]
        _ => return None,
    };
    Some(first.iter().chain(more.into_iter().flatten()))
}
