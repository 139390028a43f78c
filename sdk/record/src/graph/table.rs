//! What each of candle's operators does, as `tensor.rs` of candle-core 0.11 does it. The other half
//! of the table is in [`backward`](super::backward).

use super::backward::{gradient_positions, term};
use super::work::Elementwise::{Accumulate, Fill};
use super::work::{Tally, product_flops};
use super::{Function, Graph, Kernel, KernelKind, Layout, Node, Operator, Reduction, Work};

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
        let forward = self.forward_work(|_, _| {}).into_iter();
        let both = forward.zip(self.backward_work(|_, _| {}));
        both.map(|(forward, backward)| NodeWork { forward, backward })
            .collect()
    }

    /// Visits each kernel with its node's index, and with 0 in the forward pass or 1 in the backward.
    pub fn kernels(&self, mut visit: impl FnMut(usize, usize, Kernel)) {
        self.forward_work(|node, kernel| visit(node, 0, kernel));
        self.backward_work(|node, kernel| visit(node, 1, kernel));
    }

    pub(super) fn forward_work(&self, mut visit: impl FnMut(usize, Kernel)) -> Vec<Work> {
        let mut storage_bytes = Vec::with_capacity(self.nodes.len());
        let work = |(index, node): (usize, &Node)| {
            let (inputs, mut tally) =
                (self.inputs(node), Tally::new(|kernel| visit(index, kernel)));
            let cloned =
                cloned_storage(node, &inputs).and_then(|at| storage_bytes.get(at).copied());
            storage_bytes.push(cloned.unwrap_or_else(|| node.distinct_bytes()));
            match cloned {
                Some(bytes) => tally.part(
                    KernelKind::Map(Function::Copy, Layout::default()),
                    node,
                    bytes,
                ),
                None if inputs.is_empty() => {}
                None if node.storage as usize == index => forward(node, &inputs, &mut tally),
                None => (tally.visit)(Kernel::new(
                    KernelKind::View,
                    0.0,
                    node.element_bytes(),
                    0.0,
                )),
            }
            tally.work
        };
        self.nodes.iter().enumerate().map(work).collect()
    }

    fn backward_work(&self, mut visit: impl FnMut(usize, Kernel)) -> Vec<Work> {
        let mut all = vec![Work::default(); self.nodes.len()];
        let mut has_sum = vec![false; self.nodes.len()];
        for (index, node) in self.differentiated() {
            let (inputs, mut tally) =
                (self.inputs(node), Tally::new(|kernel| visit(index, kernel)));
            for position in gradient_positions(node, &inputs) {
                let term = term(node, &inputs, position, &mut tally.visit);
                tally.work += term.work;
                if !std::mem::replace(&mut has_sum[node.inputs[position] as usize], true) {
                    tally.elementwise(inputs[position], &[Fill]);
                }
                if !term.is_new_sum {
                    tally.strided(inputs[position], &[Accumulate], term.layout);
                }
            }
            if has_known_backward(&node.op) {
                all[index] = tally.work;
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

/// For a node that is no view.
fn forward(node: &Node, inputs: &[&Node], tally: &mut Tally<impl FnMut(Kernel)>) {
    use Operator::*;
    let (elements, first, last) = (node.elements(), inputs[0], inputs[inputs.len() - 1]);
    let mut read_bytes: f64 = inputs.iter().map(|input| input.distinct_bytes()).sum();
    let map = KernelKind::Map(Function::of(&node.op), Layout::of(inputs.iter().copied()));
    let (kind, flops) = match &node.op {
        Variable | Constant | Recompute => return,
        Custom(_) | Unknown => {
            let kernel = Kernel::new(map, elements, node.element_bytes(), 0.0);
            return (tally.visit)(Kernel {
                read_bytes,
                ..kernel
            });
        }
        Elu | Powf { .. } | Cmp => (map, elements),
        Add | Sub | Mul | Div | Maximum | Minimum | Exp | Log | Sin | Cos | Abs | Neg | Recip
        | Sqr | Sqrt | Gelu | GeluErf | Erf | Relu | Silu | Tanh | Floor | Ceil | Round | Sign => {
            tally.work.parallel_kernels = node.is_large().into();
            (map, elements)
        }
        Affine => (map, 2.0 * elements),
        Sum | Min | Max | Argmin | Argmax => {
            let mut reduction = Reduction::between(first, node, node.op == Sum);
            reduction.is_contiguous &= first.strides.is_empty();
            let sizes = [read_bytes, first.elements(), node.bytes()];
            return tally.kernel(KernelKind::Reduce(reduction), first, sizes);
        }
        Matmul => {
            let ([m, n], [_, k]) = (node.matrix_dims(), first.matrix_dims());
            let kind = KernelKind::matmul(node, [m, k, n], last.is_shared_matrix());
            (kind, product_flops(node, inputs))
        }
        Conv1d(_) | Conv2d(_) => (
            KernelKind::convolution(node, last),
            product_flops(node, inputs),
        ),
        ConvTranspose1d(_) | ConvTranspose2d(_) => (
            KernelKind::transposed_convolution(first, last),
            product_flops(node, inputs),
        ),
        AvgPool2d { kernel } | MaxPool2d { kernel } => {
            let taps = kernel[0] as f64 * kernel[1] as f64;
            (KernelKind::Window(taps), elements * taps)
        }
        UpsampleBilinear2d => (KernelKind::Window(4.0), 8.0 * elements),
        UpsampleNearest1d | UpsampleNearest2d => (KernelKind::Window(1.0), 0.0),
        ScatterAdd { dim } | IndexAdd { dim } => {
            (KernelKind::index_add(last, *dim), last.elements())
        }
        Scatter { dim } => (KernelKind::index_add(last, *dim), 0.0),
        Gather { .. } | IndexSelect { .. } => {
            read_bytes = node.bytes() + inputs.get(1).map_or(0.0, |ids| ids.bytes());
            let run = match node.op {
                IndexSelect { dim } => node.size_after(dim),
                _ => 1.0,
            };
            (KernelKind::Gather(run), 0.0)
        }
        Cat { dim } => {
            let width = first.dim(*dim) * first.size_after(*dim);
            (
                KernelKind::Join {
                    parts: inputs.len() as f64,
                    width,
                },
                0.0,
            )
        }
        WhereCond
        | SliceScatter0
        | Narrow { .. }
        | Copy
        | Broadcast
        | Reshape
        | Transpose
        | Permute
        | ToDtype
        | ToDevice => (map, 0.0),
    };
    tally.kernel(kind, node, [read_bytes, flops, node.bytes()]);
}
