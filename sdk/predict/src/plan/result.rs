//! [`Plan`], the result of the `plan` command, as its JSON has it.

use serde::Serialize;

/// What the solver could establish.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Status {
    /// The plan fits, and under the memory model no plan that fits costs less.
    Optimal,
    /// The plan fits, but the search was not exhaustive.
    Feasible,
    /// No plan fits.
    #[default]
    Infeasible,
}

/// What to recompute, and the resulting peak and extra cost. It prints as text.
#[derive(Clone, Debug, Default, Serialize)]
#[allow(missing_docs, reason = "the manual says what each field is")]
pub struct Plan {
    pub format_version: u32,
    pub solver_status: Status,
    /// `run`, `chain` or `graph`.
    pub model: &'static str,
    pub mem_cap_bytes: u64,
    pub baseline_peak_bytes: u64,
    pub smallest_cap_bytes: u64,
    pub peak_bytes: Option<u64>,
    pub extra_us: Option<f64>,
    pub objective_flops: Option<f64>,
    pub segments: Vec<[usize; 2]>,
    pub node_mask: Vec<u8>,
    pub curve: Vec<CurvePoint>,
    pub solve_time_s: f64,
    #[serde(flatten)]
    pub run: Option<RunPlan>,
}

/// A point on the curve of memory against cost: the least extra cost that keeps to this peak.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct CurvePoint {
    pub(super) peak_bytes: u64,
    /// In microseconds, or in FLOPs for a graph.
    pub(super) extra: f64,
}

/// The fields that only the plan for a stored run has.
#[derive(Clone, Debug, Default, Serialize)]
#[allow(missing_docs, reason = "the manual says what each field is")]
pub struct RunPlan {
    pub batch: Option<u64>,
    pub measured_batch: Option<u64>,
    pub passes: u64,
    pub seq: Option<u64>,
    pub measured_seq: Option<u64>,
    /// Whether the run's graph did not tell how each tensor grows.
    #[serde(skip)]
    pub(super) grows_with_tokens: bool,
    pub largest_batch: Option<u64>,
    pub largest_unplanned_batch: Option<u64>,
    pub step_us: f64,
    /// Whether the blocks are already wrapped in `Recompute`.
    pub is_wrapped: bool,
    pub recompute: Vec<String>,
    /// The blocks that are not recomputed. It is null if nothing fits, so that the meter refuses
    /// the file.
    pub keep: Option<Vec<String>>,
}

impl Plan {
    /// Sets the recomputed segments, and marks the last node of each in `node_mask`.
    pub(super) fn set_segments(&mut self, segments: Vec<[usize; 2]>, nodes: usize) {
        self.node_mask = vec![0; nodes];
        for &[_, last] in &segments {
            self.node_mask[last] = 1;
        }
        self.segments = segments;
    }
}
