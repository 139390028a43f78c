//! The basic layers. candle-nn's own do not suit training. Its `LayerNorm` has no backward pass, so
//! nothing before one learns, and its dropout can be neither seeded on a CPU nor recomputed.

use std::cell::RefCell;

use candle_core::{D, DType, Module, Result, Tensor};
use candle_meter::{Dropout, instrument_layer};
use candle_nn::{Init, Linear, VarBuilder, ops};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// Matrices start at zero. [`weights`](crate::weights) then randomizes or loads them.
const ZERO: Init = Init::Const(0.0);

/// A linear layer that computes in the type of its input.
pub(super) struct Dense {
    weight: Tensor,
    bias: Tensor,
}

impl Dense {
    pub(super) fn new(inputs: usize, outputs: usize, vb: VarBuilder<'_>) -> Result<Self> {
        Self::tied(vb.get_with_hints((outputs, inputs), "weight", ZERO)?, vb)
    }

    /// A layer that shares another layer's weight, and has its own bias.
    pub(super) fn tied(weight: Tensor, vb: VarBuilder<'_>) -> Result<Self> {
        let bias = vb.get_with_hints(weight.dim(0)?, "bias", ZERO)?;
        Ok(Self { weight, bias })
    }
}

#[instrument_layer]
impl Module for Dense {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (weight, bias) = (
            self.weight.to_dtype(x.dtype())?,
            self.bias.to_dtype(x.dtype())?,
        );
        let product = Linear::new(weight, None).forward(x)?;
        &product + repeat_like(&bias, &product)?
    }
}

pub(super) struct Embedding {
    pub(super) table: Tensor,
}

impl Embedding {
    pub(super) fn new(entries: usize, width: usize, vb: VarBuilder<'_>) -> Result<Self> {
        let table = vb.get_with_hints((entries, width), "weight", ZERO)?;
        Ok(Self { table })
    }
}

#[instrument_layer]
impl Module for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        candle_nn::Embedding::new(self.table.clone(), self.table.dim(1)?).forward(ids)
    }
}

/// Computes in the type of its weights, and returns the type of its input.
pub(super) struct LayerNorm {
    weight: Tensor,
    bias: Tensor,
    epsilon: f32,
}

impl LayerNorm {
    pub(super) fn new(width: usize, epsilon: f32, vb: VarBuilder<'_>) -> Result<Self> {
        Ok(Self {
            weight: vb.get_with_hints(width, "weight", Init::Const(1.0))?,
            bias: vb.get_with_hints(width, "bias", ZERO)?,
            epsilon,
        })
    }
}

#[instrument_layer]
impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let precise = x.to_dtype(self.weight.dtype())?;
        let (weight, bias) = (repeat_like(&self.weight, x)?, repeat_like(&self.bias, x)?);
        ops::layer_norm_slow(&precise, &weight, &bias, self.epsilon)?.to_dtype(x.dtype())
    }
}

/// A view of `vector` in the shape of `x`. Its backward pass sums over the last dimensions, which on a
/// CPU is several times as fast as the sum over leading ones that `broadcast_as` alone would need.
fn repeat_like(vector: &Tensor, x: &Tensor) -> Result<Tensor> {
    if !x.device().is_cpu() {
        return vector.broadcast_as(x.shape());
    }
    let (rows, width) = (&x.dims()[..x.rank() - 1], vector.dim(0)?);
    let column = vector.reshape([vec![width], vec![1; rows.len()]].concat())?;
    let order: Vec<_> = (1..x.rank()).chain([0]).collect();
    column
        .broadcast_as([&[width], rows].concat())?
        .permute(order)
}

/// Over the last dimension. Not `softmax_last_dim`, which has no backward pass, and not
/// `ops::softmax`, which also differentiates the maximum that it subtracts.
pub(super) fn softmax(x: &Tensor) -> Result<Tensor> {
    let exp = x
        .broadcast_sub(&x.detach().max_keepdim(D::Minus1)?)?
        .exp()?;
    exp.broadcast_mul(&exp.sum_keepdim(D::Minus1)?.recip()?)
}

/// Gives each of a model's dropout layers a seed of its own.
pub(super) struct DropoutSeeds(RefCell<SmallRng>);

impl DropoutSeeds {
    pub(super) fn new(seed: u64) -> Self {
        Self(SmallRng::seed_from_u64(seed).into())
    }

    pub(super) fn dropout(&self, rate: f32) -> Dropout {
        Dropout::seeded(rate, self.0.borrow_mut().random())
    }
}

/// Converts 16-bit floats to f32, which sums of many small terms need.
pub(super) fn at_least_f32(x: &Tensor) -> Result<Tensor> {
    match x.dtype() {
        DType::F16 | DType::BF16 => x.to_dtype(DType::F32),
        _ => Ok(x.clone()),
    }
}
