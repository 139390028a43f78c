//! [`Prediction`], the result of `predict`. It extends the estimate of one step to an epoch and a
//! run.

use std::collections::BTreeSet;

use candle_meter_analysis::{Dtype, cell};
use candle_meter_input::{Error, invalid, require};
use candle_meter_record::{Estimate, Tariff};
use candle_meter_report::StoredRun;
use serde::Serialize;

use super::launches::has_kernels;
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_usd: Option<Estimate>,
    pub memory: Memory,
    pub layers: Vec<LayerPrediction>,
    pub basis: Vec<String>,
    pub extrapolations: Vec<String>,
    /// The share of a step in which a kernel runs.
    #[serde(skip)]
    pub(crate) busy_share: f64,
    /// The predicted power, divided by that of the latest run.
    #[serde(skip)]
    power_factor: f64,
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
    /// Adds the cost of the whole run, on as many machines as `run` had.
    pub fn price(&mut self, run: &StoredRun, tariff: &Tariff) -> Result<(), Error> {
        let run_s = self
            .run_s
            .ok_or_else(|| invalid!("the length of the run is not known: give --steps"))?;
        let summary = run.summary();
        let machines = summary
            .job
            .ranks
            .iter()
            .map(|rank| &rank.host)
            .collect::<BTreeSet<_>>()
            .len()
            .max(1) as f64;
        // The prediction's energy is one rank's, and the power is known only on the run's own device.
        let watts = (summary.energy.total_j.filter(|_| self.energy_j.is_some())).map(|joules| {
            self.power_factor * joules / summary.duration_s * summary.emissions.pue.unwrap_or(1.0)
        });
        let usd_per_s = tariff
            .usd(machines, watts)
            .ok_or_else(|| match &tariff.unpriced {
                Some(reason) => invalid!("the cost is unknown, as {reason}"),
                None => invalid!(
                    "the cost of electricity is unknown, as no run measured the power of {}",
                    self.device
                ),
            })?;
        self.cost_usd = Some(run_s.map(|seconds| seconds * usd_per_s));
        let ranks = summary.job.size;
        self.basis.push(format!("as many processes as the run had ({ranks}), each on one device, with whole machines ({machines}) paid for"));
        let machine = tariff
            .machine
            .as_ref()
            .map_or(String::new(), |name| format!(" on `{name}`"));
        let origin = tariff
            .price_origin
            .as_ref()
            .map_or(String::new(), |origin| format!(", {origin}"));
        self.basis.push(format!(
            "{} an hour{machine}{origin}",
            cell::usd(Some(3600.0 * usd_per_s))
        ));
        Ok(())
    }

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
        let host_share = total_ms(step.rows.iter().filter(|row| !has_kernels(row))) / rows_ms;
        let busy_share = (1.0 - host_share) * (1.0 - step.launch_share);
        let watts = step.power.map(|power| power.at(busy_share, &target.device));
        let usual_watts = target.run.and_then(|run| run.latest_run.watts);
        Ok(Self {
            busy_share,
            power_factor: watts
                .zip(usual_watts)
                .map(|(watts, usual)| watts.value / usual)
                .filter(|factor| factor.is_normal())
                .unwrap_or(1.0),
            has_run_on_device: target.run.is_some(),
            device: target.device.name.clone(),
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
            energy_j: run_s.zip(watts).map(|(run_s, watts)| {
                let spread = (step_ms.high / step_ms.value)
                    .ln()
                    .hypot((watts.high / watts.value).ln().max(0.0));
                Estimate::around(run_s.value * watts.value, spread)
            }),
            cost_usd: None,
            memory: Memory::new(&step, available_bytes),
            layers: step.rows.iter().map(layer).collect(),
            model: step.model,
            basis: step.basis,
            extrapolations: step.extrapolations,
        })
    }
}
