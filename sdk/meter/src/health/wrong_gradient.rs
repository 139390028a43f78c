//! The operators whose backward pass candle gets wrong, in the uses that go wrong.
//!
//! `tests/e2e/health/operators.rs` compares every operator with central differences. It fails if
//! candle's faults and these rules ever differ.

use std::fmt::{self, Display, Formatter};

use candle_core::{Device, Result, Tensor};
use candle_meter_record::Operator;

use crate::device::Readback;
use crate::graph::{Node, Role, SnapshotView};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WrongGradient {
    pub(crate) operator: &'static str,
    fault: &'static str,
    replacement: &'static str,
}

const CONV1D: WrongGradient = WrongGradient {
    operator: "conv1d",
    fault: "scrambles the gradient of its kernel if the batch has several samples",
    replacement: "Use `x.pad_with_zeros(2, padding, padding)?.unsqueeze(2)?.conv2d(&kernel.unsqueeze(2)?, 0, stride, \
        dilation, groups)?.squeeze(2)`. With a stride, `narrow` the padded input to the part that is used",
};
const MAX_POOL: WrongGradient = WrongGradient {
    operator: "max_pool2d",
    fault: "divides the gradient by the size of its window",
    replacement: "For windows of k × k, use `x.reshape((n, c, h / k, k, w / k, k))?.max(5)?.max(3)`, \
        after a `narrow` to multiples of k",
};
const AVG_POOL: WrongGradient = WrongGradient {
    operator: "avg_pool2d",
    fault: "gives the gradient to the wrong pixels if its window does not divide the image",
    replacement: "For windows of k × k, first use `x.narrow(2, 0, h / k * k)?.narrow(3, 0, w / k * k)`",
};
const UPSAMPLE: WrongGradient = WrongGradient {
    operator: "upsample_nearest",
    fault: "overwrites the gradient that its input has from other uses",
    replacement: "Upsample `x.copy()?` in place of `x`",
};
const SCATTER: WrongGradient = WrongGradient {
    operator: "scatter",
    fault: "gives a gradient to the elements that it has overwritten",
    replacement: "Use `(x * x.ones_like()?.scatter(ids, &source.zeros_like()?, dim)?)? + \
        x.zeros_like()?.scatter(ids, source, dim)?`",
};
const SCATTER_ADD: WrongGradient = WrongGradient {
    operator: "scatter_add",
    fault: "gives no gradient to the elements that it has added to",
    replacement: "Use `x + x.zeros_like()?.scatter_add(ids, source, dim)?`",
};

const UNFOLD: WrongGradient = WrongGradient {
    operator: "unfold",
    fault: "is that of a `reshape`, which puts the gradient in the wrong order",
    replacement: "For windows of k that do not overlap, `reshape` that dimension to (n / k, k), and `permute` the \
        second of those to the end",
};
const MATMUL: WrongGradient = WrongGradient {
    operator: "matmul",
    fault: "multiplies the wrong rows if a batch of transposed matrices meets one matrix for all, as in \
        `linear.forward(&x.t()?)`. So the result is wrong, and the gradient is not that of the result",
    replacement: "Pass `x.t()?.contiguous()?`",
};

impl WrongGradient {
    /// Whether it is a fault of candle's own product for CPUs, which MKL and Accelerate replace.
    pub(crate) fn is_in_matmul(self) -> bool {
        self == MATMUL
    }

    /// Whether it is the fault that a build with cuDNN does not have.
    pub(crate) fn is_in_conv1d(self) -> bool {
        self == CONV1D
    }
}

/// How much `conv1d` is off on this device if its kernel is not contiguous.
pub(crate) fn conv1d_error(device: &Device) -> Result<Readback> {
    let x = Tensor::arange(0f32, 4.0, device)?.reshape((2, 2, 1))?;
    let strided = x.transpose(0, 1)?;
    let convolve = |kernel: &Tensor| x.conv1d(kernel, 0, 1, 1, 1);
    Readback::new(&(convolve(&strided)? - convolve(&strided.contiguous()?)?)?)
}

