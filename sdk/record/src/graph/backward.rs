//! The backward half of the [table](super::table), as `backprop.rs` of candle-core 0.11 has it.
//!
//! The pass gives a gradient to every input that can have one, constants included. Each use of an
//! input makes one *term*, which is added to a sum that starts as zeros. So even a view moves memory.

use super::kernels::Elementwise::{
    self, Affine, Binary, Compare, CompareWithZero, Fill, FromMask, Select, Unary,
};
use super::kernels::product_flops;
use super::{Convolution, Graph, Node, Operator, Work};

/// What the backward pass of a node computes for one of its inputs.
#[derive(Clone, Copy, Default)]
pub(super) struct Term {
    /// The input's position.
    pub(super) position: usize,
    /// No tensor is allocated if the term is a view of the node's gradient.
    pub(super) work: Work,
    /// Whether it is computed from a tracked tensor. It is then part of a graph of its own, which
    /// keeps all its tensors and the node's gradient alive.
    pub(super) is_tracked: bool,
    /// Whether its last tensor is already the new sum.
    pub(super) is_new_sum: bool,
}

/// The terms of a node, each with the index of its input.
pub(super) fn gradient_terms<'a>(
    graph: &'a Graph,
    node: &'a Node,
) -> impl Iterator<Item = (usize, Term)> + use<'a> {
    let inputs = graph.inputs(node);
    let positions = (0..inputs.len()).filter(|&position| gets_gradient(&node.op, position));
    positions.map(move |position| {
        (
            node.inputs[position] as usize,
            term(node, &inputs, position),
        )
    })
}

/// Indices and masks get none.
fn gets_gradient(op: &Operator, position: usize) -> bool {
    use Operator::*;
    match op {
        Gather { .. }
        | IndexSelect { .. }
        | Scatter { .. }
        | ScatterAdd { .. }
        | IndexAdd { .. } => position != 1,
        WhereCond => position != 0,
        Variable | Constant | Unknown | Cmp | Argmin | Argmax | Floor | Ceil | Round | Sign => {
            false
        }
        _ => true,
    }
}

/// The kernels that differentiate a function of each element, in candle's order.
fn derivative(op: &Operator, position: usize) -> &'static [Elementwise] {
    match (op, position) {
        (Operator::Mul | Operator::Exp | Operator::Log, _) | (Operator::Div, 0) => &[Binary],
        (Operator::Div, _) => &[Binary, Unary, Binary],
        (Operator::Maximum | Operator::Minimum, 0) => {
            &[Compare, FromMask, Compare, FromMask, Binary, Affine, Binary]
        }
        (Operator::Maximum | Operator::Minimum, _) => &[Binary, Affine, Binary],
        (Operator::Sin | Operator::Cos | Operator::Recip, _) => &[Unary, Binary],
        (Operator::Abs, _) => &[Fill, CompareWithZero, Unary, Select, Binary],
        (Operator::Sqr | Operator::Sqrt, _) => &[Binary, Affine],
        (Operator::Gelu, _) => &[
            Unary, Affine, Affine, Binary, Unary, Affine, Affine, Affine, Binary, Unary, Affine,
            Binary, Binary, Affine, Binary,
        ],
        (Operator::GeluErf, _) => &[
            Unary, Unary, Affine, Unary, Affine, Binary, Affine, Unary, Affine, Affine, Binary,
            Binary,
        ],
        (Operator::Erf, _) => &[Unary, Unary, Unary, Affine, Binary],
        (Operator::Relu, _) => &[CompareWithZero, FromMask, Binary],
        (Operator::Silu, _) => &[Unary, Unary, Affine, Unary, Affine, Binary, Binary, Binary],
        (Operator::Tanh, _) => &[Unary, Affine, Binary],
        (Operator::Affine, _) => &[Affine],
        (Operator::Elu, _) => &[
            Fill, Compare, FromMask, Compare, FromMask, Affine, Binary, Binary, Binary,
        ],
        (Operator::Powf { .. }, _) => &[Unary, Binary, Affine],
        (Operator::WhereCond, 1) => &[Fill, Select],
        (Operator::WhereCond, _) => &[Select],
        _ => &[],
    }
}

/// The gradient that the pass starts from is detached, so only the graph's own tensors are tracked.
fn is_tracked(op: &Operator, inputs: &[&Node], position: usize) -> bool {
    use Operator::*;
    let reads = |at: usize| inputs.get(at).is_some_and(|input| input.op != Constant);
    match op {
        Div if position == 1 => true,
        Mul | Div | Matmul | Conv1d(_) | Conv2d(_) | ConvTranspose2d(_) => reads(position ^ 1),
        WhereCond => reads(0),
        Gather { .. } | IndexSelect { .. } => reads(1),
        // A custom operation most likely reads its input or its result.
        Min | Max | MaxPool2d { .. } | Custom(_) => true,
        Affine => false,
        _ => !derivative(op, position).is_empty(),
    }
}

