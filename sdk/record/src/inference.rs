//! What an inference benchmark measured.

use serde::{Deserialize, Serialize};

use crate::Nanos;

/// The phase of a request that is one forward pass.
pub const FORWARD_PHASE: &str = "forward";
/// That of the pass over a prompt, which gives the first token.
pub const PREFILL_PHASE: &str = "prefill";
/// That of the other tokens.
pub const DECODE_PHASE: &str = "decode";
/// That of the wait for a request to arrive.
pub const WAIT_PHASE: &str = "wait";

/// The requests after the warm-up. Their energy and layers are those of their phases.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inference {
    /// Samples in a request.
    pub batch: u64,
    /// Tokens that a request generates for each, unless it is one forward pass.
    pub new_tokens: Option<u64>,
    /// How requests came, in words, unless that was back to back.
    pub arrivals: Option<String>,
    /// For each: its wait in the queue, its first pass, and the rest of it.
    pub requests: Vec<[Nanos; 3]>,
    /// After the very first pass, and after the last.
    pub memory: [MemoryPeaks; 2],
}

/// The most memory so far. `None` means unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemoryPeaks {
    /// Of the whole GPU or, on a CPU, the process's resident memory.
    pub used_bytes: Option<u64>,
    /// In tensors, from the CUDA pool.
    pub allocated_bytes: Option<u64>,
    /// What that pool took from the device.
    pub reserved_bytes: Option<u64>,
}
