//! The transformer families, layer by layer.

use candle_meter_input::{Error, named, require};
use serde::{Deserialize, Serialize};

use super::{Activation, Attention, Framework, Layer, Piece, Workload, check_sizes};

/// The BERT trainer scores only the masked tokens, and PyTorch's models score them all.
const MASKED_SHARE: f64 = 0.15;
const SEGMENTS: f64 = 2.0;

named! {
    /// Models whose blocks run the same operators.
    pub(crate) enum Architecture: "architecture" {
        Bert = "bert" | "roberta" | "xlm-roberta" | "camembert" | "distilbert",
        Gpt2 = "gpt2" | "gpt" | "gpt3" | "openai-gpt",
        Opt = "opt",
        Llama = "llama" | "mistral" | "qwen2" | "qwen3" | "gemma",
        /// PyTorch's own encoder layer, with no mask.
        TorchMha = "torch_mha",
    }
}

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
    /// If it is not the hidden size over the heads.
    pub(crate) head_size: Option<f64>,
    /// Of the words' table, if that is projected to the hidden size and back.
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

/// Layers so far, and what the next ones have in common.
struct Layers {
    all: Vec<Layer>,
    prefix: &'static str,
    rows: f64,
    repeats: f64,
    bias: bool,
}

impl Layers {
    fn add(&mut self, name: &str, piece: Piece, width: f64) {
        let (rows, repeats) = (self.rows, self.repeats);
        let path = format!("{}{name}", self.prefix);
        self.all.push(Layer {
            path,
            piece,
            rows,
            width,
            repeats,
        });
    }

    fn dense(&mut self, name: &str, inputs: f64, width: f64) {
        let (bias, tied) = (self.bias, false);
        self.add(name, Piece::Dense { inputs, bias, tied }, width);
    }
}

impl Transformer {
    /// Whether the two are one model, whatever their heads and their dropout.
    pub fn has_the_blocks_of(&self, other: &Self) -> bool {
        let blocks = |it: &Self| (it.architecture, it.layers, it.hidden, it.ffn);
        blocks(self) == blocks(other)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let Self {
            hidden,
            heads,
            key_heads,
            ..
        } = *self;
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
            "{heads} heads cannot share {key_heads} heads of keys"
        );
        Ok(())
    }

    pub(super) fn lay_out(&self, workload: &Workload) -> Result<Vec<Layer>, Error> {
        let (seq, is_llama) = (workload.seq, self.architecture == Architecture::Llama);
        // Rotary positions have no table to run out of.
        if let Some(most) = self.positions.filter(|_| !is_llama) {
            require!(
                seq <= most,
                "a sequence of {seq} is longer than the model's {most} positions"
            );
        }
        let mut layers = Layers {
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

    fn norm(&self) -> Piece {
        match self.architecture {
            Architecture::Llama => Piece::RmsNorm,
            _ => Piece::LayerNorm,
        }
    }

    fn normalises_last(&self) -> bool {
        matches!(
            self.architecture,
            Architecture::Bert | Architecture::TorchMha
        )
    }

    fn embeddings(&self, layers: &mut Layers, seq: f64) {
        let (hidden, tokens) = (self.hidden, layers.rows);
        layers.add(
            "words",
            Piece::Embedding {
                entries: self.vocab,
            },
            self.word_size.unwrap_or(hidden),
        );
        if let Some(inputs) = self.word_size {
            layers.add(
                "projection",
                Piece::Dense {
                    inputs,
                    bias: false,
                    tied: false,
                },
                hidden,
            );
        }
        if self.architecture == Architecture::Llama {
            return;
        }
        layers.rows = seq;
        let entries = self.positions.unwrap_or(seq);
        layers.add("positions", Piece::Embedding { entries }, hidden);
        if self.architecture == Architecture::Bert {
            layers.add("segments", Piece::Embedding { entries: SEGMENTS }, hidden);
            layers.add("places", Piece::Add { rows: seq }, hidden);
        }
        layers.rows = tokens;
        layers.add("sum", Piece::Add { rows: seq }, hidden);
        if self.architecture == Architecture::Bert {
            layers.add("norm", self.norm(), hidden);
        }
        if self.dropout {
            layers.add("dropout", Piece::Dropout, hidden);
        }
    }

    fn block(&self, layers: &mut Layers) {
        let Self {
            architecture: style,
            hidden,
            heads,
            key_heads,
            ffn,
            ..
        } = *self;
        let head_size = self.head_size.unwrap_or(hidden / heads);
        let sublayer = |layers: &mut Layers, name: &str, body: &dyn Fn(&mut Layers)| {
            let norm =
                |layers: &mut Layers| layers.add(&format!("{name}.norm"), self.norm(), hidden);
            if !self.normalises_last() {
                norm(layers);
            }
            body(layers);
            if self.dropout {
                layers.add(&format!("{name}.dropout"), Piece::Dropout, hidden);
            }
            layers.add(
                &format!("{name}.residual"),
                Piece::Add { rows: layers.rows },
                hidden,
            );
            if self.normalises_last() {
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
            let dropout = self.attention_dropout;
            layers.add(
                "attention",
                Piece::Attention(Attention {
                    style,
                    heads,
                    key_heads,
                    dropout,
                }),
                width,
            );
            layers.dense("attention.output", width, hidden);
        });
        sublayer(layers, "mlp", &|layers| {
            layers.dense("mlp.up", hidden, ffn);
            layers.add("mlp.activation", Piece::Activation(self.activation), ffn);
            if style == Architecture::Llama {
                layers.dense("mlp.gate", hidden, ffn);
                layers.add("mlp.product", Piece::Gate, ffn);
            }
            layers.dense("mlp.down", ffn, hidden);
        });
    }

    fn head(&self, layers: &mut Layers, workload: &Workload) {
        let (hidden, from) = (self.hidden, layers.rows);
        if !self.normalises_last() {
            layers.add("norm", self.norm(), hidden);
        }
        let select = |layers: &mut Layers, rows| {
            layers.rows = rows;
            layers.add("select", Piece::Select { from }, hidden);
        };
        let (bias, tied) = match self.head {
            Head::Classifier => {
                select(layers, workload.batch);
                if self.architecture == Architecture::Bert {
                    layers.dense("pooler", hidden, hidden);
                    layers.add("activation", Piece::Activation(Activation::Tanh), hidden);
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
                layers.add("activation", Piece::Activation(self.activation), hidden);
                layers.add("transform.norm", Piece::LayerNorm, hidden);
                (true, true)
            }
            Head::Lm => (false, true),
            Head::UntiedLm => (self.architecture == Architecture::TorchMha, false),
        };
        if let Some(width) = self.word_size {
            layers.add(
                "projection",
                Piece::Dense {
                    inputs: hidden,
                    bias: false,
                    tied: false,
                },
                width,
            );
        }
        let inputs = self.word_size.unwrap_or(hidden);
        layers.add("decoder", Piece::Dense { inputs, bias, tied }, self.vocab);
    }
}
