//! The operations that have no backward pass, and what to use instead.

use super::names;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Operation {
    LayerNorm,
    RmsNorm,
    Softmax,
    Rotation,
    /// Whatever changes the queries or the keys before their product.
    BeforeScores,
    /// Something between those and attention's weights.
    InAttention,
    FusedAttention,
    /// Something between a router and the weights of its experts.
    Routing,
    Quantized,
    Rounding(&'static str),
    Unknown,
}

impl Operation {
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

    /// The one that a module of this name would lose its gradient to, if it feeds a softmax.
    pub(super) fn after(variable: &str) -> Option<Self> {
        names::words_of_module(variable)
            .iter()
            .find_map(|word| match &**word {
                "q" | "wq" | "query" => Some(Self::InAttention),
                "router" | "gate" => Some(Self::Routing),
                _ => None,
            })
    }

    pub(super) fn is_norm(self) -> bool {
        matches!(self, Self::LayerNorm | Self::RmsNorm)
    }

    pub(super) fn is_in_attention(self) -> bool {
        self == Self::InAttention || self.is_exact_in_attention()
    }

    pub(super) fn is_exact_in_attention(self) -> bool {
        matches!(
            self,
            Self::Softmax | Self::Rotation | Self::BeforeScores | Self::FusedAttention
        )
    }

    /// What it is and what to change. Unless it `is_certain`, that is worded as a guess.
    pub(super) fn explain(self, is_certain: bool) -> String {
        let fused = |what: &str, change: &str| {
            let hedge = if is_certain { "" } else { " probably" };
            format!(
                "The graph{hedge} ends at {what}, and candle's fused one has no backward pass: use {change}."
            )
        };
        match self {
            Self::LayerNorm => fused("a layer norm", "`candle_nn::ops::layer_norm_slow` in place of `LayerNorm`"),
            Self::RmsNorm => fused("an RMS norm", "`candle_nn::ops::rms_norm_slow` in place of `RmsNorm`"),
            Self::Softmax => fused("a softmax", "`candle_nn::ops::softmax` in place of `softmax_last_dim`"),
            Self::Rotation => fused("a rotary embedding", "`candle_nn::rotary_emb::rope_slow` in place of `rope`"),
            Self::FusedAttention => fused("attention", "`matmul` and `candle_nn::ops::softmax`"),
            Self::Quantized => fused("a quantized product", "a `Linear` on dequantized weights in place of `QMatMul`"),
            Self::BeforeScores => "Attention's weights pass on no gradient, and its queries or keys are changed \
                before their product, as by a rotary embedding. Use `candle_nn::rotary_emb::rope_slow` in place of \
                `rope`, which has no backward pass. The weights must then come from `candle_nn::ops::softmax`."
                .to_owned(),
            Self::InAttention => "Attention passes no gradient to its queries. Look for `softmax_last_dim`, `rope` \
                or fused attention, which have no backward pass. candle-nn has `ops::softmax` and \
                `rotary_emb::rope_slow` instead."
                .to_owned(),
            Self::Routing => "By its name this is a router, whose experts train. If so, look for `softmax_last_dim`, or for weights \
                that are copied to a `Vec`. Take them from `candle_nn::ops::softmax` with `gather`."
                .to_owned(),
            Self::Rounding(name) => format!(
                "`{name}` has no gradient. To pass one straight through it, use `&x + (x.{name}()? - &x)?.detach()`."
            ),
            Self::Unknown => "The graph does not show which operation it is. Look for a `detach`, a cast to \
                integers, a tensor that is rebuilt from its values, or an operation with no backward pass, such as \
                `softmax_last_dim`."
                .to_owned(),
        }
    }
}
