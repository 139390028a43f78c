//! The memory through one training step, by layer.

use serde::{Deserialize, Serialize};

use crate::{LayerId, Nanos, Part};

/// The allocated bytes through the pass of a step that has the highest peak.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryCurve {
    /// The step's index.
    pub step: u64,
    /// When it began on the run's clock.
    pub start_ns: Nanos,
    /// In order. Each is the highest since the one before.
    pub points: Vec<MemoryPoint>,
    /// The operator that runs at the peak, unless that is in the optimizer's update.
    pub peak_operator: Option<String>,
    /// The largest tensors that the graph holds at the peak, the largest first.
    pub largest: Vec<HeldTensor>,
    /// Where each layer begins in the forward pass: after how many tensors.
    pub layer_starts: Vec<(u64, LayerId)>,
}

/// The time since the step began, the part and the layer that were running, and the allocated bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryPoint(pub Nanos, pub Part, pub LayerId, pub u64);

/// The tensors of one layer that have the same operator and shape.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldTensor {
    /// The layer that made them.
    pub layer: LayerId,
    /// Their operator, or `constant`.
    pub op: String,
    /// Such as `f32 8x64`.
    pub shape: String,
    /// How many there are.
    pub count: u64,
    /// The size of all.
    pub bytes: u64,
}

impl MemoryCurve {
    /// The highest point.
    pub fn peak(&self) -> Option<MemoryPoint> {
        MemoryPoint::highest(&self.points)
    }
}

impl MemoryPoint {
    /// The one of the `points` with the most bytes.
    pub fn highest(points: &[Self]) -> Option<Self> {
        points.iter().copied().max_by_key(|&Self(.., bytes)| bytes)
    }
}
