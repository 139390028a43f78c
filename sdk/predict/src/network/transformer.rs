//! [`Transformer`], the sizes of a transformer, and how each architecture is laid out as layers.

use candle_meter_input::{Error, named, require};
use serde::{Deserialize, Serialize};

use super::layer::{Activation, Architecture, Attention, Extent, Layer, LayerKind};
use super::sizes::check_sizes;
use super::stack::{Block, LayerStack};
use super::workload::{Framework, Workload};

/// The share of tokens that BERT masks. The BERT trainer scores only those, while PyTorch's models
/// score all tokens.
const MASKED_SHARE: f64 = 0.15;
/// The entries in BERT's table of token types.
const SEGMENTS: f64 = 2.0;

named! {
    /// What follows the last block.
    pub(crate) enum Head: "head" {
        Classifier = "classifier",
        TokenClassifier = "token_classifier",
        Lm = "lm",
        UntiedLm = "lm_untied",
        MaskedLm = "mlm",
    }
}

/// A transformer's sizes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Transformer {
    pub(crate) architecture: Architecture,
    pub(crate) layers: f64,
    pub(crate) hidden: f64,
    pub(crate) heads: f64,
    pub(crate) key_heads: f64,
    /// The size of a head, if it is not `hidden / heads`.
    pub(crate) head_size: Option<f64>,
    /// The width of the word embeddings, if they are projected to the hidden size and back.
    pub(crate) word_size: Option<f64>,
    pub(crate) ffn: f64,
    pub(crate) vocab: f64,
    /// The longest sequence, if that is known.
    pub(crate) positions: Option<f64>,
    pub(crate) activation: Activation,
    pub(crate) dropout: bool,
    pub(crate) attention_dropout: bool,
    pub(crate) head: Head,
    pub(crate) labels: f64,
}

impl Transformer {
    /// Whether both have the same blocks, and so count as one model whatever their heads and
    /// dropout.
    pub fn has_same_blocks(&self, other: &Self) -> bool {
        let blocks = |model: &Self| (model.architecture, model.layers, model.hidden, model.ffn);
        blocks(self) == blocks(other)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let (hidden, heads, key_heads) = (self.hidden, self.heads, self.key_heads);
        check_sizes([
            ("number of layers", self.layers),
            ("hidden size", hidden),
            ("number of heads", heads),
            ("feed-forward size", self.ffn),
            ("vocabulary", self.vocab),
        ])?;
        let splits = self.head_size.is_some() || hidden % heads == 0.0;
        require!(
            splits,
            "a hidden size of {hidden} cannot be split among {heads} heads"
        );
        require!(
            heads % key_heads == 0.0,
            "{heads} heads cannot be split evenly among {key_heads} key-value heads"
        );
        Ok(())
    }

    pub(super) fn lay_out(&self, workload: &Workload) -> Result<Vec<Layer>, Error> {
        let (seq, is_llama) = (workload.seq, self.architecture == Architecture::Llama);
        // Llama's rotary positions have no table, and so no limit.
        if let Some(positions) = self.positions.filter(|_| !is_llama) {
            require!(
                seq <= positions,
                "a sequence of {seq} is longer than the model's {positions} positions"
            );
        }
        let (mut layers, block) = (
            LayerStack::new(workload.batch, Extent::Sequence(seq), !is_llama),
            self.block(),
        );
        layers.begin("embeddings.", 1.0);
        self.embeddings(&mut layers, seq);
        layers.begin("blocks.*.", self.layers);
        block.lay_out(&mut layers, None);
        layers.begin("head.", 1.0);
        if !block.is_post_norm {
            layers.add("norm", block.norm, self.hidden);
        }
        self.head(&mut layers, workload);
        Ok(layers.all)
    }

    fn block(&self) -> Block {
        let (style, heads, key_heads) = (self.architecture, self.heads, self.key_heads);
        let is_llama = style == Architecture::Llama;
        let is_encoder = matches!(style, Architecture::Bert | Architecture::TorchMha);
        Block {
            attention: Attention {
                style,
                heads,
                key_heads,
                is_fused: matches!(style, Architecture::Gpt2 | Architecture::TorchMha),
                is_masked: !is_encoder,
                keys: None,
                dropout: self.attention_dropout,
            },
            head_size: self.head_size.unwrap_or(self.hidden / heads),
            is_gated: is_llama,
            norm: if is_llama {
                LayerKind::RmsNorm
            } else {
                LayerKind::LayerNorm
            },
            is_post_norm: is_encoder,
            dropout: self.dropout,
            ..Block::plain(self.hidden, heads, self.ffn, self.activation)
        }
    }

    fn embeddings(&self, layers: &mut LayerStack, seq: f64) {
        let hidden = self.hidden;
        let (entries, word_size) = (self.vocab, self.word_size.unwrap_or(hidden));
        layers.add("words", LayerKind::Embedding { entries }, word_size);
        if let Some(inputs) = self.word_size {
            layers.add("projection", LayerKind::dense(inputs, false), hidden);
        }
        let entries = self.positions.unwrap_or(seq);
        match self.architecture {
            Architecture::Llama => return,
            Architecture::Bert => {
                layers.table("positions", entries, hidden);
                layers.table("segments", SEGMENTS, hidden);
                (layers.rows, layers.extent) = (seq, Extent::Rows);
                layers.residual("places", hidden);
                layers.reshape(Extent::Sequence(seq));
                layers.add("sum", LayerKind::Add { rows: seq }, hidden);
                layers.add("norm", LayerKind::LayerNorm, hidden);
            }
            _ => layers.positions(entries, hidden),
        }
        if self.dropout {
            layers.add("dropout", LayerKind::Dropout, hidden);
        }
    }

    fn head(&self, layers: &mut LayerStack, workload: &Workload) {
        let hidden = self.hidden;
        let (bias, tied) = match self.head {
            Head::Classifier => {
                layers.select(workload.batch, hidden);
                if self.architecture == Architecture::Bert {
                    layers.dense("pooler", hidden, hidden);
                    layers.add(
                        "activation",
                        LayerKind::Activation(Activation::Tanh),
                        hidden,
                    );
                }
                return layers.dense("classifier", hidden, self.labels);
            }
            Head::TokenClassifier => return layers.dense("classifier", hidden, self.labels),
            Head::MaskedLm => {
                if workload.framework == Framework::Candle {
                    let words = (workload.seq - 2.0).max(1.0);
                    layers.select(workload.batch * (MASKED_SHARE * words).ceil(), hidden);
                }
                layers.dense("transform", hidden, hidden);
                layers.add("activation", LayerKind::Activation(self.activation), hidden);
                layers.add("transform.norm", LayerKind::LayerNorm, hidden);
                (true, true)
            }
            Head::Lm => (false, true),
            Head::UntiedLm => (self.architecture == Architecture::TorchMha, false),
        };
        if let Some(width) = self.word_size {
            layers.add("projection", LayerKind::dense(hidden, false), width);
        }
        let inputs = self.word_size.unwrap_or(hidden);
        layers.add(
            "decoder",
            LayerKind::Dense { inputs, bias, tied },
            self.vocab,
        );
    }
}
