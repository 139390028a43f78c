//! [`Work`], the sum of some kernels, and the [`Tally`] through which the [table](super::table) lists them.

use std::ops::AddAssign;

use super::{Function, Kernel, KernelKind, Layout, Node, Operator};

/// What some kernels compute, move and allocate. The figures are floats, as their sums over a long
/// run overflow a `u64`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// Floating-point operations. A multiply-add is 2, and any other function of an element is 1.
    pub flops: f64,
    /// Bytes read and written, each once for each kernel.
    pub bytes: f64,
    /// How many tensors are allocated. A view is none, and nor is a scratch buffer that a kernel
    /// frees before it returns, which depends on the backend.
    pub tensors: u32,
    /// Their size.
    pub allocated_bytes: f64,
    /// The part of that which is freed as soon as the next kernel has read it.
    pub freed_bytes: f64,
    /// How many functions of each element a CPU divides among its threads.
    pub parallel_kernels: u32,
}

impl AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        self.flops += other.flops;
        self.bytes += other.bytes;
        self.tensors = self.tensors.saturating_add(other.tensors);
        self.allocated_bytes += other.allocated_bytes;
        self.freed_bytes += other.freed_bytes;
        self.parallel_kernels = self.parallel_kernels.saturating_add(other.parallel_kernels);
    }
}

/// A kernel over the elements of one shape.
#[derive(Clone, Copy)]
pub(super) enum Elementwise {
    /// `zeros_like` or `ones_like`.
    Fill,
    Unary(Function),
    Affine,
    Binary,
    /// A comparison, which gives a mask of bytes.
    Compare,
    /// The same with a tensor of zeros that is made for it.
    CompareWithZero,
    /// Converts a mask to the float type.
    FromMask,
    /// `where_cond`.
    Select,
    /// Adds a gradient to the sum so far. It counts as bytes alone, so that the FLOPs of a product
    /// are those of a textbook.
    Accumulate,
}

/// Adds up kernels, and shows each to a visitor.
pub(super) struct Tally<V> {
    pub(super) work: Work,
    pub(super) visit: V,
}

impl<V: FnMut(Kernel)> Tally<V> {
    pub(super) fn new(visit: V) -> Self {
        let work = Work::default();
        Self { work, visit }
    }

    /// Adds a kernel over the elements of `like`. The sizes are the bytes that it reads, its FLOPs, and the
    /// bytes of the tensor that it writes.
    pub(super) fn kernel(&mut self, kind: KernelKind, like: &Node, sizes: [f64; 3]) {
        let [read_bytes, flops, written_bytes] = sizes;
        self.work += Work {
            flops,
            bytes: read_bytes + written_bytes,
            tensors: 1,
            allocated_bytes: written_bytes,
            ..Work::default()
        };
        (self.visit)(Kernel {
            kind,
            elements: like.elements(),
            element_bytes: like.element_bytes(),
            read_bytes,
            written_bytes,
        });
    }

    /// Adds a copy of so many `bytes` of a tensor with the type of `like`, or so many zeros.
    pub(super) fn part(&mut self, kind: KernelKind, like: &Node, bytes: f64) {
        let operands = f64::from(kind != KernelKind::Fill);
        self.work += Work {
            bytes: (operands + 1.0) * bytes,
            tensors: 1,
            allocated_bytes: bytes,
            ..Work::default()
        };
        let size = like.element_bytes();
        (self.visit)(Kernel::new(kind, bytes / size, size, operands));
    }

    /// Adds `kernels` on contiguous tensors of the shape and type of `like`.
    pub(super) fn elementwise(&mut self, like: &Node, kernels: &[Elementwise]) {
        self.strided(like, kernels, Layout::default());
    }

    /// The same where each has an operand with this `layout`.
    pub(super) fn strided(&mut self, like: &Node, kernels: &[Elementwise], layout: Layout) {
        use Elementwise::*;
        let (elements, bytes) = (like.elements(), like.bytes());
        for &kernel in kernels {
            let is_divided = matches!(kernel, Unary(_) | Binary | Accumulate);
            self.work.parallel_kernels += u32::from(is_divided && like.is_large());
            let (function, sizes) = match kernel {
                Fill => {
                    self.kernel(KernelKind::Fill, like, [0.0, 0.0, bytes]);
                    continue;
                }
                CompareWithZero => {
                    self.elementwise(like, &[Fill, Compare]);
                    self.work.freed_bytes += bytes;
                    continue;
                }
                Unary(function) => (function, [bytes, elements, bytes]),
                Affine => (Function::Affine, [bytes, 2.0 * elements, bytes]),
                Binary => (Function::Binary, [2.0 * bytes, elements, bytes]),
                Compare => (Function::Mask, [2.0 * bytes, elements, elements]),
                FromMask => (Function::Mask, [elements, 0.0, bytes]),
                Select => (Function::Mask, [2.0 * bytes + elements, 0.0, bytes]),
                Accumulate => (Function::Binary, [2.0 * bytes, 0.0, bytes]),
            };
            self.kernel(KernelKind::Map(function, layout), like, sizes);
        }
    }
}

/// The FLOPs of a product's or a convolution's forward pass.
pub(super) fn product_flops(node: &Node, inputs: &[&Node]) -> f64 {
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
