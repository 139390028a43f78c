//! [`Prediction`], the result of `predict`. It extends the estimate of one step to an epoch and a
//! run.

use candle_meter_analysis::{DATA_PATH, Dtype, OTHER_PATH};
use candle_meter_input::{Error, require};
use candle_meter_record::Estimate;
use serde::Serialize;

use super::memory::Memory;
use super::request::PredictionRequest;
use super::step::{Row, StepEstimate, total_ms};
use super::target::Target;
use crate::network::{Framework, Optimizer};

/// The predicted time, energy and memory of a model's training. It prints as text.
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
    /// The share of a step in which a kernel runs.
    #[serde(skip)]
    pub(crate) busy_share: f64,
    /// Whether it is based on a run on the same device.
    #[serde(skip)]
    pub(crate) has_run_on_device: bool,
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

impl Prediction {
    pub(super) fn new(
        request: &PredictionRequest,
        step: StepEstimate,
        target: &Target<'_>,
        available_bytes: Option<f64>,
    ) -> Result<Self, Error> {
        let (workload, step_ms) = (step.workload, step.step_ms);
        require!(
            step_ms.low > 0.0 && step_ms.high.is_finite(),
            "the runs and timings that were given predict no usable time for this step"
        );
        let batch = workload.batch as u64;
        let epoch_steps = request.samples.map(|samples| samples.div_ceil(batch));
        let run_steps = request.steps.or(match epoch_steps {
            Some(steps) => request.epochs.map(|epochs| steps.saturating_mul(epochs)),
            None => step.run_steps,
        });
        let seconds = |steps: u64| step_ms.map(|ms| steps as f64 * (ms + step.pause_ms) / 1e3);
        let run_s = run_steps.map(seconds);

        let rows_ms = total_ms(&step.rows);
        let layer = |row: &Row| LayerPrediction {
            path: row.path.clone(),
            kind: row.kind.clone(),
            count: row.count as u64,
            forward_ms: row.ms[0] / rows_ms * step_ms.value,
            backward_ms: row.ms[1] / rows_ms * step_ms.value,
            total_ms: step_ms.map(|ms| ms * (row.ms[0] + row.ms[1]) / rows_ms),
        };
        let is_on_host = |row: &&Row| [DATA_PATH, OTHER_PATH].contains(&&*row.path);
        let host_share = total_ms(step.rows.iter().filter(is_on_host)) / rows_ms;
        Ok(Self {
            busy_share: (1.0 - host_share) * (1.0 - step.launch_share),
            has_run_on_device: target.run.is_some(),
            device: target.name.clone(),
            framework: workload.framework,
            dtype: workload.dtype,
            optimizer: workload.optimizer,
            forward_only: !workload.trains(),
            batch,
            seq: workload.seq as u64,
            parameters: step.parameters as u64,
            step_ms,
            epoch_steps,
            epoch_s: epoch_steps.map(seconds),
            run_steps,
            run_s,
            energy_j: run_s
                .zip(step.watts)
                .map(|(run_s, watts)| run_s.map(|seconds| seconds * watts)),
            memory: Memory::new(&step, available_bytes),
            layers: step.rows.iter().map(layer).collect(),
            model: step.model,
            basis: step.basis,
            extrapolations: step.extrapolations,
        })
    }
}
