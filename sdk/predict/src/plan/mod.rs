//! Which layers to recompute, so that a step fits a cap at the least cost.

mod chain;
mod graph;
mod run;
mod stages;
mod text;

use serde::Serialize;

pub(crate) use self::run::scaled;
pub use self::stages::Problem;

/// How much is known of a plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Status {
    /// No plan that fits costs less, in the stated model.
    Optimal,
    /// It fits, but the search was cut short.
    Feasible,
    /// No plan fits.
    #[default]
    Infeasible,
}

/// An answer. It prints as text.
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
    pub curve: Vec<Point>,
    pub solve_time_s: f64,
    #[serde(flatten)]
    pub run: Option<ForRun>,
}

/// The least cost at which the peak is no higher.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Point {
    peak_bytes: u64,
    /// In microseconds, or a graph's FLOPs.
    extra: f64,
}

/// What only a plan for a run has.
#[derive(Clone, Debug, Default, Serialize)]
#[allow(missing_docs, reason = "the manual says what each field is")]
pub struct ForRun {
    pub batch: Option<u64>,
    pub measured_batch: Option<u64>,
    pub largest_batch: Option<u64>,
    pub largest_unplanned_batch: Option<u64>,
    pub step_us: f64,
    /// Whether the blocks are in `Recompute` already.
    pub is_wrapped: bool,
    pub recompute: Vec<String>,
    /// Null if nothing fits, so that the file cannot be used.
    pub keep: Option<Vec<String>>,
}

impl Plan {
    fn mark_segments(&mut self, segments: Vec<[usize; 2]>, nodes: usize) {
        self.node_mask = vec![0; nodes];
        segments
            .iter()
            .for_each(|&[_, last]| self.node_mask[last] = 1);
        self.segments = segments;
    }
}

#[cfg(test)]
mod tests;
