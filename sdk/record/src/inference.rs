//! The record of an inference benchmark, and the names of its phases.

use serde::{Deserialize, Serialize};

use crate::Nanos;

/// The phase of a request that is one forward pass.
pub const FORWARD_PHASE: &str = "forward";
/// The phase of the pass over a prompt, which gives the first token.
pub const PREFILL_PHASE: &str = "prefill";
/// The phase that generates the remaining tokens.
pub const DECODE_PHASE: &str = "decode";
/// The phase spent waiting for a request to arrive.
pub const WAIT_PHASE: &str = "wait";

/// A benchmark's requests after the warm-up. Their energy and layers are recorded under their
/// phases.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inference {
    /// Samples in a request.
    pub batch: u64,
    /// The tokens generated for each sample. `None` if a request is one forward pass.
    pub new_tokens: Option<u64>,
    /// The arrival pattern, in words. `None` if requests ran back to back.
    pub arrivals: Option<String>,
    /// For each request: its time in the queue, in its first pass, and in the rest.
    pub requests: Vec<[Nanos; 3]>,
    /// The memory peaks after the very first pass, and after the last.
    pub memory: [MemoryPeaks; 2],
}

/// Peak memory use. `None` means unknown.
///
/// ```
/// # use candle_meter_record::MemoryPeaks;
/// /// How far the CUDA pool's peak is above that of the tensors in it.
/// fn pool_overhead_bytes(peaks: MemoryPeaks) -> Option<u64> {
///     peaks.reserved_bytes?.checked_sub(peaks.allocated_bytes?)
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemoryPeaks {
    /// Memory in use on the whole GPU or, in a CPU run, the process's resident memory.
    pub used_bytes: Option<u64>,
    /// Memory allocated to tensors from the CUDA pool.
    pub allocated_bytes: Option<u64>,
    /// Memory that the CUDA pool reserved from the device.
    pub reserved_bytes: Option<u64>,
}
