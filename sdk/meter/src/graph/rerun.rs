//! Runs a node's operator again on its inputs, which the graph keeps alive. A GPU's forward times
//! are known in no other way, as candle has no hook between two operators.

use candle_core::op::{BinaryOp, Op, ReduceOp, UnaryOp};
use candle_core::{Result, Tensor};

use super::op_reader::operator;

/// Whether [`rerun`] can run it. A custom operation may have effects, and a copy to the host would
/// wait for the device.
pub(crate) fn can_rerun(node: &Tensor) -> bool {
    !matches!(
        operator(node),
        None | Some(Op::CustomOp1(..) | Op::CustomOp2(..) | Op::CustomOp3(..) | Op::ToDevice(_))
    )
}

/// Launches the same kernels as the node's forward pass. The node must not be a view.
pub(crate) fn rerun(node: &Tensor) -> Option<Result<Tensor>> {
    Some(match *operator(node)? {
        Op::Binary(ref x, ref y, kind) => match kind {
            BinaryOp::Add => x.add(y),
            BinaryOp::Sub => x.sub(y),
            BinaryOp::Mul => x.mul(y),
            BinaryOp::Div => x.div(y),
            BinaryOp::Maximum => x.maximum(y),
            BinaryOp::Minimum => x.minimum(y),
            #[allow(unreachable_patterns, reason = "for a later operator")]
            _ => return None,
        },
        Op::Unary(ref x, kind) => unary(kind)?(x),
        Op::Cmp(ref x, kind) => x.cmp(x, kind),
        Op::Reduce(ref x, kind, ref kept) => {
            let dims = (0..x.rank()).filter(|&dim| kept.get(dim) != x.dims().get(dim));
            let dims: Vec<_> = dims.collect();
            match kind {
                ReduceOp::Sum => x.sum_keepdim(dims),
                // Where no dimension shrank, one of size 1 was reduced.
                _ => x.max_keepdim(
                    dims.first()
                        .copied()
                        .or(kept.iter().position(|&size| size == 1))?,
                ),
            }
        }
        Op::Matmul(ref x, ref y) => x.matmul(y),
        Op::Gather(ref x, ref ids, dim) => x.gather(ids, dim),
        Op::Scatter(ref x, ref ids, ref source, dim) => x.scatter(ids, source, dim),
        Op::ScatterAdd(ref x, ref ids, ref source, dim) => x.scatter_add(ids, source, dim),
        Op::IndexSelect(ref x, ref ids, dim) => x.index_select(ids, dim),
        Op::IndexAdd(ref x, ref ids, ref source, dim) => x.index_add(ids, source, dim),
        Op::WhereCond(ref mask, ref x, ref y) => mask.where_cond(x, y),
        Op::Conv1D {
            ref arg,
            ref kernel,
            padding,
            stride,
            dilation,
        } => arg.conv1d(kernel, padding, stride, dilation, 1),
        Op::Conv2D {
            ref arg,
            ref kernel,
            padding,
            stride,
            dilation,
        } => arg.conv2d(kernel, padding, stride, dilation, 1),
        Op::ConvTranspose1D {
            ref arg,
            ref kernel,
            padding,
            output_padding,
            stride,
            dilation,
        } => arg.conv_transpose1d(kernel, padding, output_padding, stride, dilation, 1),
        Op::ConvTranspose2D {
            ref arg,
            ref kernel,
            padding,
            output_padding,
            stride,
            dilation,
        } => arg.conv_transpose2d(kernel, padding, output_padding, stride, dilation),
        Op::AvgPool2D {
            ref arg,
            kernel_size,
            stride,
        } => arg.avg_pool2d_with_stride(kernel_size, stride),
        Op::MaxPool2D {
            ref arg,
            kernel_size,
            stride,
        } => arg.max_pool2d_with_stride(kernel_size, stride),
        Op::UpsampleNearest1D {
            ref arg,
            target_size,
        } => arg.upsample_nearest1d(target_size),
        Op::UpsampleNearest2D {
            ref arg,
            target_h,
            target_w,
        } => arg.upsample_nearest2d(target_h, target_w),
        Op::UpsampleBilinear2D {
            ref arg,
            target_h,
            target_w,
            align_corners,
        } => arg.upsample_bilinear2d(target_h, target_w, align_corners),
        Op::Cat(ref all, dim) => Tensor::cat(all, dim),
        Op::Affine { ref arg, mul, add } => arg.affine(mul, add),
        Op::ToDType(ref x) => x.to_dtype(node.dtype()),
        Op::Copy(ref x) | Op::Reshape(ref x) => x.force_contiguous(),
        Op::SliceScatter0(ref x, ref source, start) => x.slice_scatter0(source, start),
        Op::Elu(ref x, alpha) => x.elu(alpha),
        Op::Powf(ref x, exponent) => x.powf(exponent),
        _ => return None,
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
