//! [`Transformer`], the sizes of a transformer, and how each architecture is laid out as layers.

use candle_meter_input::{Error, named, require};
use serde::{Deserialize, Serialize};

use super::layer::{Activation, Architecture, Attention, Layer, LayerKind};
use super::sizes::check_sizes;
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

/// Collects layers. Its other fields apply to each layer that is added next.
struct LayerBuilder {
    all: Vec<Layer>,
    prefix: &'static str,
    rows: f64,
    repeats: f64,
    bias: bool,
}

impl LayerBuilder {
    fn add(&mut self, name: &str, kind: LayerKind, width: f64) {
        self.all.push(Layer {
            path: format!("{}{name}", self.prefix),
            kind,
            rows: self.rows,
            width,
            repeats: self.repeats,
        });
    }

    fn dense(&mut self, name: &str, inputs: f64, width: f64) {
        self.add(name, LayerKind::dense(inputs, self.bias), width);
    }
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
        let mut layers = LayerBuilder {
            all: Vec::new(),
            prefix: "embeddings.",
            rows: workload.batch * seq,
            repeats: 1.0,
            bias: !is_llama,
        };
        self.embeddings(&mut layers, seq);
        (layers.prefix, layers.repeats) = ("blocks.*.", self.layers);
        self.block(&mut layers);
        (layers.prefix, layers.repeats) = ("head.", 1.0);
        self.head(&mut layers, workload);
        Ok(layers.all)
    }

    fn norm(&self) -> LayerKind {
        match self.architecture {
            Architecture::Llama => LayerKind::RmsNorm,
            _ => LayerKind::LayerNorm,
        }
    }

    /// Whether a block normalises after each residual connection, and not before the sublayer.
    fn is_post_norm(&self) -> bool {
        matches!(
            self.architecture,
            Architecture::Bert | Architecture::TorchMha
        )
    }

    fn embeddings(&self, layers: &mut LayerBuilder, seq: f64) {
        let (hidden, tokens) = (self.hidden, layers.rows);
        let (entries, word_size) = (self.vocab, self.word_size.unwrap_or(hidden));
        layers.add("words", LayerKind::Embedding { entries }, word_size);
        if let Some(inputs) = self.word_size {
            layers.add("projection", LayerKind::dense(inputs, false), hidden);
        }
        if self.architecture == Architecture::Llama {
            return;
        }
        layers.rows = seq;
        let entries = self.positions.unwrap_or(seq);
        layers.add("positions", LayerKind::Embedding { entries }, hidden);
        if self.architecture == Architecture::Bert {
            layers.add(
                "segments",
                LayerKind::Embedding { entries: SEGMENTS },
                hidden,
            );
            layers.add("places", LayerKind::Add { rows: seq }, hidden);
        }
        layers.rows = tokens;
        layers.add("sum", LayerKind::Add { rows: seq }, hidden);
        if self.architecture == Architecture::Bert {
            layers.add("norm", self.norm(), hidden);
        }
        if self.dropout {
            layers.add("dropout", LayerKind::Dropout, hidden);
        }
    }

    fn block(&self, layers: &mut LayerBuilder) {
        let (style, hidden, ffn) = (self.architecture, self.hidden, self.ffn);
        let (heads, key_heads) = (self.heads, self.key_heads);
        let head_size = self.head_size.unwrap_or(hidden / heads);
        let sublayer = |layers: &mut LayerBuilder, name: &str, body: &dyn Fn(&mut LayerBuilder)| {
            let norm = |layers: &mut LayerBuilder| {
                layers.add(&format!("{name}.norm"), self.norm(), hidden)
            };
            if !self.is_post_norm() {
                norm(layers);
            }
            body(layers);
            if self.dropout {
                layers.add(&format!("{name}.dropout"), LayerKind::Dropout, hidden);
            }
            let rows = layers.rows;
            layers.add(&format!("{name}.residual"), LayerKind::Add { rows }, hidden);
            if self.is_post_norm() {
                norm(layers);
            }
        };
        sublayer(layers, "attention", &|layers| {
            let (width, key_width) = (heads * head_size, key_heads * head_size);
            if matches!(style, Architecture::Gpt2 | Architecture::TorchMha) {
                layers.dense("attention.qkv", hidden, width + 2.0 * key_width);
            } else {
                layers.dense("attention.query", hidden, width);
                layers.dense("attention.key", hidden, key_width);
                layers.dense("attention.value", hidden, key_width);
            }
            let attention = Attention {
                style,
                heads,
                key_heads,
                dropout: self.attention_dropout,
            };
            layers.add("attention", LayerKind::Attention(attention), width);
            layers.dense("attention.output", width, hidden);
        });
        sublayer(layers, "mlp", &|layers| {
            layers.dense("mlp.up", hidden, ffn);
            layers.add(
                "mlp.activation",
                LayerKind::Activation(self.activation),
                ffn,
            );
            if style == Architecture::Llama {
                layers.dense("mlp.gate", hidden, ffn);
                layers.add("mlp.product", LayerKind::Gate, ffn);
            }
            layers.dense("mlp.down", ffn, hidden);
        });
    }

    fn head(&self, layers: &mut LayerBuilder, workload: &Workload) {
        let (hidden, from) = (self.hidden, layers.rows);
        if !self.is_post_norm() {
            layers.add("norm", self.norm(), hidden);
        }
        let select = |layers: &mut LayerBuilder, rows| {
            layers.rows = rows;
            layers.add("select", LayerKind::Select { from }, hidden);
        };
        let (bias, tied) = match self.head {
            Head::Classifier => {
                select(layers, workload.batch);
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
                    select(layers, workload.batch * (MASKED_SHARE * words).ceil());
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
