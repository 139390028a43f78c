//! The backward half of the [table](super::table), as `backprop.rs` of candle-core 0.11 has it.
//!
//! The pass gives a gradient to every input that can have one, constants included. Each use of an
//! input makes one *term*, which is added to a sum that starts as zeros. So even a view moves memory.

use super::work::Elementwise::{
    self, Affine, Binary, Compare, CompareWithZero, Fill, FromMask, Select,
};
use super::work::{Tally, product_flops};
use super::{
    Convolution, Function, Graph, Kernel, KernelKind, Layout, Node, Operator, Reduction, Stride,
    Work,
};

const UNARY: Elementwise = Elementwise::Unary(Function::Unary);
const EXP: Elementwise = Elementwise::Unary(Function::Exp);
const TANH: Elementwise = Elementwise::Unary(Function::Tanh);
const ERF: Elementwise = Elementwise::Unary(Function::Erf);
const POW: Elementwise = Elementwise::Unary(Function::Pow);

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
    /// How its last tensor is laid out when it is added to the sum.
    pub(super) layout: Layout,
}

/// The terms of a node, each with the index of its input.
pub(super) fn gradient_terms<'a>(
    graph: &'a Graph,
    node: &'a Node,
) -> impl Iterator<Item = (usize, Term)> + use<'a> {
    let inputs = graph.inputs(node);
    gradient_positions(node, &inputs).map(move |position| {
        (
            node.inputs[position] as usize,
            term(node, &inputs, position, |_| {}),
        )
    })
}

/// The positions of those `inputs` that get a gradient.
pub(super) fn gradient_positions<'a>(
    node: &'a Node,
    inputs: &[&Node],
) -> impl Iterator<Item = usize> + use<'a> {
    (0..inputs.len()).filter(|&position| gets_gradient(&node.op, position))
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
        (Operator::Div, _) => &[Binary, UNARY, Binary],
        (Operator::Maximum | Operator::Minimum, 0) => {
            &[Compare, FromMask, Compare, FromMask, Binary, Affine, Binary]
        }
        (Operator::Maximum | Operator::Minimum, _) => &[Binary, Affine, Binary],
        (Operator::Sin | Operator::Cos, _) => &[EXP, Binary],
        (Operator::Recip, _) => &[UNARY, Binary],
        (Operator::Abs, _) => &[Fill, CompareWithZero, UNARY, Select, Binary],
        (Operator::Sqr | Operator::Sqrt, _) => &[Binary, Affine],
        (Operator::Gelu, _) => &[
            POW, Affine, Affine, Binary, TANH, Affine, Affine, Affine, Binary, POW, Affine, Binary,
            Binary, Affine, Binary,
        ],
        (Operator::GeluErf, _) => &[
            UNARY, UNARY, Affine, EXP, Affine, Binary, Affine, ERF, Affine, Affine, Binary, Binary,
        ],
        (Operator::Erf, _) => &[UNARY, UNARY, EXP, Affine, Binary],
        (Operator::Relu, _) => &[CompareWithZero, FromMask, Binary],
        (Operator::Silu, _) => &[UNARY, EXP, Affine, UNARY, Affine, Binary, Binary, Binary],
        (Operator::Tanh, _) => &[UNARY, Affine, Binary],
        (Operator::Affine, _) => &[Affine],
        (Operator::Elu, _) => &[
            Fill, Compare, FromMask, Compare, FromMask, Affine, Binary, Binary, Binary,
        ],
        (Operator::Powf { .. }, _) => &[POW, Binary, Affine],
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

