//! What each of candle's operators does, forward and backward, as `tensor.rs` and `backprop.rs` of
//! candle-core 0.11 do it.
//!
//! The backward pass gives a gradient to every input that can have one, constants included. Each is
//! added to a sum that starts as zeros, so even a view moves memory there.

use super::kernels::Elementwise::{
    self, Accumulate, Affine, Binary, Compare, Fill, FromMask, Select, Unary,
};
use super::{Convolution, Graph, Node, Operator, Work};

/// The work of one node in each pass. It is zero for a custom operation, whose work is unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct NodeWork {
    /// Computing the node.
    pub forward: Work,
    /// Computing the gradients of its inputs, and adding them to their sums.
    pub backward: Work,
}

impl Graph {
    /// The work of each node.
    pub fn work(&self) -> Vec<NodeWork> {
        let node_at = |index: &u32| self.nodes.get(*index as usize);
        let inputs_of = |node: &Node| node.inputs.iter().filter_map(node_at).collect::<Vec<_>>();
        let mut all = vec![NodeWork::default(); self.nodes.len()];
        let mut storage_bytes = Vec::with_capacity(self.nodes.len());
        for (index, (node, work)) in (0..).zip(self.nodes.iter().zip(&mut all)) {
            let inputs = inputs_of(node);
            let cloned =
                cloned_storage(node, &inputs).and_then(|at| storage_bytes.get(at).copied());
            storage_bytes.push(cloned.unwrap_or_else(|| node.distinct_bytes()));
            match cloned {
                Some(bytes) => work.forward.kernel(bytes, 0.0, bytes),
                None if node.storage == index => work.forward = forward(node, &inputs),
                None => {}
            }
        }

        let mut has_sum = vec![false; self.nodes.len()];
        for &index in &self.backward {
            let Some(node) = node_at(&index) else {
                continue;
            };
            let mut work = backward(node, &inputs_of(node));
            for (position, index) in node.inputs.iter().enumerate() {
                if let Some(input) = node_at(index)
                    && gets_gradient(&node.op, position)
                    && !std::mem::replace(&mut has_sum[*index as usize], true)
                {
                    work.elementwise(input, &[Fill]);
                }
            }
            if has_known_backward(&node.op) {
                all[index as usize].backward = work;
            }
        }
        all
    }
}

/// `copy` and `to_device` clone their input's whole storage and keep its layout, however little of
/// it a view shows. This returns that storage's index.
///
/// `contiguous` is a `Copy` too, but changes the layout. `force_contiguous` of a slice that is
/// contiguous already cannot be told from `copy`, and counts as that.
fn cloned_storage(node: &Node, inputs: &[&Node]) -> Option<usize> {
    let input = inputs.first()?;
    let is_copy = matches!(node.op, Operator::Copy | Operator::ToDevice);
    (is_copy && node.strides == input.strides).then_some(input.storage as usize)
}

