//! [`Kernel`], one call that candle makes to its backend, with all that its time depends on.

use super::{Node, Operator};

/// One call that candle makes to its backend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kernel {
    /// What it does.
    pub kind: KernelKind,
    /// The elements that it goes through: those of its input for a reduction, and otherwise of its result.
    pub elements: f64,
    /// The size of each.
    pub element_bytes: f64,
    /// The bytes that it reads.
    pub read_bytes: f64,
    /// The size of the tensor that it allocates.
    pub written_bytes: f64,
}

/// The kinds of kernel that a backend runs in different ways.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KernelKind {
    /// It only makes a tensor that shares its storage.
    View,
    /// Zeros or ones.
    Fill,
    /// A function of each element.
    Map(Function, Layout),
    /// Concatenates tensors, by copying one after another.
    Join {
        /// How many.
        parts: f64,
        /// The mean length of the runs that are copied.
        width: f64,
    },
    /// A sum, a maximum or a minimum.
    Reduce(Reduction),
    /// `[b, m, k, n]`: `b` products of `[m, k]` and `[k, n]`.
    Matmul([f64; 4]),
    /// `[b, m, k, n]`: `b` images with `m` positions in the result, and `k` inputs to each of `n` channels.
    Convolution([f64; 4]),
    /// `[taps, m, k, n]`: each tap spreads `m` positions with `k` channels over `n` channels.
    TransposedConvolution([f64; 4]),
    /// Pooling or upsampling, in which each element has so many inputs.
    Window(f64),
    /// Copies runs of so many elements from places that indices give.
    Gather(f64),
    /// Adds slices to a copy of a tensor, one after another.
    IndexAdd {
        /// How many slices.
        slices: f64,
        /// The elements in each.
        width: f64,
    },
}

/// The functions of one element, grouped by their cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    /// None at all.
    Copy,
    /// One that only tests or changes the sign, such as `relu`. It needs no conversion of a 16-bit float.
    Sign,
    /// One instruction on one operand, such as `sqr`.
    Unary,
    /// One instruction on two.
    Binary,
    /// `affine`, which a CPU never divides among threads.
    Affine,
    /// A comparison, a selection or a conversion.
    Mask,
    /// `exp`, and those that take about as long.
    Exp,
    /// `tanh`, and the GELU that is made of it.
    Tanh,
    /// `erf`, and the GELU that is made of it.
    Erf,
    /// `powf`.
    Pow,
    /// A random number.
    Random,
    /// A custom operation, whose work is unknown.
    Custom,
}

/// How a kernel finds the elements of its least regular operand.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Layout {
    /// The operand's dimensions, or 0 if it is contiguous.
    pub rank: usize,
    /// The length of its rows.
    pub width: f64,
    /// How it goes along them.
    pub stride: Stride,
}

/// The distance between neighbours in a row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stride {
    /// They are next to each other.
    #[default]
    One,
    /// They are one element, which is broadcast.
    Zero,
    /// They are a row or more apart, as after a transposition.
    Far,
}

/// The shape of a reduction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reduction {
    /// Whether it is a sum.
    pub is_sum: bool,
    /// The elements that go into each result.
    pub length: f64,
    /// The dimensions of its input.
    pub rank: usize,
    /// How many of them it reduces.
    pub dims: usize,
    /// Whether the elements of each result are next to each other.
    pub is_contiguous: bool,
}

impl Kernel {
    /// A kernel that reads `operands` tensors of the size of its result.
    pub fn new(kind: KernelKind, elements: f64, element_bytes: f64, operands: f64) -> Self {
        Self {
            kind,
            elements,
            element_bytes,
            read_bytes: operands * elements * element_bytes,
            written_bytes: elements * element_bytes,
        }
    }

    /// A function of each element of contiguous tensors.
    pub fn map(function: Function, elements: f64, element_bytes: f64) -> Self {
        let operands = match function {
            Function::Random => 0.0,
            Function::Binary => 2.0,
            _ => 1.0,
        };
        let kind = KernelKind::Map(function, Layout::default());
        Self::new(kind, elements, element_bytes, operands)
    }

    /// `b` products of `[m, k]` and `[k, n]`, or a convolution of that size.
    pub fn product(kind: KernelKind, [b, m, k, n]: [f64; 4], element_bytes: f64) -> Self {
        Self {
            read_bytes: b * (m * k + k * n) * element_bytes,
            ..Self::new(kind, b * m * n, element_bytes, 0.0)
        }
    }

