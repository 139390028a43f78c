//! A BERT that trains. The one in candle-transformers is for inference: its gradients stop at the
//! last layer norm, and its dropout does nothing.

mod encoder;
mod layers;

use candle_core::{DType, Module, ModuleT, Result, Tensor};
use candle_meter::{Dropout, Instrumented, RecomputeT, instrument_layer, layer};
use candle_nn::{VarBuilder, loss};

use self::encoder::Block;
use self::layers::{Dense, DropoutSeeds, Embedding, LayerNorm, at_least_f32};
use crate::batches::Batch;
use crate::config::Config;

/// A BERT with the head that predicts masked tokens.
pub struct MaskedLm {
    embeddings: Embeddings,
    blocks: Vec<RecomputeT<Block>>,
    head: Head,
}

impl MaskedLm {
    /// Makes the variables in `vb`; [`weights`](crate::weights) then fills them. Layers compute in
    /// `activations`, and `seed` decides the dropout on a CPU.
    pub fn new(config: &Config, activations: DType, seed: u64, vb: VarBuilder<'_>) -> Result<Self> {
        let seeds = DropoutSeeds::new(seed);
        let embeddings = Embeddings::new(config, activations, &seeds, vb.pp("bert.embeddings"))?;
        let block = |index| {
            let vb = vb.pp("bert.encoder.layer").pp(index);
            Ok(RecomputeT::new(
                vb.prefix(),
                Block::new(config, &seeds, vb)?,
            ))
        };
        Ok(Self {
            blocks: (0..config.num_hidden_layers)
                .map(block)
                .collect::<Result<_>>()?,
            head: Head::new(config, &embeddings.words, vb.pp("cls.predictions"))?,
            embeddings,
        })
    }

    /// The last block's `[batch, seq, hidden]` output for `[batch, seq]` token ids.
    pub fn hidden_states(&self, tokens: &Tensor, train: bool) -> Result<Tensor> {
        let embedded = self.embeddings.forward_t(tokens, train)?;
        self.blocks
            .iter()
            .try_fold(embedded, |x, block| block.forward_t(&x, train))
    }

    /// The mean cross entropy of the masked tokens.
    pub fn loss(&self, batch: &Batch, train: bool) -> Result<Tensor> {
        let hidden = self.hidden_states(&batch.tokens, train)?;
        let logits = self.head.forward(&hidden, &batch.masked)?;
        layer("loss", || {
            loss::cross_entropy(&at_least_f32(&logits)?, &batch.targets)
        })
    }
}

struct Embeddings {
    words: Embedding,
    positions: Embedding,
    segments: Embedding,
    norm: LayerNorm,
    dropout: Dropout,
    activations: DType,
}

impl Embeddings {
    fn new(
        config: &Config,
        activations: DType,
        seeds: &DropoutSeeds,
        vb: VarBuilder<'_>,
    ) -> Result<Self> {
        let table = |entries, name| Embedding::new(entries, config.hidden_size, vb.pp(name));
        Ok(Self {
            words: table(config.vocab_size, "word_embeddings")?,
            positions: table(config.max_position_embeddings, "position_embeddings")?,
            segments: table(config.type_vocab_size, "token_type_embeddings")?,
            norm: LayerNorm::new(
                config.hidden_size,
                config.layer_norm_eps,
                vb.pp("LayerNorm"),
            )?,
            dropout: seeds.dropout(config.hidden_dropout_prob),
            activations,
        })
    }
}

#[instrument_layer]
impl ModuleT for Embeddings {
    fn forward_t(&self, tokens: &Tensor, train: bool) -> Result<Tensor> {
        let position_ids = Tensor::arange(0, tokens.dim(1)? as u32, tokens.device())?;
        // Every sequence is one segment, the first.
        let position_and_segment = (self.positions.forward(&position_ids)?
            + self.segments.forward(&position_ids.zeros_like()?)?)?;
        let sum = self
            .words
            .forward(tokens)?
            .broadcast_add(&position_and_segment)?;
        let normalised = self.norm.forward(&sum)?.to_dtype(self.activations)?;
        self.dropout.forward_t(&normalised, train)
    }
}

struct Head {
    dense: Dense,
    norm: LayerNorm,
    decoder: Instrumented<Dense>,
}

#[instrument_layer]
impl Head {
    fn new(config: &Config, words: &Embedding, vb: VarBuilder<'_>) -> Result<Self> {
        let hidden = config.hidden_size;
        Ok(Self {
            dense: Dense::new(hidden, hidden, vb.pp("transform.dense"))?,
            norm: LayerNorm::new(hidden, config.layer_norm_eps, vb.pp("transform.LayerNorm"))?,
            decoder: Instrumented::new("decoder", Dense::tied(words.table.clone(), vb)?),
        })
    }

    /// Scores the vocabulary at the masked positions only, which saves most of the head's work.
    fn forward(&self, hidden: &Tensor, masked: &Tensor) -> Result<Tensor> {
        let picked = hidden.flatten_to(1)?.index_select(masked, 0)?;
        let transformed = self
            .norm
            .forward(&self.dense.forward(&picked)?.gelu_erf()?)?;
        self.decoder.forward(&transformed)
    }
}