/// For the last two candle has no backward pass, and returns an error.
fn has_known_backward(op: &Operator) -> bool {
    use Operator::*;
    !matches!(
        op,
        Custom(_) | Recompute | ConvTranspose1d(_) | UpsampleBilinear2d
    )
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

/// For a node that is no view.
fn forward(node: &Node, inputs: &[&Node]) -> Work {
    use Operator::*;
    let (elements, mut work) = (node.elements(), Work::default());
    let input_elements = |index: usize| inputs.get(index).map_or(0.0, |input| input.elements());
    let mut read_bytes: f64 = inputs.iter().map(|input| input.distinct_bytes()).sum();
    let flops = match &node.op {
        Variable | Constant | Custom(_) | Recompute | Unknown => return work,
        Add | Sub | Mul | Div | Maximum | Minimum | Exp | Log | Sin | Cos | Abs | Neg | Recip
        | Sqr | Sqrt | Gelu | GeluErf | Erf | Relu | Silu | Tanh | Floor | Ceil | Round | Sign
        | Elu | Powf | Cmp => elements,
        Affine => 2.0 * elements,
        Sum | Min | Max | Argmin | Argmax => input_elements(0),
        Matmul | Conv1d(_) | Conv2d(_) | ConvTranspose1d(_) | ConvTranspose2d(_) => {
            product_flops(node, inputs)
        }
        AvgPool2d { kernel } | MaxPool2d { kernel } => {
            elements * kernel[0] as f64 * kernel[1] as f64
        }
        UpsampleBilinear2d => 8.0 * elements,
        ScatterAdd { .. } | IndexAdd { .. } => input_elements(2),
        Gather { .. } | IndexSelect { .. } => {
            read_bytes = node.bytes() + inputs.get(1).map_or(0.0, |ids| ids.bytes());
            0.0
        }
        WhereCond
        | UpsampleNearest1d
        | UpsampleNearest2d
        | Scatter { .. }
        | SliceScatter0
        | Cat { .. }
        | Narrow { .. }
        | Copy
        | Broadcast
        | Reshape
        | Transpose
        | Permute
        | ToDtype
        | ToDevice => 0.0,
    };
    work.kernel(read_bytes, flops, node.bytes());
    work
}

/// The FLOPs of a product's or a convolution's forward pass.
fn product_flops(node: &Node, inputs: &[&Node]) -> f64 {
    let &[input, weight] = inputs else {
        return 0.0;
    };
    let per_element = weight.elements() / weight.dim(0).max(1.0);
    match node.op {
        Operator::Matmul => 2.0 * node.elements() * input.dim(input.dims.len().wrapping_sub(1)),
        // Each element of the input is spread over the result.
        Operator::ConvTranspose1d(_) | Operator::ConvTranspose2d(_) => {
            2.0 * input.elements() * per_element
        }
        _ => 2.0 * node.elements() * per_element,
    }
}

/// The kernels that differentiate a function of each element, in candle's order.
fn derivative(op: &Operator) -> &'static [Elementwise] {
    match op {
        Operator::Mul => &[Binary, Binary],
        Operator::Div => &[Binary, Binary, Unary, Binary],
        Operator::Maximum | Operator::Minimum => &[
            Compare, FromMask, Compare, FromMask, Binary, Affine, Binary, Binary, Affine, Binary,
        ],
        Operator::Exp | Operator::Log => &[Binary],
        Operator::Sin | Operator::Cos | Operator::Recip => &[Unary, Binary],
        Operator::Abs => &[Fill, Fill, Compare, Unary, Select, Binary],
        Operator::Sqr | Operator::Sqrt => &[Binary, Affine],
        Operator::Gelu => &[
            Unary, Affine, Affine, Binary, Unary, Affine, Affine, Affine, Binary, Unary, Affine,
            Binary, Binary, Affine, Binary,
        ],
        Operator::GeluErf => &[
            Unary, Unary, Affine, Unary, Affine, Binary, Affine, Unary, Affine, Affine, Binary,
            Binary,
        ],
        Operator::Erf => &[Unary, Unary, Unary, Affine, Binary],
        Operator::Relu => &[Fill, Compare, FromMask, Binary],
        Operator::Silu => &[Unary, Unary, Affine, Unary, Affine, Binary, Binary, Binary],
        Operator::Tanh => &[Unary, Affine, Binary],
        Operator::Affine => &[Affine],
        Operator::Elu => &[
            Fill, Compare, FromMask, Compare, FromMask, Affine, Binary, Binary, Binary,
        ],
        Operator::Powf => &[Unary, Binary, Affine],
        Operator::WhereCond => &[Fill, Select, Select],
        _ => &[],
    }
}

