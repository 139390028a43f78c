//! A BERT's dimensions, as in a Hugging Face `config.json`.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, text};

/// Fifteen times BERT-large. A larger model is probably a typo, and would exhaust memory.
const MAX_PARAMETERS: f64 = 5e9;

/// A field that a file leaves out has BERT-base's value, as in `transformers`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs, reason = "the names are the format's")]
pub struct Config {
    pub model_type: String,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub intermediate_size: usize,
    pub hidden_act: String,
    pub hidden_dropout_prob: f32,
    pub attention_probs_dropout_prob: f32,
    pub max_position_embeddings: usize,
    pub position_embedding_type: String,
    pub type_vocab_size: usize,
    pub initializer_range: f32,
    pub layer_norm_eps: f32,
    pub pad_token_id: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self::base()
    }
}

impl Config {
    /// BERT-base: 110 million parameters.
    pub fn base() -> Self {
        Self {
            model_type: "bert".into(),
            vocab_size: 30_522,
            hidden_size: 768,
            num_hidden_layers: 12,
            num_attention_heads: 12,
            intermediate_size: 3072,
            hidden_act: "gelu".into(),
            hidden_dropout_prob: 0.1,
            attention_probs_dropout_prob: 0.1,
            max_position_embeddings: 512,
            position_embedding_type: "absolute".into(),
            type_vocab_size: 2,
            initializer_range: 0.02,
            layer_norm_eps: 1e-12,
            pad_token_id: 0,
        }
    }

    /// Small enough to learn something in half a minute on a laptop.
    pub fn tiny() -> Self {
        Self {
            vocab_size: 1024,
            hidden_size: 64,
            num_hidden_layers: 4,
            num_attention_heads: 2,
            intermediate_size: 256,
            ..Self::base()
        }
    }

    /// Reads a `config.json`. Fails if it describes a model that is not implemented here.
    pub fn read(path: &Path) -> Result<Self> {
        let config: Self =
            serde_json::from_str(&text::read(path)?).map_err(|error| Error::file(path, error))?;
        match config.problem() {
            Some(problem) => Err(Error::file(path, problem)),
            None => Ok(config),
        }
    }

    fn problem(&self) -> Option<&'static str> {
        let sizes = [
            self.vocab_size,
            self.hidden_size,
            self.num_hidden_layers,
            self.num_attention_heads,
            self.intermediate_size,
            self.max_position_embeddings,
            self.type_vocab_size,
        ];
        let [words, hidden, blocks, _, inner, positions, types] = sizes.map(|size| size as f64);
        let parameters =
            hidden * (words + positions + types + blocks * (4.0 * hidden + 2.0 * inner));
        let rates = [self.hidden_dropout_prob, self.attention_probs_dropout_prob];
        let rules = [
            (self.model_type == "bert", "model_type must be \"bert\""),
            (self.hidden_act == "gelu", "hidden_act must be \"gelu\""),
            (
                self.position_embedding_type == "absolute",
                "position_embedding_type must be \"absolute\"",
            ),
            (!sizes.contains(&0), "every size must be 1 or more"),
            (
                parameters <= MAX_PARAMETERS && blocks <= 1000.0,
                "the limits are 5 billion parameters and 1,000 layers",
            ),
            (
                self.hidden_size.is_multiple_of(self.num_attention_heads),
                "num_attention_heads must divide hidden_size",
            ),
            (
                rates.iter().all(|rate| (0.0..1.0).contains(rate)),
                "a dropout rate must be at least 0 and under 1",
            ),
        ];
        rules
            .into_iter()
            .find(|(is_met, _)| !is_met)
            .map(|(_, problem)| problem)
    }
}
