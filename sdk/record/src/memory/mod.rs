//! The account of a training step's peak memory, for any choice of recomputed blocks.
//!
//! candle keeps the whole graph until the backward pass returns. So the peak is all that the graph
//! retains, plus the most that the backward pass or the optimizer's update then adds. A [`Pass`]
//! gives those figures for each stage, from its graph.

mod curve;
mod dtype;
mod measured;
mod pass;
mod released;
mod resize;
mod stage;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::curve::{HeldTensor, MemoryCurve, MemoryPoint};
pub use self::dtype::DtypeChange;
pub use self::measured::{KillCount, OutOfMemory, Peak, PhasePeak, Shortage};
pub use self::pass::{NodeLevel, Pass};
pub(crate) use self::released::ReleasedMemory;
pub use self::resize::MemoryResizer;
use self::stage::sum;
pub use self::stage::{Footprint, MemoryLevel, Stage};

/// The memory of one forward and backward pass.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    /// The model's variables.
    pub parameter_bytes: u64,
    /// The weights in the graph that are not variables.
    pub frozen_bytes: u64,
    /// The gradients of the variables in the graph.
    pub gradient_bytes: u64,
    /// The sum of those from the step's earlier passes.
    pub accumulated_bytes: u64,
    /// The optimizers' state, if the meter knows their types.
    pub optimizer_bytes: Option<u64>,
    /// Whether it also knows their variables.
    pub optimizer_is_counted: bool,
    /// Whatever else was held when the backward pass began, where that can be measured.
    pub other_bytes: Option<u64>,
    /// What the optimizer needs while it updates its largest variable.
    pub update_bytes: u64,
    /// The variables that it updates.
    pub optimized: VariableSizes,
    /// How far the measured peak of training steps is above all the rest.
    pub unexplained_bytes: u64,
    /// Whether that peak was in a forward pass, and so before any gradient.
    pub peaks_in_forward: bool,
    /// What a cap must leave free for the meter's own work. It is no part of the peak.
    pub reserve_bytes: u64,
    /// How many passes its step had. The record of release 0.1 does not say.
    pub passes: Option<u64>,
    /// The samples in the pass.
    pub samples: Option<u64>,
    /// Its tokens.
    pub tokens: Option<u64>,
    /// The stages, in the order of the forward pass.
    pub stages: Vec<Stage>,
    /// The graph that they come from, unless it is too large to store.
    pub pass: Option<Arc<Pass>>,
    /// Whether `pass` is left out because it equals that of the run's previous account.
    pub repeats_pass: bool,
    /// The memory through the step.
    pub curve: Option<Arc<MemoryCurve>>,
}

/// The size of some variables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VariableSizes {
    /// Of all together.
    pub bytes: u64,
    /// Of the largest.
    pub largest_bytes: u64,
}

impl FromIterator<u64> for VariableSizes {
    fn from_iter<I: IntoIterator<Item = u64>>(sizes: I) -> Self {
        sizes.into_iter().fold(Self::default(), |all, bytes| Self {
            bytes: all.bytes.saturating_add(bytes),
            largest_bytes: all.largest_bytes.max(bytes),
        })
    }
}

impl Memory {
    /// The memory that does not depend on what is recomputed.
    pub fn fixed_bytes(&self) -> u64 {
        sum([self.held_bytes(), self.unexplained_bytes])
    }

    /// The memory that is held before the pass begins.
    pub fn held_bytes(&self) -> u64 {
        let [optimizer, other] =
            [self.optimizer_bytes, self.other_bytes].map(|bytes| bytes.unwrap_or(0));
        sum([
            self.parameter_bytes,
            self.frozen_bytes,
            self.accumulated_bytes,
            optimizer,
            other,
        ])
    }

    /// The level before the first stage. The update runs while the loss still holds its graph, unless
    /// it comes after several passes.
    pub fn floor(&self) -> MemoryLevel {
        let update_bytes = if self.is_accumulating() {
            0
        } else {
            self.update_bytes
        };
        MemoryLevel {
            retained_bytes: 0,
            peak_bytes: sum([self.gradient_bytes, update_bytes]),
        }
    }

    /// The level after all stages, if those for which `recomputes` is true are recomputed.
    pub fn level(&self, recomputes: impl Fn(&Stage) -> bool) -> MemoryLevel {
        let add = |level: MemoryLevel, stage| level.then(stage, recomputes(stage));
        let mut level = self.stages.iter().fold(self.floor(), add);
        level.peak_bytes = level.peak_bytes.max(self.update_bytes);
        level
    }

    /// The activations, the gradients and the temporary tensors at the pass's own peak.
    pub fn parts_of_peak(&self) -> [u64; 3] {
        let MemoryLevel {
            retained_bytes,
            peak_bytes,
        } = self.level(|stage| stage.recomputed);
        if self.is_accumulating() && peak_bytes == self.update_bytes {
            return [0, self.accumulated_bytes, peak_bytes];
        }
        let transient_bytes = peak_bytes.saturating_sub(sum([retained_bytes, self.gradient_bytes]));
        [
            retained_bytes,
            sum([self.gradient_bytes, self.accumulated_bytes]),
            transient_bytes,
        ]
    }

    /// Whether the pass is a step's second or later.
    pub fn is_accumulating(&self) -> bool {
        self.accumulated_bytes > 0
    }

    /// The total peak, if the stages for which `recomputes` is true are recomputed.
    pub fn peak_bytes(&self, recomputes: impl Fn(&Stage) -> bool) -> u64 {
        sum([self.fixed_bytes(), self.level(recomputes).peak_bytes])
    }

    /// The total peak with the blocks that the pass itself recomputed.
    pub fn own_peak_bytes(&self) -> u64 {
        self.peak_bytes(|stage| stage.recomputed)
    }

    /// The total during the optimizer's update, with the blocks that the pass itself recomputed.
    pub fn bytes_in_update(&self) -> u64 {
        if self.is_accumulating() {
            return sum([self.held_bytes(), self.update_bytes]);
        }
        let kept = |stage: &Stage| match stage.recomputed {
            true => stage.retained_bytes(true),
            false => sum([stage.footprint.saved_bytes, stage.footprint.leftover_bytes]),
        };
        let before = sum([self.held_bytes(), self.floor().peak_bytes]);
        self.stages
            .iter()
            .map(kept)
            .fold(before, u64::saturating_add)
    }

    /// The samples in its step, if they are known.
    pub fn batch(&self) -> Option<u64> {
        Some(self.samples?.saturating_mul(self.passes.unwrap_or(1))).filter(|&batch| batch > 0)
    }

    /// How many times as large each pass is at this batch size, and at this sequence length. Either is 1
    /// if it is `None`, or if the pass's own is unknown.
    pub fn growth(&self, batch: Option<u64>, sequence: Option<u64>) -> [f64; 2] {
        let factor = |new: Option<u64>, old: Option<f64>| {
            Some(new? as f64 / old?).filter(|factor| factor.is_finite())
        };
        let of_pass = batch.map(|batch| batch.div_ceil(self.passes.unwrap_or(1).max(1)));
        [
            factor(of_pass, self.samples.map(|samples| samples as f64)),
            factor(sequence, self.sequence()),
        ]
        .map(|factor| factor.unwrap_or(1.0))
    }

    /// The tokens in each sample, if they are known.
    pub fn sequence(&self) -> Option<f64> {
        let length = self.tokens? as f64 / self.samples? as f64;
        (length.is_finite() && length > 1.0).then_some(length)
    }
}
