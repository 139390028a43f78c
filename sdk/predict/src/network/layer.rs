//! The layers that every description comes down to.

use super::{Activation, Architecture, Cell};

/// One layer, which a model may have several of.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub(crate) path: String,
    pub(crate) piece: Piece,
    /// Of its output, over the whole batch.
    pub(crate) rows: f64,
    pub(crate) width: f64,
    pub(crate) repeats: f64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Piece {
    /// With `tied`, its weight is another layer's.
    Dense {
        inputs: f64,
        bias: bool,
        tied: bool,
    },
    Embedding {
        entries: f64,
    },
    /// All that lies between the projections.
    Attention(Attention),
    LayerNorm,
    RmsNorm,
    Activation(Activation),
    Dropout,
    /// The sum with a tensor that has so many rows, or as many as its own.
    Add {
        rows: f64,
    },
    /// The product with a second tensor.
    Gate,
    /// Some of so many rows.
    Select {
        from: f64,
    },
    Convolution(Convolution),
    /// The greatest of so many elements.
    Pool {
        window: f64,
    },
    Recurrent {
        cell: Cell,
        inputs: f64,
    },
    CrossEntropy,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Attention {
    /// Whose way of scaling and masking.
    pub(crate) style: Architecture,
    pub(crate) heads: f64,
    pub(crate) key_heads: f64,
    pub(crate) dropout: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Convolution {
    pub(crate) input_rows: f64,
    pub(crate) input_channels: f64,
    /// The kernel's positions.
    pub(crate) window: f64,
    pub(crate) bias: bool,
}

impl Piece {
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Dense { .. } => "dense",
            Self::Embedding { .. } => "embedding",
            Self::Attention(_) => "attention",
            Self::LayerNorm => "layer_norm",
            Self::RmsNorm => "rms_norm",
            Self::Activation(_) => "activation",
            Self::Dropout => "dropout",
            Self::Add { .. } => "add",
            Self::Gate => "gate",
            Self::Select { .. } => "select",
            Self::Convolution(_) => "convolution",
            Self::Pool { .. } => "pool",
            Self::Recurrent { .. } => "recurrent",
            Self::CrossEntropy => "loss",
        }
    }
}

impl Layer {
    /// The elements of each of its own parameters.
    pub(crate) fn parameters(&self) -> Vec<f64> {
        let width = self.width;
        let with_bias = |weight: Option<f64>, bias: bool| {
            weight
                .into_iter()
                .chain(bias.then_some(width))
                .collect::<Vec<_>>()
        };
        match self.piece {
            Piece::Dense { inputs, bias, tied } => {
                with_bias((!tied).then_some(inputs * width), bias)
            }
            Piece::Convolution(it) => {
                with_bias(Some(it.window * it.input_channels * width), it.bias)
            }
            Piece::Embedding { entries } => vec![entries * width],
            Piece::LayerNorm => vec![width; 2],
            Piece::RmsNorm => vec![width],
            Piece::Recurrent { cell, inputs } => [inputs, width, 1.0, 1.0]
                .map(|size| size * cell.gates() * width)
                .into(),
            _ => Vec::new(),
        }
    }
}
