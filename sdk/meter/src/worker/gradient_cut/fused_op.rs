//! The operations of candle-nn that have no backward pass, and what to use instead.

use super::names;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum FusedOp {
    LayerNorm,
    RmsNorm,
    Softmax,
    Rotation,
    FusedAttention,
    Quantized,
}

impl FusedOp {
    /// The fused operation that a layer of this name would use, if it uses one.
    pub(super) fn named(name: &str) -> Option<Self> {
        let words = names::words(name);
        let says = |starts: &[&str]| {
            let mut starts = starts.iter();
            starts.any(|start| words.iter().any(|word| word.starts_with(start)))
        };
        [
            (says(&["rms"]), Self::RmsNorm),
            (names::says_norm(&words), Self::LayerNorm),
            (
                says(&["softmax"]) || words.contains(&"sm".into()),
                Self::Softmax,
            ),
            (says(&["rot", "rope"]), Self::Rotation),
            (says(&["sdpa", "flash"]), Self::FusedAttention),
            (words.concat().contains("qmatmul"), Self::Quantized),
        ]
        .into_iter()
        .find_map(|(fits, operation)| fits.then_some(operation))
    }

    pub(super) fn is_norm(self) -> bool {
        matches!(self, Self::LayerNorm | Self::RmsNorm)
    }

    pub(super) fn replacement(self) -> &'static str {
        match self {
            Self::LayerNorm => "`candle_nn::ops::layer_norm_slow` in place of `LayerNorm`",
            Self::RmsNorm => "`candle_nn::ops::rms_norm_slow` in place of `RmsNorm`",
            Self::Softmax => "`candle_nn::ops::softmax` in place of `softmax_last_dim`",
            Self::Rotation => "`candle_nn::rotary_emb::rope_slow` in place of `rope`",
            Self::FusedAttention => "`matmul` and `ops::softmax` in place of fused attention",
            Self::Quantized => "a `Linear` on dequantized weights in place of `QMatMul`",
        }
    }
}
