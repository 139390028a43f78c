//! The part of a summary that describes memory.

use serde::{Deserialize, Serialize};

/// Where the memory goes in the largest training step that had layer detail.
///
/// The parts add up to `peak_bytes`, which is modelled. `measured_peak_bytes` is there to compare
/// it with.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// if let Some(memory) = &summary.memory {
///     let share = memory.activation_bytes as f64 / memory.peak_bytes as f64;
///     println!("activations are {:.0}% of the peak", 100.0 * share);
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MemorySummary {
    /// The model's variables.
    pub parameter_bytes: u64,
    /// The gradients of those variables.
    pub gradient_bytes: u64,
    /// The state of a metered `SGD` or `AdamW`. Any other optimizer's state is in `other_bytes`.
    pub optimizer_bytes: Option<u64>,
    /// Everything else that the heap or the CUDA pool held between the first steps.
    pub other_bytes: Option<u64>,
    /// The activations and constants that the graph retains for the backward pass.
    pub activation_bytes: u64,
    /// The temporary memory of the backward pass or the optimizer's update, on top of that.
    pub transient_bytes: u64,
    /// The modelled peak: the sum of the fields above.
    pub peak_bytes: u64,
    /// The modelled peak if no block were recomputed.
    pub unplanned_peak_bytes: u64,
    /// How many blocks were recomputed.
    pub recomputed_blocks: usize,
    /// The highest memory use that was measured during the run.
    pub measured_peak_bytes: Option<u64>,
    /// What was measured: `cuda-pool`, `metal` or `process`. The process's memory includes its
    /// code, and freed memory that the allocator has kept.
    pub measured_peak_of: Option<String>,
}
