//! What each of candle's operators does, as `tensor.rs` of candle-core 0.11 does it. The other half
//! of the table is in [`backward`](super::backward).

use super::backward::gradient_terms;
use super::kernels::Elementwise::{Accumulate, Fill};
use super::kernels::product_flops;
use super::{Graph, Node, Operator, Work};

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
        let forward = self.forward_work().into_iter();
        let mut all: Vec<_> = forward
            .map(|forward| NodeWork {
                forward,
                ..NodeWork::default()
            })
            .collect();
        let mut has_sum = vec![false; self.nodes.len()];
        for (index, node) in self.differentiated() {
            let mut work = Work::default();
            for (input, term) in gradient_terms(self, node) {
                work += term.work;
                if !std::mem::replace(&mut has_sum[input], true) {
                    work.elementwise(&self.nodes[input], &[Fill]);
                }
                if !term.is_new_sum {
                    work.elementwise(&self.nodes[input], &[Accumulate]);
                }
            }
            if has_known_backward(&node.op) {
                all[index].backward = work;
            }
        }
        all
    }

    pub(super) fn forward_work(&self) -> Vec<Work> {
        let mut storage_bytes = Vec::with_capacity(self.nodes.len());
        let work = |(index, node): (u32, &Node)| {
            let (inputs, mut work) = (self.inputs(node), Work::default());
            let cloned =
                cloned_storage(node, &inputs).and_then(|at| storage_bytes.get(at).copied());
            storage_bytes.push(cloned.unwrap_or_else(|| node.distinct_bytes()));
            match cloned {
                Some(bytes) => work.kernel(bytes, 0.0, bytes),
                None if node.storage == index => work = forward(node, &inputs),
                None => {}
            }
            work
        };
        (0..).zip(&self.nodes).map(work).collect()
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

/// For a node that is no view.
fn forward(node: &Node, inputs: &[&Node]) -> Work {
    use Operator::*;
    let (elements, mut work) = (node.elements(), Work::default());
    let input_elements = |index: usize| inputs.get(index).map_or(0.0, |input| input.elements());
    let mut read_bytes: f64 = inputs.iter().map(|input| input.distinct_bytes()).sum();
    let flops = match &node.op {
        Variable | Constant | Custom(_) | Recompute | Unknown => return work,
        Elu | Powf { .. } | Cmp => elements,
        Add | Sub | Mul | Div | Maximum | Minimum | Exp | Log | Sin | Cos | Abs | Neg | Recip
        | Sqr | Sqrt | Gelu | GeluErf | Erf | Relu | Silu | Tanh | Floor | Ceil | Round | Sign => {
            work.parallel_kernels = node.is_large().into();
            elements
        }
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
