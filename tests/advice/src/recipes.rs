//! The code that the advice prints, exactly as it is printed, and the calls that it asks for.

use candle_core::*;
use candle_meter::Metered;
use candle_nn::{Optimizer, ParamsAdamW, VarBuilder};

include!("../../../sdk/analysis/recipes/adamw.rs");
include!("../../../sdk/analysis/recipes/broadcast_channels.rs");
include!("../../../sdk/analysis/recipes/broadcast_rows.rs");
include!("../../../sdk/analysis/recipes/constant_weight.rs");
include!("../../../sdk/analysis/recipes/conv2d.rs");
include!("../../../sdk/analysis/recipes/gelu.rs");
include!("../../../sdk/analysis/recipes/gelu_erf.rs");
include!("../../../sdk/analysis/recipes/softmax.rs");
include!("../../../sdk/analysis/recipes/log_softmax.rs");
include!("../../../sdk/analysis/recipes/transposed_weight.rs");

type Unary = fn(&Tensor) -> Result<Tensor>;
type Binary = fn(&Tensor, &Tensor) -> Result<Tensor>;

pub(crate) const REPEAT_LIKE: Binary = repeat_like;
pub(crate) const PER_CHANNEL: Binary = per_channel;
pub(crate) const TIMES: Binary = |x, weight| x.apply_op1(Times(weight.clone()));
pub(crate) const CONV2D: fn(&Tensor, &Tensor, usize) -> Result<Tensor> = conv2d;
pub(crate) const GELU: Unary = gelu;
pub(crate) const GELU_ERF: Unary = |x| x.apply_op1(GeluErf);
pub(crate) const SOFTMAX: fn(&Tensor, usize) -> Result<Tensor> = softmax;
pub(crate) const LOG_SOFTMAX: Unary = log_softmax;
/// Creates the weight that the advice `transposed-weight` asks for.
pub const TRANSPOSED_WEIGHT: fn(usize, usize, VarBuilder<'_>) -> Result<Tensor> = transposed_weight;

pub(crate) fn fused_adamw(vars: Vec<Var>, params: ParamsAdamW) -> Result<impl Optimizer> {
    Metered::<FusedAdamW>::new(vars, params)
}
