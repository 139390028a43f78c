//! What a training step holds in memory, and what its peak would be with some blocks recomputed.
//!
//! candle keeps the whole graph until the backward pass returns. It also gives every constant in
//! the graph a gradient, which stays to the end. So the peak comes late: everything that was
//! retained, those leftovers, and what one stage needs while its turn lasts.

use serde::{Deserialize, Serialize};

/// The backward pass of `gelu_erf`, candle's hungriest, has so many tensors of its size at once.
const WORKING_TENSORS: u64 = 13;
/// A weight's gradient is computed, zero-filled, summed and transposed.
const WORKING_PARAMETERS: u64 = 4;

/// One part in so many is added for what no tensor shows: the graph's nodes, and kernels' workspaces.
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
    /// In the order of the forward pass.
    pub stages: Vec<Stage>,
}

/// A block that could be recomputed, or the work between two.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    /// What a plan calls it, if it is in a `Recompute`.
    pub name: Option<String>,
    /// The path of its layer, if it is a block.
    pub path: Option<String>,
    /// Whether it was recomputed.
    pub recomputed: bool,
    /// What stays of it if it is: its result and its random draws.
    pub output_bytes: u64,
    /// Its own graph, whether that was kept or not.
    #[serde(flatten)]
    pub footprint: Footprint,
}

/// What a part of a graph takes.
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

/// The memory of the stages so far, beyond what is held throughout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level {
    /// What they keep for the backward pass.
    pub retained_bytes: u64,
    /// The peak, if no stage followed.
    pub peak_bytes: u64,
}

/// The most memory that the run has had at once, so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peak {
    /// How much.
    pub bytes: u64,
    /// Whether it is the GPU's, in CUDA's pool or on Metal, and not the process's resident memory.
    pub of_pool: bool,
}

fn sum<const N: usize>(bytes: [u64; N]) -> u64 {
    bytes.into_iter().fold(0, u64::saturating_add)
}

impl Memory {
    /// What no plan changes.
    pub fn fixed_bytes(&self) -> u64 {
        let [optimizer, other] = [self.optimizer_bytes, self.other_bytes].map(|it| it.unwrap_or(0));
        sum([self.parameter_bytes, self.gradient_bytes, optimizer, other])
    }

    /// Before the first stage.
    pub fn floor(&self) -> Level {
        Level {
            retained_bytes: 0,
            peak_bytes: self.update_bytes,
        }
    }

    /// After all the stages, of which `recomputes` chooses some.
    pub fn level(&self, recomputes: impl Fn(&Stage) -> bool) -> Level {
        let add = |level: Level, stage| level.then(stage, recomputes(stage));
        let mut level = self.stages.iter().fold(self.floor(), add);
        level.peak_bytes = sum([level.peak_bytes, level.peak_bytes / HEADROOM]);
        level
    }

    /// The whole peak, likewise.
    pub fn peak_bytes(&self, recomputes: impl Fn(&Stage) -> bool) -> u64 {
        sum([self.fixed_bytes(), self.level(recomputes).peak_bytes])
    }
}

impl Level {
    /// With one more stage, whose backward pass comes before those of all the others.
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
        let in_its_turn = sum([
            retained_bytes,
            rebuilt,
            own.leftover_bytes,
            own.largest_bytes.saturating_mul(WORKING_TENSORS),
            own.largest_parameter_bytes
                .saturating_mul(WORKING_PARAMETERS),
        ]);
        Self {
            retained_bytes,
            peak_bytes: sum([self.peak_bytes, retained, lingering]).max(in_its_turn),
        }
    }
}