fn term(node: &Node, inputs: &[&Node], position: usize) -> Term {
    use Operator::*;
    let (input, first, last) = (inputs[position], inputs[0], inputs[inputs.len() - 1]);
    let (result_bytes, input_bytes) = (node.bytes(), input.bytes());
    let (mut work, mut is_new_sum) = (Work::default(), false);
    work.elementwise(node, derivative(&node.op, position));
    match (&node.op, position) {
        (Matmul, _) => {
            let other_bytes = if position == 0 { last } else { first }.distinct_bytes();
            work.kernel(
                result_bytes + other_bytes,
                product_flops(node, inputs),
                input_bytes,
            );
        }
        (Conv1d(_) | Conv2d(_) | ConvTranspose2d(_), 0) => {
            work.kernel(
                result_bytes + last.bytes(),
                product_flops(node, inputs),
                input_bytes,
            );
        }
        (Conv1d(settings) | Conv2d(settings) | ConvTranspose2d(settings), _) => {
            let taps = match node.op {
                ConvTranspose2d(_) => kernel_gradient_taps(node, first, settings),
                _ => kernel_gradient_taps(first, node, settings),
            };
            // Dividing first keeps whole numbers exact.
            let scaled = |of_kernel: f64| of_kernel / input.spatial_size().max(1.0) * taps;
            let flops = scaled(product_flops(node, inputs));
            work.kernel(result_bytes + first.bytes(), flops, scaled(input_bytes));
        }
        (AvgPool2d { .. }, _) => {
            work.kernel(result_bytes, 0.0, input_bytes);
            work.elementwise(input, &[Elementwise::Affine]);
            work.freed_bytes += input_bytes;
        }
        (MaxPool2d { .. }, _) => {
            work.kernel(result_bytes, 0.0, input_bytes);
            work.elementwise(input, &[Compare, FromMask]);
            work.kernel(input_bytes, input.elements(), result_bytes);
            work.elementwise(node, &[Binary]);
            work.kernel(result_bytes, 0.0, input_bytes);
            work.elementwise(input, &[Binary]);
        }
        // A convolution with ones for each channel. The joined results replace the sum.
        (UpsampleNearest1d | UpsampleNearest2d, _) => {
            let channels = input.dim(1);
            let taps = node.spatial_size() / input.spatial_size().max(1.0);
            let ones_bytes = channels * taps * input.element_bytes();
            work.kernel(0.0, 0.0, ones_bytes);
            let (read_bytes, flops) = (result_bytes + ones_bytes, 2.0 * node.elements());
            work.kernel_in_parts(channels as u32, read_bytes, flops, input_bytes);
            if channels > 1.0 {
                work.kernel(input_bytes, 0.0, input_bytes);
                work.freed_bytes += input_bytes;
            }
            is_new_sum = true;
        }
        // These add into a copy of the sum.
        (Gather { .. } | IndexSelect { .. }, _) => {
            // Only `index_select` accepts strided indices, and they are made contiguous here.
            if !last.strides.is_empty() {
                work.kernel(last.distinct_bytes(), 0.0, last.bytes());
            }
            work.kernel(input_bytes + result_bytes, node.elements(), input_bytes);
            is_new_sum = true;
        }
        (ScatterAdd { .. }, 0) => work.elementwise(input, &[Fill, Fill, Unary, Binary]),
        (Scatter { .. } | ScatterAdd { .. } | IndexAdd { .. }, 2) | (Custom(_), _) => {
            work.kernel(input_bytes, 0.0, input_bytes);
        }
        (SliceScatter0, 0) => {
            work.elementwise(last, &[Fill]);
            work.kernel(result_bytes + last.bytes(), 0.0, result_bytes);
            work.freed_bytes += last.bytes();
        }
        // The gradient is padded with zeros on both sides.
        (Narrow { dim, start }, _) => {
            let per_index = input_bytes / input.dim(*dim).max(1.0);
            let after = input.dim(*dim) - *start as f64 - node.dim(*dim);
            for padding in [*start as f64, after] {
                if padding > 0.0 {
                    work.kernel(0.0, 0.0, padding * per_index);
                    work.freed_bytes += padding * per_index;
                }
            }
            work.kernel(input_bytes, 0.0, input_bytes);
        }
        (Broadcast, _) => work.kernel(result_bytes, node.elements(), input_bytes),
        (Min | Max, _) => work.elementwise(input, &[Compare, FromMask, Binary]),
        (ToDtype | ToDevice, _) => work.kernel(result_bytes, 0.0, input_bytes),
        _ => {}
    }
    Term {
        position,
        work,
        is_tracked: is_tracked(&node.op, inputs, position),
        is_new_sum,
    }
}

/// candle convolves the `large` side with the `small` one to get the kernel's gradient. With a
/// stride that can give more taps than the kernel has, and it discards the rest.
fn kernel_gradient_taps(large: &Node, small: &Node, of: &Convolution) -> f64 {
    let [padding, stride, dilation] = [of.padding, of.stride, of.dilation].map(|size| size as f64);
    let taps = |dim: usize| {
        let reach = large.dim(dim) + 2.0 * padding - stride * (small.dim(dim) - 1.0) - 1.0;
        ((reach / dilation.max(1.0)).floor() + 1.0).max(0.0)
    };
    (2..large.dims.len()).map(taps).product()
}
