//! The keys and the kinds that a user's list of layers may have. Messages use the first name of
//! each.

use candle_meter_input::{Error, named, plain, unknown};
use serde_json::Map;

use super::fields::Fields;

pub(super) const INPUTS: &[&str] = &["inputs", "in", "in_features", "in_channels", "input_size"];
pub(super) const OUTPUTS: &[&str] = &[
    "outputs",
    "out",
    "out_features",
    "out_channels",
    "units",
    "filters",
    "width",
    "dim",
    "embedding_dim",
    "hidden",
    "hidden_size",
];
pub(super) const KIND: &[&str] = &["kind", "type"];
pub(super) const KERNEL: &[&str] = &["kernel", "kernel_size", "size"];
pub(super) const ENTRIES: &[&str] = &["entries", "vocab", "vocab_size", "num_embeddings"];
pub(super) const HEADS: &[&str] = &["heads", "num_heads"];
pub(super) const FUNCTION: &[&str] = &["function", "activation"];
pub(super) const REPEAT: &[&str] = &["repeat", "repeats", "count"];

named! {
    pub(super) enum Kind: "kind of layer" {
        Dense = "dense" | "linear",
        Attention = "attention" | "self_attention" | "multi_head_attention",
        LayerNorm = "layer_norm",
        RmsNorm = "rms_norm",
        BatchNorm = "batch_norm" | "batch_norm2d",
        Embedding = "embedding",
        Convolution = "convolution" | "conv" | "conv2d",
        Recurrent = "recurrent" | "lstm" | "gru" | "rnn",
        Activation = "activation" | "relu" | "gelu" | "silu" | "tanh" | "sigmoid" | "softmax",
        Dropout = "dropout",
        Residual = "residual" | "add",
        Pool = "pool" | "max_pool" | "max_pool2d",
        MeanPool = "avg_pool" | "avg_pool2d" | "average_pool",
        Flatten = "flatten",
    }
}

impl Kind {
    /// Refuses a key that this kind of layer does not have, so that a typo is not silently ignored.
    pub(super) fn check_keys(self, entry: Fields<'_>) -> Result<(), Error> {
        let known = [&[KIND, REPEAT, INPUTS, OUTPUTS, &["name"]], self.keys()]
            .concat()
            .concat();
        let mut keys = entry.0.as_object().into_iter().flat_map(Map::keys);
        if let Some(key) = keys.find(|key| known.iter().all(|known| plain(known) != plain(key))) {
            let known = known.iter().map(|&name| (name, plain(name)));
            return Err(unknown("key of this layer", (key, &plain(key)), known, ""));
        }
        Ok(())
    }

    fn keys(self) -> &'static [&'static [&'static str]] {
        match self {
            Self::Dense => &[&["bias"], FUNCTION],
            Self::Attention => &[HEADS, &["causal", "dropout"]],
            Self::Embedding => &[ENTRIES],
            Self::Convolution => &[KERNEL, &["stride", "padding", "bias"], FUNCTION],
            Self::Recurrent => &[&["cell"]],
            Self::Activation => &[FUNCTION],
            Self::Dropout => &[&["p", "rate"]],
            Self::Pool | Self::MeanPool => &[KERNEL, &["stride"]],
            Self::LayerNorm | Self::RmsNorm | Self::BatchNorm => &[&["eps"]],
            Self::Residual | Self::Flatten => &[],
        }
    }
}
