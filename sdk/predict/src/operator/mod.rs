//! [`Operator`], the unit of work that is timed and predicted: one call that a framework makes to
//! the device, with its sizes.

mod kernel;
mod terms;

use candle_meter_analysis::Dtype;
use candle_meter_input::{Error, named, require};
use serde::{Deserialize, Serialize};

pub(crate) use self::terms::{FIXED_TERM, OnDevice};

/// More elements than any device holds.
const MAX_ELEMENTS: f64 = 1e13;

named! {
    /// A kind of operator, whose times are fitted by one curve. The kinds from `Fill` on are
    /// candle's building blocks.
    pub enum Family: "operator" {
        Linear = "linear" | "dense" | "matmul" | "gemm" | "addmm",
        Bmm = "bmm",
        Conv = "conv" | "conv2d" | "convolution",
        Add = "add" | "sub",
        Mul = "mul",
        Div = "div",
        Pow = "pow",
        AddScalar = "add_scalar" | "affine",
        MulScalar = "mul_scalar",
        DivScalar = "div_scalar",
        PowScalar = "pow_scalar",
        Relu = "relu",
        Gelu = "gelu",
        Tanh = "tanh",
        Softmax = "softmax",
        LayerNorm = "layernorm",
        Fill = "fill",
        Copy = "copy",
        Exp = "exp",
        Random = "random",
        Gather = "gather" | "embedding",
        /// A binary operator with one operand broadcast along the rows or the columns.
        Broadcast = "broadcast",
        /// A binary operator with one operand's last two dimensions swapped.
        Transposed = "transposed",
        /// A sum along the last dimension.
        SumRows = "sum_rows",
        MaxRows = "max_rows",
        /// A sum along the first dimension.
        SumColumns = "sum_columns",
        ConvTransposed = "conv_transposed",
        /// Adds rows to those of a table, as an embedding's backward pass does.
        IndexAdd = "index_add",
    }
}

impl Family {
    /// Whether it is a matrix product of `[b, m, k]` and `[b, k, n]`. The others work on `[m, n]`.
    pub fn is_product(self) -> bool {
        matches!(
            self,
            Self::Linear | Self::Bmm | Self::Conv | Self::ConvTransposed
        )
    }

    /// How many tensors of its shape it reads and writes.
    pub(crate) fn passes(self) -> f64 {
        match self {
            Self::Fill | Self::Random | Self::SumRows | Self::MaxRows | Self::SumColumns => 1.0,
            Self::Add | Self::Mul | Self::Div | Self::Pow | Self::Transposed => 3.0,
            _ => 2.0,
        }
    }

    /// The most similar family, whose timings are used if this one has none.
    pub(crate) fn fallback(self) -> Option<Self> {
        match self {
            Self::Linear | Self::Add => None,
            Self::Bmm | Self::Conv => Some(Self::Linear),
            Self::ConvTransposed => Some(Self::Conv),
            Self::IndexAdd => Some(Self::Gather),
            Self::Gelu | Self::Exp | Self::PowScalar => Some(Self::Tanh),
            Self::SumRows | Self::MaxRows | Self::SumColumns => Some(Self::Softmax),
            Self::Mul | Self::Div | Self::Pow | Self::AddScalar | Self::Transposed => {
                Some(Self::Add)
            }
            _ => Some(Self::AddScalar),
        }
    }
}

/// One call of an operator. [`Family::is_product`] explains the sizes. A convolution has `b` images
/// of `m` output positions, with `k` inputs to each of `n` channels.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the family says what the sizes are")]
pub struct Operator {
    pub family: Family,
    pub dtype: Dtype,
    pub b: f64,
    pub m: f64,
    pub k: f64,
    pub n: f64,
}

impl Operator {
    /// An element-wise operator, or a reduction, over a matrix of `[m, n]`.
    pub fn elementwise(family: Family, dtype: Dtype, [m, n]: [f64; 2]) -> Self {
        Self::product(family, dtype, [1.0, m, 0.0, n])
    }

    /// A matrix product or a convolution.
    pub fn product(family: Family, dtype: Dtype, [b, m, k, n]: [f64; 4]) -> Self {
        Self {
            family,
            dtype,
            b,
            m,
            k,
            n,
        }
    }

    /// `[b, m, k, n]`.
    pub(crate) fn sizes(&self) -> [f64; 4] {
        [self.b, self.m, self.k, self.n]
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let (family, [b, m, k, n]) = (self.family, self.sizes());
        let k = if family.is_product() { k } else { 1.0 };
        require!(
            b.min(m).min(k).min(n) >= 1.0,
            "{family} cannot have a size of 0"
        );
        check_elements(b * (m * n).max(m * k).max(k * n))
    }
}

pub(crate) fn check_elements(elements: f64) -> Result<(), Error> {
    require!(
        elements <= MAX_ELEMENTS,
        "a tensor of {elements:.0e} elements is too large for any device"
    );
    Ok(())
}
