//! The transformer blocks, with the variable names of the Hugging Face checkpoints.

use candle_core::{Module, ModuleT, Result, Tensor};
use candle_meter::{Dropout, instrument_layer, layer};
use candle_nn::VarBuilder;

use super::layers::{Dense, DropoutSeeds, LayerNorm, at_least_f32, softmax};
use crate::config::Config;

pub(super) struct Block {
    attention: SelfAttention,
    attention_output: Residual,
    intermediate: Dense,
    output: Residual,
}

impl Block {
    pub(super) fn new(config: &Config, seeds: &DropoutSeeds, vb: VarBuilder<'_>) -> Result<Self> {
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        Ok(Self {
            attention: SelfAttention::new(config, seeds, vb.pp("attention.self"))?,
            attention_output: Residual::new(hidden, config, seeds, vb.pp("attention.output"))?,
            intermediate: Dense::new(hidden, inner, vb.pp("intermediate.dense"))?,
            output: Residual::new(inner, config, seeds, vb.pp("output"))?,
        })
    }
}

#[instrument_layer]
impl ModuleT for Block {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let attended = self.attention.forward_t(x, train)?;
        let x = self.attention_output.forward(&attended, x, train)?;
        let expanded = self.intermediate.forward(&x)?;
        let activated = layer("gelu", || expanded.gelu_erf())?;
        self.output.forward(&activated, &x, train)
    }
}

struct SelfAttention {
    query: Dense,
    key: Dense,
    value: Dense,
    dropout: Dropout,
    heads: usize,
}

impl SelfAttention {
    fn new(config: &Config, seeds: &DropoutSeeds, vb: VarBuilder<'_>) -> Result<Self> {
        let dense = |name| Dense::new(config.hidden_size, config.hidden_size, vb.pp(name));
        Ok(Self {
            query: dense("query")?,
            key: dense("key")?,
            value: dense("value")?,
            dropout: seeds.dropout(config.attention_probs_dropout_prob),
            heads: config.num_attention_heads,
        })
    }
}

#[instrument_layer(kind = "attention")]
impl ModuleT for SelfAttention {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let (batch, seq, hidden) = x.dims3()?;
        let head_size = hidden / self.heads;
        let by_head = |dense: &Dense| {
            let heads = dense
                .forward(x)?
                .reshape((batch, seq, self.heads, head_size))?;
            heads.transpose(1, 2)?.contiguous()
        };
        let (query, key, value) = (
            by_head(&self.query)?,
            by_head(&self.key)?,
            by_head(&self.value)?,
        );
        let scores = (query.matmul(&key.t()?)? / (head_size as f64).sqrt())?;
        let weights = layer("softmax", || {
            softmax(&at_least_f32(&scores)?)?.to_dtype(x.dtype())
        })?;
        let mixed = self.dropout.forward_t(&weights, train)?.matmul(&value)?;
        mixed.transpose(1, 2)?.reshape((batch, seq, hidden))
    }
}

/// Projects a sublayer's result, adds the sublayer's input, and normalises.
struct Residual {
    dense: Dense,
    dropout: Dropout,
    norm: LayerNorm,
}

#[instrument_layer]
impl Residual {
    fn new(
        inputs: usize,
        config: &Config,
        seeds: &DropoutSeeds,
        vb: VarBuilder<'_>,
    ) -> Result<Self> {
        Ok(Self {
            dense: Dense::new(inputs, config.hidden_size, vb.pp("dense"))?,
            dropout: seeds.dropout(config.hidden_dropout_prob),
            norm: LayerNorm::new(
                config.hidden_size,
                config.layer_norm_eps,
                vb.pp("LayerNorm"),
            )?,
        })
    }

    fn forward(&self, result: &Tensor, input: &Tensor, train: bool) -> Result<Tensor> {
        let projected = self
            .dropout
            .forward_t(&self.dense.forward(result)?, train)?;
        self.norm.forward(&(projected + input)?)
    }
}
