//! The part of a summary that describes memory.

use serde::{Deserialize, Serialize};

/// The run's peak of allocated memory, and what it is made of.
///
/// The fields before `peak_bytes` add up to it. They come from the graph of the largest detailed
/// pass, and from readings of the heap or the CUDA pool.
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
    /// The weights in the graph that are not variables.
    pub frozen_bytes: u64,
    /// The gradients of the variables, with their sum from the step's earlier passes.
    pub gradient_bytes: u64,
    /// The state of a metered `SGD` or `AdamW`. Any other optimizer's state is in `other_bytes`.
    pub optimizer_bytes: Option<u64>,
    /// False if that is an estimate, as `Metered::wrap` does not tell the optimizer's variables.
    pub optimizer_is_counted: bool,
    /// Everything else that the heap or the CUDA pool held when the backward pass began.
    pub other_bytes: Option<u64>,
    /// The activations and constants that the graph retains for the backward pass.
    pub activation_bytes: u64,
    /// The temporary memory of the backward pass or the optimizer's update, on top of that.
    pub transient_bytes: u64,
    /// How far the measured peak of training steps is above the fields so far.
    pub unexplained_bytes: u64,
    /// How far the measured peak of all other work, such as evaluation, is above that.
    pub outside_training_bytes: u64,
    /// The peak of the whole run: the sum of the fields above.
    pub peak_bytes: u64,
    /// The peak of training steps.
    pub training_peak_bytes: u64,
    /// The layer in whose backward pass the account has its peak, if it is in one.
    pub peak_layer: Option<String>,
    /// The operator there. `None` if the peak is in the optimizer's update.
    pub peak_operator: Option<String>,
    /// The largest tensors that the graph holds then, the largest first. Empty for a run of release
    /// 0.1, whose figures are all estimates.
    pub largest_tensors: Vec<TensorSummary>,
    /// The peak of training steps if no block were recomputed.
    pub unplanned_peak_bytes: u64,
    /// How many blocks were recomputed.
    pub recomputed_blocks: usize,
    /// The highest memory use that was measured during the run.
    pub measured_peak_bytes: Option<u64>,
    /// What was measured: `cuda-pool`, `metal` or `process`. The process's memory includes its
    /// code, and freed memory that the allocator has kept.
    pub measured_peak_of: Option<String>,
}

/// The tensors of one layer that have the same operator and shape.
///
/// ```
/// # let memory = candle_meter_analysis::MemorySummary::default();
/// for tensor in &memory.largest_tensors {
///     println!("{}: {} of {}", tensor.layer, tensor.op, tensor.shape);
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TensorSummary {
    /// The layer's path.
    pub layer: String,
    /// The operator that made them, or `constant` for one such as a mask.
    pub op: String,
    /// Such as `f32 8x64`.
    pub shape: String,
    /// How many there are.
    pub count: u64,
    /// The size of all.
    pub bytes: u64,
}

/// The memory of one phase.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// let memory = summary.phase("validation").and_then(|phase| phase.memory);
/// println!("{:?}", memory.map(|memory| memory.peak_bytes));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PhaseMemory {
    /// The most bytes that the process had allocated during it, on the heap or in the CUDA pool.
    pub peak_bytes: u64,
}
