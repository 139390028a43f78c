use candle_meter_analysis::Dtype;
use candle_meter_record::Estimate;
use serde::Serialize;

use crate::{Framework, Optimizer};

/// The answer. Every figure in it is predicted.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs, reason = "the manual says what each field is")]
pub struct Prediction {
    pub model: String,
    pub device: String,
    pub framework: Framework,
    pub dtype: Dtype,
    pub optimizer: Optimizer,
    pub forward_only: bool,
    pub batch: u64,
    pub seq: u64,
    pub parameters: u64,
    pub step_ms: Estimate,
    pub epoch_steps: Option<u64>,
    pub epoch_s: Option<Estimate>,
    pub run_steps: Option<u64>,
    pub run_s: Option<Estimate>,
    pub energy_j: Option<Estimate>,
    pub memory: Memory,
    pub layers: Vec<LayerPrediction>,
    pub basis: Vec<String>,
    pub extrapolations: Vec<String>,
    /// Of a step, in which a kernel runs.
    #[serde(skip)]
    pub(crate) busy_share: f64,
    #[serde(skip)]
    pub(crate) is_from_a_run_there: bool,
}

/// All the layers of one path in one step, or a part of the step.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs, reason = "the manual says what each field is")]
pub struct LayerPrediction {
    pub path: String,
    pub kind: String,
    pub count: u64,
    pub forward_ms: f64,
    pub backward_ms: f64,
    pub total_ms: Estimate,
}

/// A step's peak, in parts.
#[derive(Clone, Copy, Debug, Serialize)]
#[allow(missing_docs, reason = "the manual says what each field is")]
pub struct Memory {
    pub parameter_bytes: u64,
    pub gradient_bytes: u64,
    pub optimizer_bytes: u64,
    pub activation_bytes: u64,
    pub transient_bytes: u64,
    pub peak_bytes: u64,
    pub available_bytes: Option<u64>,
    pub fits: Option<bool>,
}