    /// The same kernel on elements of another size.
    pub fn with_element_bytes(self, element_bytes: f64) -> Self {
        let factor = element_bytes / self.element_bytes;
        Self {
            element_bytes,
            read_bytes: factor * self.read_bytes,
            written_bytes: factor * self.written_bytes,
            ..self
        }
    }
}

impl Function {
    pub(super) fn of(op: &Operator) -> Self {
        use Operator::*;
        match op {
            Add | Sub | Mul | Div | Maximum | Minimum => Self::Binary,
            Abs | Neg | Relu | Sign => Self::Sign,
            Recip | Sqr | Sqrt => Self::Unary,
            Exp | Log | Sin | Cos | Silu | Elu | Floor | Ceil | Round => Self::Exp,
            Tanh | Gelu => Self::Tanh,
            Erf | GeluErf => Self::Erf,
            Powf { .. } => Self::Pow,
            Affine => Self::Affine,
            Cmp | WhereCond | ToDtype => Self::Mask,
            Custom(_) | Unknown => Self::Custom,
            _ => Self::Copy,
        }
    }
}

impl Layout {
    /// That of the least regular of the `operands`.
    pub(super) fn of<'a>(operands: impl IntoIterator<Item = &'a Node>) -> Self {
        let strided = operands.into_iter().filter(|node| !node.strides.is_empty());
        let layouts = strided.map(|node| {
            let stride = match node.row_dim().and_then(|dim| node.strides.get(dim)) {
                Some(0) => Stride::Zero,
                Some(1) | None => Stride::One,
                Some(_) => Stride::Far,
            };
            Self::view(node, stride)
        });
        layouts
            .max_by_key(|layout| layout.stride)
            .unwrap_or_default()
    }

    /// That of a view with the shape of `like`.
    pub(super) fn view(like: &Node, stride: Stride) -> Self {
        Self {
            rank: like.dims.len(),
            width: like.row_dim().map_or(1.0, |dim| like.dim(dim)),
            stride,
        }
    }
}

impl Reduction {
    /// The one that takes a contiguous tensor of the shape of `large` to that of `small`.
    pub(super) fn between(large: &Node, small: &Node, is_sum: bool) -> Self {
        let rank = large.dims.len();
        let added = rank.saturating_sub(small.dims.len());
        let is_reduced =
            |&dim: &usize| dim < added || small.dims.get(dim - added) != large.dims.get(dim);
        let reduced = (0..rank).filter(is_reduced);
        let dims = reduced.clone().count();
        Self {
            is_sum,
            length: large.elements() / small.elements().max(1.0),
            rank,
            dims,
            is_contiguous: reduced.min().is_none_or(|first| first + dims == rank),
        }
    }
}

impl KernelKind {
    /// `left` times `right`, where `sizes` are `[m, k, n]`. candle stacks a batch that shares its right factor.
    pub(super) fn matmul(result: &Node, [m, k, n]: [f64; 3], is_shared: bool) -> Self {
        let b = result.elements() / (m * n).max(1.0);
        Self::Matmul(if is_shared {
            [1.0, b * m, k, n]
        } else {
            [b, m, k, n]
        })
    }

    /// The convolution of `kernel` that gives a tensor like `narrow`.
    pub(super) fn convolution(narrow: &Node, kernel: &Node) -> Self {
        let inputs = kernel.dim(1) * kernel.spatial_size();
        Self::Convolution([narrow.dim(0), narrow.spatial_size(), inputs, kernel.dim(0)])
    }

    /// The transpose of that convolution.
    pub(super) fn transposed_convolution(narrow: &Node, kernel: &Node) -> Self {
        let positions = narrow.dim(0) * narrow.spatial_size();
        Self::TransposedConvolution([
            kernel.spatial_size(),
            positions,
            kernel.dim(0),
            kernel.dim(1),
        ])
    }

    /// Adds the slices of `source` along `dim`.
    pub(super) fn index_add(source: &Node, dim: usize) -> Self {
        let slices = source.dim(dim);
        let width = source.elements() / slices.max(1.0);
        Self::IndexAdd { slices, width }
    }
}