impl Display for WrongGradient {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self {
            operator,
            fault,
            replacement,
        } = self;
        let pass = if self.is_in_matmul() {
            "forward"
        } else {
            "backward"
        };
        write!(
            f,
            "candle's {pass} pass of `{operator}` {fault}. {replacement}."
        )
    }
}

/// Each such use with its node, in the order of the backward pass.
pub(crate) fn wrong_gradients<'a>(graph: SnapshotView<'a>) -> Vec<(&'a Node, WrongGradient)> {
    let (mut found, mut has_gradient) = (Vec::new(), vec![false; graph.nodes.len()]);
    for node in graph.with_role(Role::Differentiated).rev() {
        let inputs = graph.input_indices(node);
        let Some(&first) = inputs.first() else {
            continue;
        };
        let input = &graph.nodes[first as usize];
        let divides = |kernel: &[usize; 2]| {
            let image = graph.dims(input).iter().skip(2);
            image
                .zip(kernel)
                .all(|(size, window)| size.is_multiple_of(*window))
        };
        let fault = match &node.op {
            Operator::Conv1d(_) => has_strided_kernel(graph, node).then_some(CONV1D),
            Operator::Matmul => stacks_strided_rows(graph, node).then_some(MATMUL),
            _ if input.role == Role::Input => None,
            Operator::MaxPool2d { kernel } if *kernel != [1, 1] => Some(MAX_POOL),
            Operator::AvgPool2d { kernel } if !divides(kernel) => Some(AVG_POOL),
            Operator::UpsampleNearest1d | Operator::UpsampleNearest2d => {
                has_gradient[first as usize].then_some(UPSAMPLE)
            }
            Operator::Scatter { .. } => Some(SCATTER),
            Operator::ScatterAdd { .. } => Some(SCATTER_ADD),
            Operator::Reshape => is_reordering(graph, node, input).then_some(UNFOLD),
            _ => None,
        };
        found.extend(fault.map(|fault| (node, fault)));
        inputs
            .iter()
            .for_each(|&input| has_gradient[input as usize] = true);
    }
    found
}

/// candle records `unfold` as a reshape. A real one is contiguous or changes only dimensions of size 1,
/// and unfolding the last dimension keeps the order too.
fn is_reordering(graph: SnapshotView<'_>, node: &Node, input: &Node) -> bool {
    let sizes = |node| graph.dims(node).iter().filter(|&&size| size != 1);
    let leading = graph
        .dims(input)
        .split_last()
        .map_or(&[][..], |(_, leading)| leading);
    !graph.strides(node).is_empty()
        && sizes(node).ne(sizes(input))
        && !graph.dims(node).starts_with(leading)
}

/// `conv1d` reads any kernel as if it were contiguous. For a kernel's own gradient, its backward pass
/// convolves with the result's gradient, with samples and channels transposed.
fn has_strided_kernel(graph: SnapshotView<'_>, node: &Node) -> bool {
    let is_transposed = graph.dims(node).iter().take(2).all(|&size| size > 1);
    let kernel = graph.inputs(node).nth(1);
    kernel.is_some_and(|kernel| {
        !graph.strides(kernel).is_empty() || (kernel.role != Role::Input && is_transposed)
    })
}

/// If the right side is one matrix for all samples, and the samples of the left follow one another, `matmul`
/// takes those for one tall matrix. It does not check that their rows follow one another too.
fn stacks_strided_rows(graph: SnapshotView<'_>, node: &Node) -> bool {
    let mut inputs = graph.inputs(node);
    let Some((left, right)) = inputs.next().zip(inputs.next()) else {
        return false;
    };
    let ([batch @ .., rows, columns], [.., row_stride, _]) =
        (graph.dims(left), graph.strides(left))
    else {
        return false;
    };
    batch.iter().rposition(|&size| size > 1).is_some_and(|dim| {
        graph.strides(right).get(dim) == Some(&0)
            && graph.strides(left)[dim] == rows * columns
            && row_stride != columns
    })
}