/// `visit` sees each of its kernels.
pub(super) fn term(
    node: &Node,
    inputs: &[&Node],
    position: usize,
    visit: impl FnMut(Kernel),
) -> Term {
    use Operator::*;
    let (input, first, last) = (inputs[position], inputs[0], inputs[inputs.len() - 1]);
    let (result_bytes, input_bytes) = (node.bytes(), input.bytes());
    let (mut tally, mut is_new_sum) = (Tally::new(visit), false);
    let other = if position == 0 { last } else { first };
    let operand = match node.op {
        Mul => Layout::of([other]),
        Div => Layout::of([last]),
        _ => Layout::default(),
    };
    tally.strided(node, derivative(&node.op, position), operand);
    let map = |function| KernelKind::Map(function, Layout::default());
    match (&node.op, position) {
        (Matmul, _) => {
            let ([m, n], [_, k]) = (node.matrix_dims(), first.matrix_dims());
            let kind = match position {
                0 => KernelKind::matmul(input, [m, n, k], last.is_shared_matrix()),
                _ => KernelKind::matmul(input, [k, m, n], false),
            };
            let read_bytes = result_bytes + other.distinct_bytes();
            tally.kernel(
                kind,
                input,
                [read_bytes, product_flops(node, inputs), input_bytes],
            );
        }
        (Conv1d(_) | Conv2d(_) | ConvTranspose2d(_), 0) => {
            let kind = match node.op {
                ConvTranspose2d(_) => KernelKind::convolution(first, last),
                _ => KernelKind::transposed_convolution(node, last),
            };
            let read_bytes = result_bytes + last.bytes();
            tally.kernel(
                kind,
                input,
                [read_bytes, product_flops(node, inputs), input_bytes],
            );
        }
        (Conv1d(settings) | Conv2d(settings) | ConvTranspose2d(settings), _) => {
            let (large, small) = match node.op {
                ConvTranspose2d(_) => (node, first),
                _ => (first, node),
            };
            let taps = kernel_gradient_taps(large, small, settings);
            // Dividing first keeps whole numbers exact.
            let scaled = |of_kernel: f64| of_kernel / input.spatial_size().max(1.0) * taps;
            let flops = scaled(product_flops(node, inputs));
            let terms = small.dim(0) * small.spatial_size();
            let kind = KernelKind::Convolution([large.dim(1), taps, terms, small.dim(1)]);
            tally.kernel(
                kind,
                input,
                [result_bytes + first.bytes(), flops, scaled(input_bytes)],
            );
        }
        (AvgPool2d { .. }, _) => {
            tally.kernel(
                KernelKind::Window(1.0),
                input,
                [result_bytes, 0.0, input_bytes],
            );
            tally.elementwise(input, &[Elementwise::Affine]);
            tally.work.freed_bytes += input_bytes;
        }
        (MaxPool2d { kernel }, _) => {
            let pool = KernelKind::Window(kernel[0] as f64 * kernel[1] as f64);
            tally.kernel(
                KernelKind::Window(1.0),
                input,
                [result_bytes, 0.0, input_bytes],
            );
            tally.elementwise(input, &[Compare, FromMask]);
            tally.kernel(pool, node, [input_bytes, input.elements(), result_bytes]);
            tally.elementwise(node, &[Binary]);
            tally.kernel(
                KernelKind::Window(1.0),
                input,
                [result_bytes, 0.0, input_bytes],
            );
            tally.elementwise(input, &[Binary]);
        }
        // A convolution with ones for each channel. The joined results replace the sum.
        (UpsampleNearest1d | UpsampleNearest2d, _) => {
            let channels = input.dim(1);
            let taps = node.spatial_size() / input.spatial_size().max(1.0);
            let ones_bytes = channels * taps * input.element_bytes();
            tally.part(KernelKind::Fill, input, ones_bytes);
            let kind =
                KernelKind::Convolution([input.dim(0) * channels, input.spatial_size(), taps, 1.0]);
            tally.kernel(
                kind,
                input,
                [
                    result_bytes + ones_bytes,
                    2.0 * node.elements(),
                    input_bytes,
                ],
            );
            if channels > 1.0 {
                tally.work.tensors = tally.work.tensors.saturating_add(channels as u32 - 1);
                tally.part(map(Function::Copy), input, input_bytes);
                tally.work.freed_bytes += input_bytes;
            }
            is_new_sum = true;
        }
        // These add into a copy of the sum.
        (Gather { dim } | IndexSelect { dim }, _) => {
            // Only `index_select` accepts strided indices, and they are made contiguous here.
            if !last.strides.is_empty() {
                let kind = KernelKind::Map(Function::Copy, Layout::of([last]));
                tally.kernel(kind, last, [last.distinct_bytes(), 0.0, last.bytes()]);
            }
            let sizes = [input_bytes + result_bytes, node.elements(), input_bytes];
            tally.kernel(KernelKind::index_add(node, *dim), input, sizes);
            is_new_sum = true;
        }
        (ScatterAdd { .. }, 0) => tally.elementwise(input, &[Fill, Fill, UNARY, Binary]),
        (Scatter { .. } | ScatterAdd { .. }, 2) => {
            tally.part(KernelKind::Gather(1.0), input, input_bytes)
        }
        (IndexAdd { dim }, 2) => tally.part(
            KernelKind::Gather(input.size_after(*dim)),
            input,
            input_bytes,
        ),
        (Custom(_), _) => tally.part(map(Function::Custom), input, input_bytes),
        (SliceScatter0, 0) => {
            tally.elementwise(last, &[Fill]);
            tally.kernel(
                map(Function::Copy),
                node,
                [result_bytes + last.bytes(), 0.0, result_bytes],
            );
            tally.work.freed_bytes += last.bytes();
        }
        // The gradient is padded with zeros on both sides.
        (Narrow { dim, start }, _) => {
            let per_index = input_bytes / input.dim(*dim).max(1.0);
            let after = input.dim(*dim) - *start as f64 - node.dim(*dim);
            for padding in [*start as f64, after] {
                if padding > 0.0 {
                    tally.part(KernelKind::Fill, input, padding * per_index);
                    tally.work.freed_bytes += padding * per_index;
                }
            }
            let parts = 1.0 + f64::from(*start > 0) + f64::from(after > 0.0);
            let width = input.dim(*dim) * input.size_after(*dim) / parts;
            tally.part(KernelKind::Join { parts, width }, input, input_bytes);
        }
        (Broadcast, _) => {
            let kind = KernelKind::Reduce(Reduction::between(node, input, true));
            tally.kernel(kind, node, [result_bytes, node.elements(), input_bytes]);
        }
        (Min | Max, _) => {
            tally.strided(input, &[Compare], gradient_view(node, input));
            tally.elementwise(input, &[FromMask]);
            tally.strided(input, &[Binary], gradient_view(node, input));
        }
        (ToDtype | ToDevice, _) => {
            tally.kernel(
                map(Function::of(&node.op)),
                input,
                [result_bytes, 0.0, input_bytes],
            );
        }
        _ => {}
    }
    Term {
        position,
        work: tally.work,
        is_tracked: is_tracked(&node.op, inputs, position),
        is_new_sum,
        layout: match tally.work.tensors {
            0 => gradient_view(node, input),
            _ => Layout::default(),
        },
    }
}

/// The layout of a node's gradient, when that is viewed in the shape of its `input`.
fn gradient_view(node: &Node, input: &Node) -> Layout {
    use Operator::*;
    let row_stride = |node: &Node| {
        node.row_dim()
            .and_then(|dim| node.strides.get(dim).copied())
    };
    let stride = match node.op {
        Transpose | Permute if row_stride(node).unwrap_or(1) != row_stride(input).unwrap_or(1) => {
            Stride::Far
        }
        Sum | Min | Max if input.row_dim().is_some_and(|dim| node.dim(dim) == 1.0) => Stride::Zero,
        Transpose | Permute | Sum | Min | Max | Cat { dim: 1.. } => Stride::One,
        _ => return Layout::default(),
    };
    Layout::view(input, stride)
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