/// All but the zeros that the inputs' sums start from.
fn backward(node: &Node, inputs: &[&Node]) -> Work {
    use Operator::*;
    let mut work = Work::default();
    let (Some(&input), Some(&last)) = (inputs.first(), inputs.last()) else {
        return work;
    };
    let (result_bytes, input_bytes) = (node.bytes(), input.bytes());
    work.elementwise(node, derivative(&node.op));
    match &node.op {
        Matmul => {
            let flops = product_flops(node, inputs);
            work.kernel(result_bytes + last.distinct_bytes(), flops, input_bytes);
            work.kernel(result_bytes + input.distinct_bytes(), flops, last.bytes());
        }
        Conv1d(settings) | Conv2d(settings) | ConvTranspose2d(settings) => {
            let flops = product_flops(node, inputs);
            work.kernel(result_bytes + last.bytes(), flops, input_bytes);
            let taps = match node.op {
                ConvTranspose2d(_) => kernel_gradient_taps(node, input, settings),
                _ => kernel_gradient_taps(input, node, settings),
            };
            // Dividing first keeps whole numbers exact.
            let scaled = |of_kernel: f64| of_kernel / last.spatial_size().max(1.0) * taps;
            work.kernel(
                result_bytes + input_bytes,
                scaled(flops),
                scaled(last.bytes()),
            );
        }
        AvgPool2d { .. } => {
            work.kernel(result_bytes, 0.0, input_bytes);
            work.elementwise(input, &[Elementwise::Affine]);
        }
        MaxPool2d { .. } => {
            work.kernel(result_bytes, 0.0, input_bytes);
            work.elementwise(input, &[Compare, FromMask]);
            work.kernel(input_bytes, input.elements(), result_bytes);
            work.elementwise(node, &[Binary]);
            work.kernel(result_bytes, 0.0, input_bytes);
            work.elementwise(input, &[Binary]);
        }
        // A convolution with ones for each channel. The joined results replace the sum.
        UpsampleNearest1d | UpsampleNearest2d => {
            let channels = input.dim(1);
            let taps = node.spatial_size() / input.spatial_size().max(1.0);
            let ones_bytes = channels * taps * input.element_bytes();
            work.kernel(0.0, 0.0, ones_bytes);
            let (read_bytes, flops) = (result_bytes + ones_bytes, 2.0 * node.elements());
            work.kernel_in_parts(channels as u32, read_bytes, flops, input_bytes);
            if channels > 1.0 {
                work.kernel(input_bytes, 0.0, input_bytes);
            }
            return work;
        }
        // These add into a copy of the sum.
        Gather { .. } | IndexSelect { .. } => {
            // Only `index_select` accepts strided indices, and they are made contiguous here.
            if !last.strides.is_empty() {
                work.kernel(last.distinct_bytes(), 0.0, last.bytes());
            }
            work.kernel(input_bytes + result_bytes, node.elements(), input_bytes);
            return work;
        }
        Scatter { .. } | IndexAdd { .. } => work.kernel(last.bytes(), 0.0, last.bytes()),
        ScatterAdd { .. } => {
            work.elementwise(input, &[Fill, Fill, Unary, Binary]);
            work.kernel(last.bytes(), 0.0, last.bytes());
        }
        SliceScatter0 => {
            work.elementwise(last, &[Fill]);
            work.kernel(result_bytes + last.bytes(), 0.0, result_bytes);
        }
        // The gradient is padded with zeros on both sides.
        Narrow { dim, start } => {
            let per_index = input_bytes / input.dim(*dim).max(1.0);
            let after = input.dim(*dim) - *start as f64 - node.dim(*dim);
            for padding in [*start as f64, after] {
                if padding > 0.0 {
                    work.kernel(0.0, 0.0, padding * per_index);
                }
            }
            work.kernel(input_bytes, 0.0, input_bytes);
        }
        Broadcast => work.kernel(result_bytes, node.elements(), input_bytes),
        Min | Max => work.elementwise(input, &[Compare, FromMask, Binary]),
        ToDtype | ToDevice => work.kernel(result_bytes, 0.0, input_bytes),
        _ => {}
    }
    for (position, input) in inputs.iter().enumerate() {
        if gets_gradient(&node.op, position) {
            work.elementwise(input, &[Accumulate]);
        }
    }
    work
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
