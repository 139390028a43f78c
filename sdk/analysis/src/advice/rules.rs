//! Words the advice for each [pattern](super::patterns) of a graph, and adds up its savings.

use std::collections::BTreeMap;

use candle_meter_record::{LayerId, UNOWNED_PATH};

use super::evidence::Evidence;
use super::patterns::{self, Match};
use super::timed_graph::TimedNode;
use crate::layer_rows::path_of;
use crate::{Advice, cell};

struct Rule {
    code: &'static str,
    find: fn(TimedNode<'_>, &Evidence<'_>) -> Option<Match>,
    /// What takes the time, as the subject of a sentence.
    subject: &'static str,
    change: &'static str,
    recipe: Option<&'static str>,
    /// Whether the change only removes work, and so should help on any device.
    is_portable: bool,
}

macro_rules! recipe {
    ($name:literal) => {
        Some(include_str!(concat!("../../recipes/", $name, ".rs")))
    };
}

const RULES: [Rule; 14] = [
    Rule {
        code: "broadcast-bias",
        find: patterns::broadcast_rows,
        subject: "Summing the gradients of broadcast biases and scales",
        change: "candle is slow to sum over leading dimensions. Build each `Linear` with no bias, and add the bias \
            with this function. Give `layer_norm_slow` and `rms_norm_slow` their weights through it too.",
        recipe: recipe!("broadcast_rows"),
        is_portable: false,
    },
    Rule {
        code: "channel-bias",
        find: patterns::broadcast_channels,
        subject: "Summing the gradients of biases and scales for each channel",
        change: "candle sums quickly only over the last dimensions, and this function lets it sum over the pixels \
            first. Build each `Conv2d` with no bias, and add the bias with it. For a `GroupNorm`, copy that layer's \
            `forward`, and use it for the weight and the bias.",
        recipe: recipe!("broadcast_channels"),
        is_portable: false,
    },
    Rule {
        code: "batched-weight",
        find: patterns::batched_weight,
        subject: "Repeating a weight for each sample of a product",
        change: "Use `x.contiguous()?.broadcast_matmul(&matrix)`, which is one product, in place of a `matmul` with a \
            broadcast matrix. For a `Linear`, it is enough to make its input contiguous.",
        recipe: None,
        is_portable: true,
    },
    Rule {
        code: "transposed-weight",
        find: patterns::transposed_weight,
        subject: "Transposing the gradients of weights",
        change: "candle-nn's `Linear`, `LSTM` and `GRU` compute `x.matmul(&weight.t()?)`. Copy the layer's code, and \
            store its weight transposed. A checkpoint's weights must then be transposed once, as you load them.",
        recipe: recipe!("transposed_weight"),
        is_portable: true,
    },
    Rule {
        code: "frozen-variables",
        find: patterns::frozen_variable,
        subject: "The backward pass through frozen weights that are `Var`s",
        change: "No optimizer has them. Build their layers from plain tensors: `var.as_detached_tensor()`, or \
            `VarBuilder::from_mmaped_safetensors` in place of `from_varmap`.",
        recipe: None,
        is_portable: true,
    },
    Rule {
        code: "constant-weight",
        find: patterns::constant_weight,
        subject: "Computing gradients for the constant right sides of products, such as frozen weights,",
        change: "`matmul` does that even for a plain tensor, and nothing uses them. Multiply with this operation instead.",
        recipe: recipe!("constant_weight"),
        is_portable: false,
    },
    Rule {
        code: "needless-copy",
        find: patterns::needless_copy,
        subject: "Copying tensors that could be used as they are",
        change: "Remove the `contiguous` between `t()` and `matmul`, and any `copy` of a contiguous tensor. `clone` copies nothing.",
        recipe: None,
        is_portable: true,
    },
    Rule {
        code: "round-trip",
        find: patterns::round_trip,
        subject: "Casting or transposing tensors there and straight back",
        change: "Remove both calls of `to_dtype`, `transpose` or `permute`.",
        recipe: None,
        is_portable: true,
    },
    Rule {
        code: "gelu",
        find: patterns::gelu,
        subject: "`gelu`",
        change: "It calls `tanh` and `powf` for each element, in both passes. This function needs one `exp`.",
        recipe: recipe!("gelu"),
        is_portable: false,
    },
    Rule {
        code: "gelu-erf",
        find: patterns::gelu_erf,
        subject: "The backward pass of `gelu_erf`",
        change: "candle makes twelve tensors for it. This operation needs one loop.",
        recipe: recipe!("gelu_erf"),
        is_portable: false,
    },
    Rule {
        code: "small-power",
        find: patterns::small_power,
        subject: "`powf` with an exponent of 2 or 3",
        change: "Write `x.sqr()` for a square, and `x.sqr()? * x` for a cube.",
        recipe: None,
        is_portable: false,
    },
    Rule {
        code: "softmax",
        find: patterns::softmax,
        subject: "The backward pass of softmax's maximum and division",
        change: "This function gives the same values and gradients as `candle_nn::ops::softmax` with less work.",
        recipe: recipe!("softmax"),
        is_portable: true,
    },
    Rule {
        code: "log-softmax",
        find: patterns::log_softmax,
        subject: "The backward pass of the maximum in `log_softmax` or `cross_entropy`",
        change: "That gradient is 0, and this function leaves it out.",
        recipe: recipe!("log_softmax"),
        is_portable: true,
    },
    Rule {
        code: "conv2d",
        find: patterns::conv2d,
        subject: "`conv2d` with a stride of 1",
        change: "Its backward pass is slow on a CPU. This function is one matrix product instead.",
        recipe: recipe!("conv2d"),
        is_portable: false,
    },
];

