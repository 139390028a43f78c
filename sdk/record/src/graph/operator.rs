//! candle's operators, with the arguments that their shapes do not imply.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

/// What made a tensor: one of the variants of candle's `Op`, or nothing that the graph shows.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs, reason = "the names are those of candle's methods")]
pub enum Operator {
    /// A tensor that gets a gradient, and has no inputs.
    Variable,
    /// A tensor whose operator candle did not keep, because no input of it was tracked.
    Constant,

    Add,
    Sub,
    Mul,
    Div,
    Maximum,
    Minimum,

    Exp,
    Log,
    Sin,
    Cos,
    Abs,
    Neg,
    Recip,
    Sqr,
    Sqrt,
    Gelu,
    GeluErf,
    Erf,
    Relu,
    Silu,
    Tanh,
    Floor,
    Ceil,
    Round,
    Sign,
    Affine,
    Elu,
    /// The exponent is known if it is a small whole number.
    Powf {
        exponent: Option<u8>,
    },
    /// A comparison. candle keeps only its left input.
    Cmp,
    WhereCond,

    Sum,
    Min,
    Max,
    Argmin,
    Argmax,

    Matmul,
    Conv1d(Convolution),
    Conv2d(Convolution),
    ConvTranspose1d(Convolution),
    ConvTranspose2d(Convolution),
    AvgPool2d {
        kernel: [usize; 2],
    },
    MaxPool2d {
        kernel: [usize; 2],
    },
    UpsampleNearest1d,
    UpsampleNearest2d,
    UpsampleBilinear2d,

    Gather {
        dim: usize,
    },
    Scatter {
        dim: usize,
    },
    ScatterAdd {
        dim: usize,
    },
    IndexSelect {
        dim: usize,
    },
    IndexAdd {
        dim: usize,
    },
    SliceScatter0,
    Cat {
        dim: usize,
    },
    Narrow {
        dim: usize,
        start: usize,
    },

    Copy,
    Broadcast,
    Reshape,
    Transpose,
    Permute,
    ToDtype,
    ToDevice,

    /// A `CustomOp1`, `CustomOp2` or `CustomOp3`, by its own name.
    Custom(Cow<'static, str>),
    /// One of the nodes that stand for a recomputed block.
    #[strum(serialize = "(recompute)")]
    Recompute,
    /// An operator that could not be read, or that a later release added.
    #[serde(other)]
    Unknown,
}

/// The settings of a convolution, which are the same in each spatial dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names are candle's")]
pub struct Convolution {
    pub padding: usize,
    pub stride: usize,
    pub dilation: usize,
}

impl Operator {
    /// Its name in every report and export.
    pub fn name(&self) -> Cow<'static, str> {
        match self {
            Self::Custom(name) => name.clone(),
            own => Cow::Borrowed(own.into()),
        }
    }

    /// Whether it is a variable or a constant, which no operator of the graph made.
    pub fn is_leaf(&self) -> bool {
        matches!(self, Self::Variable | Self::Constant)
    }

    /// Whether it is a matrix product or a convolution.
    pub fn is_product(&self) -> bool {
        matches!(
            self,
            Self::Matmul
                | Self::Conv1d(_)
                | Self::Conv2d(_)
                | Self::ConvTranspose1d(_)
                | Self::ConvTranspose2d(_)
        )
    }
}
