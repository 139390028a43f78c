//! Runs a node's operator again. candle has no hook between two operators, so there is no other way to
//! a GPU's forward times, or to the gradients inside a graph.

use candle_core::op::{BinaryOp, Op, ReduceOp, UnaryOp};
use candle_core::{Result, Tensor};

use super::op_reader::{known_inputs, operator};

/// Whether [`rerun`] can run it. A custom operation may have effects, and a copy to the host would
/// wait for the device.
pub(crate) fn can_rerun(node: &Tensor) -> bool {
    !matches!(
        operator(node),
        None | Some(Op::CustomOp1(..) | Op::CustomOp2(..) | Op::CustomOp3(..) | Op::ToDevice(_))
    )
}

/// Launches the same kernels as the node's forward pass.
pub(crate) fn rerun(node: &Tensor) -> Option<Result<Tensor>> {
    apply(node, &known_inputs(node).collect::<Vec<_>>())
}

/// The node's operator on other inputs of the same shapes. `None` for a custom operation.
pub(crate) fn apply(node: &Tensor, inputs: &[&Tensor]) -> Option<Result<Tensor>> {
    let (x, second, third) = (*inputs.first()?, inputs.get(1), inputs.get(2));
    Some(match *operator(node)? {
        Op::Binary(.., kind) => match kind {
            BinaryOp::Add => x.add(second?),
            BinaryOp::Sub => x.sub(second?),
            BinaryOp::Mul => x.mul(second?),
            BinaryOp::Div => x.div(second?),
            BinaryOp::Maximum => x.maximum(*second?),
            BinaryOp::Minimum => x.minimum(*second?),
            #[allow(unreachable_patterns, reason = "for a later operator")]
            _ => return None,
        },
        Op::Unary(_, kind) => unary(kind)?(x),
        Op::Cmp(_, kind) => x.cmp(x, kind),
        Op::Reduce(_, kind, ref kept) => {
            reduce(x, kind, kept)?.and_then(|all| all.reshape(node.shape()))
        }
        Op::Matmul(..) => x.matmul(second?),
        Op::Gather(.., dim) => x.gather(second?, dim),
        Op::Scatter(.., dim) => x.scatter(second?, third?, dim),
        Op::ScatterAdd(.., dim) => x.scatter_add(second?, third?, dim),
        Op::IndexSelect(.., dim) => x.index_select(second?, dim),
        Op::IndexAdd(.., dim) => x.index_add(second?, third?, dim),
        Op::WhereCond(..) => x.where_cond(second?, third?),
        Op::Conv1D {
            padding,
            stride,
            dilation,
            ..
        } => x.conv1d(second?, padding, stride, dilation, 1),
        Op::Conv2D {
            padding,
            stride,
            dilation,
            ..
        } => x.conv2d(second?, padding, stride, dilation, 1),
        Op::ConvTranspose1D {
            padding,
            output_padding,
            stride,
            dilation,
            ..
        } => x.conv_transpose1d(second?, padding, output_padding, stride, dilation, 1),
        Op::ConvTranspose2D {
            padding,
            output_padding,
            stride,
            dilation,
            ..
        } => x.conv_transpose2d(second?, padding, output_padding, stride, dilation),
        Op::AvgPool2D {
            kernel_size,
            stride,
            ..
        } => x.avg_pool2d_with_stride(kernel_size, stride),
        Op::MaxPool2D {
            kernel_size,
            stride,
            ..
        } => x.max_pool2d_with_stride(kernel_size, stride),
        Op::UpsampleNearest1D { target_size, .. } => x.upsample_nearest1d(target_size),
        Op::UpsampleNearest2D {
            target_h, target_w, ..
        } => x.upsample_nearest2d(target_h, target_w),
        Op::UpsampleBilinear2D {
            target_h,
            target_w,
            align_corners,
            ..
        } => x.upsample_bilinear2d(target_h, target_w, align_corners),
        Op::Cat(_, dim) => Tensor::cat(inputs, dim),
        Op::Affine { mul, add, .. } => x.affine(mul, add),
        Op::ToDType(_) => x.to_dtype(node.dtype()),
        Op::ToDevice(_) => x.to_device(node.device()),
        Op::Copy(_) => x.force_contiguous(),
        Op::Reshape(_) => x.reshape(node.shape()),
        Op::Broadcast(_) => x.broadcast_as(node.shape()),
        Op::Narrow(_, dim, start, length) => x.narrow(dim, start, length),
        Op::Transpose(_, first, second) => x.transpose(first, second),
        Op::Permute(_, ref order) => x.permute(&order[..]),
        Op::SliceScatter0(.., start) => x.slice_scatter0(second?, start),
        Op::Elu(_, alpha) => x.elu(alpha),
        Op::Powf(_, exponent) => x.powf(exponent),
        _ => return None,
    })
}

/// `kept` is the shape of the result, with the dimensions that were reduced.
fn reduce(x: &Tensor, kind: ReduceOp, kept: &[usize]) -> Option<Result<Tensor>> {
    let dims: Vec<_> = (0..x.rank())
        .filter(|&dim| kept.get(dim) != x.dims().get(dim))
        .collect();
    // Where no dimension shrank, one of size 1 was reduced.
    let only = dims
        .first()
        .copied()
        .or(kept.iter().position(|&size| size == 1));
    Some(match kind {
        ReduceOp::Sum => x.sum_keepdim(dims),
        ReduceOp::Min => x.min_keepdim(only?),
        _ => x.max_keepdim(only?),
    })
}

fn unary(kind: UnaryOp) -> Option<fn(&Tensor) -> Result<Tensor>> {
    Some(match kind {
        UnaryOp::Exp => Tensor::exp,
        UnaryOp::Log => Tensor::log,
        UnaryOp::Sin => Tensor::sin,
        UnaryOp::Cos => Tensor::cos,
        UnaryOp::Abs => Tensor::abs,
        UnaryOp::Neg => Tensor::neg,
        UnaryOp::Recip => Tensor::recip,
        UnaryOp::Sqr => Tensor::sqr,
        UnaryOp::Sqrt => Tensor::sqrt,
        UnaryOp::Gelu => Tensor::gelu,
        UnaryOp::GeluErf => Tensor::gelu_erf,
        UnaryOp::Erf => Tensor::erf,
        UnaryOp::Relu => Tensor::relu,
        UnaryOp::Silu => Tensor::silu,
        UnaryOp::Tanh => Tensor::tanh,
        UnaryOp::Floor => Tensor::floor,
        UnaryOp::Ceil => Tensor::ceil,
        UnaryOp::Round => Tensor::round,
        UnaryOp::Sign => Tensor::sign,
        #[allow(unreachable_patterns, reason = "for a later operator")]
        _ => return None,
    })
}
