//! The stages of a pass, and how their memory adds up under any choice of recomputed blocks.

use serde::{Deserialize, Serialize};

/// A block that could be recomputed, or the work between two.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    /// Its name in a memory plan, if it is wrapped in a `Recompute`.
    pub name: Option<String>,
    /// The path of its layer, if it is a block.
    pub path: Option<String>,
    /// Whether it was recomputed.
    pub recomputed: bool,
    /// The random draws that it stores if it is recomputed.
    pub drawn_bytes: u64,
    /// The memory of its own graph, whether that was kept or not.
    #[serde(flatten)]
    pub footprint: Footprint,
}

/// The memory that a stage takes if it is not recomputed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Footprint {
    /// Its results and its constants.
    pub saved_bytes: u64,
    /// The tracked tensors from other stages that it reads.
    pub input_bytes: u64,
    /// Its last result, which is retained even if it is recomputed.
    pub output_bytes: u64,
    /// What its backward pass leaves behind: the gradients of constants, and what they keep alive.
    pub leftover_bytes: u64,
    /// The most that the backward pass holds during it, without the leftovers of later stages and
    /// without `gradient_bytes`.
    pub working_bytes: u64,
    /// The gradients of variables at that time.
    pub gradient_bytes: u64,
}

/// The memory of the stages so far, on top of [`Memory::fixed_bytes`](super::Memory::fixed_bytes).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryLevel {
    /// What they keep for the backward pass.
    pub retained_bytes: u64,
    /// The peak, if no stage followed.
    pub peak_bytes: u64,
}

pub(super) fn sum<const N: usize>(bytes: [u64; N]) -> u64 {
    bytes.into_iter().fold(0, u64::saturating_add)
}

impl Stage {
    pub(super) fn retained_bytes(&self, is_recomputed: bool) -> u64 {
        match is_recomputed {
            true => sum([self.footprint.output_bytes, self.drawn_bytes]),
            false => self.footprint.saved_bytes,
        }
    }

    /// The block runs again on copies of its inputs, and its own pass copies its result's gradient.
    pub(super) fn rebuilt_bytes(&self) -> u64 {
        let own = self.footprint;
        sum([own.saved_bytes, own.input_bytes, own.output_bytes])
    }
}

impl MemoryLevel {
    /// The level after one more stage, whose backward pass runs before those of all earlier stages.
    pub fn then(self, stage: &Stage, is_recomputed: bool) -> Self {
        let (own, retained) = (stage.footprint, stage.retained_bytes(is_recomputed));
        let (leftover, rebuilt) = match is_recomputed {
            true => (0, stage.rebuilt_bytes()),
            false => (own.leftover_bytes, 0),
        };
        let retained_bytes = sum([self.retained_bytes, retained]);
        let during_its_backward = sum([
            retained_bytes,
            rebuilt,
            own.working_bytes,
            own.gradient_bytes,
        ]);
        Self {
            retained_bytes,
            peak_bytes: sum([self.peak_bytes, retained, leftover]).max(during_its_backward),
        }
    }
}
