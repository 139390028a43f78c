//! The kernels that the [table](super::table) is written in, and the work that each is.

use std::ops::AddAssign;

use super::{Node, Operator};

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
    Unary,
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

impl Work {
    /// Adds a kernel that reads and computes this much, and writes a new tensor.
    pub(super) fn kernel(&mut self, read_bytes: f64, flops: f64, result_bytes: f64) {
        self.kernel_in_parts(1, read_bytes, flops, result_bytes);
    }

    /// The same work, divided among so many kernels that each write a tensor.
    pub(super) fn kernel_in_parts(
        &mut self,
        parts: u32,
        read_bytes: f64,
        flops: f64,
        result_bytes: f64,
    ) {
        *self += Self {
            flops,
            bytes: read_bytes + result_bytes,
            tensors: parts,
            allocated_bytes: result_bytes,
            ..Self::default()
        };
    }

    /// Adds `kernels` on tensors of the shape and type of `like`.
    pub(super) fn elementwise(&mut self, like: &Node, kernels: &[Elementwise]) {
        let (elements, bytes) = (like.elements(), like.bytes());
        for kernel in kernels {
            let is_divided = matches!(
                kernel,
                Elementwise::Unary | Elementwise::Binary | Elementwise::Accumulate
            );
            self.parallel_kernels += u32::from(is_divided && like.is_large());
            match kernel {
                Elementwise::Fill => self.kernel(0.0, 0.0, bytes),
                Elementwise::Unary => self.kernel(bytes, elements, bytes),
                Elementwise::Affine => self.kernel(bytes, 2.0 * elements, bytes),
                Elementwise::Binary => self.kernel(2.0 * bytes, elements, bytes),
                Elementwise::Compare => self.kernel(2.0 * bytes, elements, elements),
                Elementwise::CompareWithZero => {
                    self.elementwise(like, &[Elementwise::Fill, Elementwise::Compare]);
                    self.freed_bytes += bytes;
                }
                Elementwise::FromMask => self.kernel(elements, 0.0, bytes),
                Elementwise::Select => self.kernel(2.0 * bytes + elements, 0.0, bytes),
                Elementwise::Accumulate => self.kernel(2.0 * bytes, 0.0, bytes),
            }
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
