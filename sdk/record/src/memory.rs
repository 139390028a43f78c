//! A model of a training step's peak memory, for any choice of recomputed blocks.
//!
//! candle keeps the whole graph until the backward pass returns. It also gives every constant in
//! the graph a gradient, which stays until the end. So the peak comes late in that pass. It is the
//! sum of all retained activations, those leftover gradients, and one stage's working memory.

use serde::{Deserialize, Serialize};

/// How many tensors of its output's size a backward operation holds at once. This is the figure for
/// `gelu_erf`, the largest in candle.
const WORKING_TENSORS: u64 = 13;
/// How many copies of a weight's gradient exist at once: it is computed, zero-filled, summed and
/// transposed.
const WORKING_PARAMETERS: u64 = 4;

/// The peak divided by this is added for memory outside tensors: graph nodes and kernel workspaces.
const HEADROOM: u64 = 32;

/// The memory of one forward and backward pass.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    /// The model's variables.
    pub parameter_bytes: u64,
    /// Their gradients.
    pub gradient_bytes: u64,
    /// The optimizer's state, if the optimizer is one that the meter knows.
    pub optimizer_bytes: Option<u64>,
    /// Whatever else was held before the pass, where that can be measured.
    pub other_bytes: Option<u64>,
    /// What the optimizer needs while it updates the largest variable.
    pub update_bytes: u64,
    /// The samples in the pass.
    pub samples: Option<u64>,
    /// The stages, in the order of the forward pass.
    pub stages: Vec<Stage>,
}

/// A block that could be recomputed, or the work between two.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    /// Its name in a memory plan, if it is wrapped in a `Recompute`.
    pub name: Option<String>,
    /// The path of its layer, if it is a block.
    pub path: Option<String>,
    /// Whether it was recomputed.
    pub recomputed: bool,
    /// What is still retained if it is recomputed: its result and its random draws.
    pub output_bytes: u64,
    /// The memory of its own graph, whether that was kept or not.
    #[serde(flatten)]
    pub footprint: Footprint,
}

/// The memory that a part of a graph takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Footprint {
    /// Its results and its constants.
    pub saved_bytes: u64,
    /// The gradients of those constants, with what they keep alive.
    pub leftover_bytes: u64,
    /// Its largest result.
    pub largest_bytes: u64,
    /// Its largest view of a variable.
    pub largest_parameter_bytes: u64,
}

/// The memory of the stages so far, on top of [`Memory::fixed_bytes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryLevel {
    /// What they keep for the backward pass.
    pub retained_bytes: u64,
    /// The peak, if no stage followed.
    pub peak_bytes: u64,
}

/// The run's measured peak memory so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peak {
    /// The peak.
    pub bytes: u64,
    /// True for GPU memory (the CUDA pool, or Metal), and false for the process's resident memory.
    #[serde(rename = "of_pool")]
    pub is_device_memory: bool,
}

fn sum<const N: usize>(bytes: [u64; N]) -> u64 {
    bytes.into_iter().fold(0, u64::saturating_add)
}

impl Memory {
    /// The memory that is held throughout, whatever is recomputed.
    pub fn fixed_bytes(&self) -> u64 {
        let [optimizer, other] =
            [self.optimizer_bytes, self.other_bytes].map(|bytes| bytes.unwrap_or(0));
        sum([self.parameter_bytes, self.gradient_bytes, optimizer, other])
    }

    /// The level before the first stage.
    pub fn floor(&self) -> MemoryLevel {
        MemoryLevel {
            retained_bytes: 0,
            peak_bytes: self.update_bytes,
        }
    }

    /// The level after all stages, if those for which `recomputes` is true are recomputed.
    pub fn level(&self, recomputes: impl Fn(&Stage) -> bool) -> MemoryLevel {
        let add = |level: MemoryLevel, stage| level.then(stage, recomputes(stage));
        let mut level = self.stages.iter().fold(self.floor(), add);
        level.peak_bytes = sum([level.peak_bytes, level.peak_bytes / HEADROOM]);
        level
    }

    /// The total peak, if the stages for which `recomputes` is true are recomputed.
    pub fn peak_bytes(&self, recomputes: impl Fn(&Stage) -> bool) -> u64 {
        sum([self.fixed_bytes(), self.level(recomputes).peak_bytes])
    }
}

impl MemoryLevel {
    /// The level after one more stage, whose backward pass runs before those of all earlier stages.
    pub fn then(self, stage: &Stage, is_recomputed: bool) -> Self {
        let own = stage.footprint;
        let (retained, lingering, rebuilt) = match is_recomputed {
            // The block runs again on copies of its inputs, which are about as large as its result.
            true => (
                stage.output_bytes,
                0,
                sum([own.saved_bytes, stage.output_bytes]),
            ),
            false => (own.saved_bytes, own.leftover_bytes, 0),
        };
        let retained_bytes = sum([self.retained_bytes, retained]);
        let during_its_backward = sum([
            retained_bytes,
            rebuilt,
            own.leftover_bytes,
            own.largest_bytes.saturating_mul(WORKING_TENSORS),
            own.largest_parameter_bytes
                .saturating_mul(WORKING_PARAMETERS),
        ]);
        Self {
            retained_bytes,
            peak_bytes: sum([self.peak_bytes, retained, lingering]).max(during_its_backward),
        }
    }
}
