//! [`StepEstimate`], what `described` or `recorded` works out about one step. It is the input from
//! which a whole prediction is built.

use candle_meter_record::{Estimate, Memory};

use super::power::Power;
use crate::network::Workload;

pub(super) struct StepEstimate {
    pub(super) model: String,
    pub(super) workload: Workload,
    pub(super) parameters: f64,
    /// The rows' times are later scaled so that they add up to `step_ms`.
    pub(super) rows: Vec<Row>,
    pub(super) step_ms: Estimate,
    /// The share of the operators' time in which the device waits for their launches, or 0 if that is not modelled.
    pub(super) launch_share: f64,
    /// The memory of a run of the model, resized. The next two fields stand in where there is none.
    pub(super) account: Option<Memory>,
    pub(super) activation_bytes: f64,
    pub(super) transient_bytes: f64,
    /// The time of periodic pauses, such as validation, averaged over the steps.
    pub(super) pause_ms: f64,
    /// That of a run on the device.
    pub(super) power: Option<Power>,
    /// The length of the stored run, if it is known.
    pub(super) run_steps: Option<u64>,
    pub(super) basis: Vec<String>,
    pub(super) extrapolations: Vec<String>,
}

impl StepEstimate {
    /// A step that has no times and no memory yet.
    pub(super) fn new(model: String, workload: Workload, parameters: f64) -> Self {
        Self {
            model,
            workload,
            parameters,
            rows: Vec::new(),
            step_ms: Estimate::default(),
            launch_share: 0.0,
            account: None,
            activation_bytes: 0.0,
            transient_bytes: 0.0,
            pause_ms: 0.0,
            power: None,
            run_steps: None,
            basis: Vec::new(),
            extrapolations: Vec::new(),
        }
    }
}

/// The layers of one path, or a part of the step such as the optimizer.
pub(super) struct Row {
    pub(super) path: String,
    pub(super) kind: String,
    pub(super) count: f64,
    /// Forward and backward milliseconds, of all `count` layers together.
    pub(super) ms: [f64; 2],
    /// The host's time for their launches on a GPU, until it is [combined](super::launches::combine) with `ms`.
    pub(super) launch_ms: [f64; 2],
}

impl Row {
    pub(super) fn new(path: &str, kind: &str, count: f64, ms_each: [f64; 2]) -> Self {
        Self {
            path: path.to_owned(),
            kind: kind.to_owned(),
            count,
            ms: ms_each.map(|ms| count * ms),
            launch_ms: [0.0; 2],
        }
    }
}

pub(super) fn total_ms<'a>(rows: impl IntoIterator<Item = &'a Row>) -> f64 {
    rows.into_iter().flat_map(|row| row.ms).sum()
}