pub(super) fn advise(evidence: &Evidence<'_>) -> Vec<Advice> {
    let rules = RULES
        .iter()
        .filter(|rule| rule.is_portable || evidence.is_on_cpu());
    rules.filter_map(|rule| rule.advise(evidence)).collect()
}

impl Rule {
    /// People change a kind of layer everywhere, so the nodes at which it loses count too.
    fn advise(&self, evidence: &Evidence<'_>) -> Option<Advice> {
        let (mut old_ms, mut added_bytes, mut savings) =
            (0.0, 0.0, BTreeMap::<LayerId, f64>::new());
        for node in evidence.nodes() {
            if let Some(found) = (self.find)(node, evidence) {
                old_ms += found.old_ms;
                added_bytes += node.facts().calls * found.added_bytes;
                *savings.entry(node.layer).or_default() +=
                    evidence.gain_ms(node, found.old_ms) - found.new_ms;
            }
        }
        let (&layer, _) = savings.iter().max_by(|a, b| a.1.total_cmp(b.1))?;
        let layer = Some(path_of(evidence.layers, layer)).filter(|path| path != UNOWNED_PATH);
        let place = match (&layer, savings.len()) {
            (None, _) => String::new(),
            (Some(path), 1) => format!(" in `{path}`"),
            (Some(path), count) => format!(" in {count} layers, most of all in `{path}`"),
        };
        let is_short_of_memory =
            (evidence.summary.memory.as_ref()).is_some_and(|memory| memory.recomputed_blocks > 0);
        let memory = match added_bytes > 0.0 {
            true if is_short_of_memory => return None,
            true => format!(
                " It needs up to {} more memory.",
                cell::bytes(Some(added_bytes as u64))
            ),
            false => String::new(),
        };
        let message = format!(
            "{} takes {} ms a step{place}. {}{memory}",
            self.subject,
            cell::millis(Some(old_ms)),
            self.change
        );
        Some(Advice {
            layer,
            example: self.recipe.map(String::from),
            ..evidence.advice(self.code, Some(savings.values().sum()), message)
        })
    }
}
