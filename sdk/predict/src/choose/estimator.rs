//! Estimates the time, cost and emissions of a whole run on one machine. It predicts one GPU's part
//! of the batch and adds the all-reduce between GPUs, unless a stored run has measured that
//! machine.

use std::collections::BTreeMap;
use std::ops::Add;

use candle_meter_analysis::forecast::Z_90;
use candle_meter_analysis::{Device, cell};
use candle_meter_input::{Error, invalid, require};
use candle_meter_prices::Shape;
use candle_meter_record::{Estimate, JOULES_PER_KWH};
use candle_meter_report::StoredRun;

use super::measured_run::MeasuredRun;
use super::offers::Offer;
use super::ranking::{Candidate, TimeBasis};
use crate::answer::{IDLE_SHARE_OF_TDP, Prediction, PredictionRequest, RUN_TO_RUN_VARIATION};
use crate::time_model::TimeModels;

/// The bandwidth of an all-reduce over NVLink, which the SXM cards have.
const NVLINK_BYTES_PER_S: f64 = 100e9;
/// The bandwidth of an all-reduce over PCIe.
const PCIE_BYTES_PER_S: f64 = 10e9;
/// The factor by which the all-reduce's time, and a GPU's idle share, may be off.
const UNCERTAINTY_FACTOR: f64 = 2.0;
/// The lowest, typical and highest share of its TDP that a busy GPU is assumed to draw.
const BUSY_POWER: [f64; 3] = [0.5, 0.8, 1.0];

/// A GPU's spec sheet and the prediction for one of them, or the reason why it cannot do the run.
type GpuPrediction = Result<(Device, Prediction), String>;

pub(super) struct RunEstimator<'a, 'b> {
    pub(super) model: String,
    pub(super) steps: u64,
    /// The batch of all GPUs together.
    pub(super) batch: u64,
    /// The user's request, with its defaults filled in.
    request: PredictionRequest,
    time_models: &'a mut TimeModels<'b>,
    measured_runs: Vec<MeasuredRun>,
    /// By [`cache_key`], since many machines have the same GPUs.
    predictions: BTreeMap<(String, u32), GpuPrediction>,
}

impl<'a, 'b> RunEstimator<'a, 'b> {
    pub(super) fn new(
        request: &PredictionRequest,
        time_models: &'a mut TimeModels<'b>,
        runs: &'a [StoredRun],
    ) -> Result<Self, Error> {
        // A first prediction fills in the defaults and finds any mistake in the request. For a
        // described model, any GPU will do for that.
        let mut probe = request.clone();
        match request.model {
            Some(_) => probe.device = Some("A100".to_owned()),
            None => probe.dtype = None,
        }
        let defaults = probe.answer(time_models, None)?;
        let steps = defaults
            .run_steps
            .ok_or_else(|| invalid!("the length of the run is not known: give --steps"))?;
        require!(steps > 0, "the run has no steps: give --steps");
        // A described model has not run, so no run measures it.
        let runs = if request.model.is_none() { runs } else { &[] };
        let ranks = runs
            .last()
            .map_or(1, |run| u64::from(run.first().run.job.ranks));
        let batch = request
            .batch
            .unwrap_or(defaults.batch.saturating_mul(ranks));
        let dtype = request.dtype.unwrap_or(defaults.dtype);

        let predictor = time_models.predictor;
        let is_same_setup =
            dtype == defaults.dtype && request.optimizer.is_none() && !request.is_forward_only;
        let measured_runs = runs
            .iter()
            .filter(|run| is_same_setup && predictor.is_run_of_latest_model(&run.first().run))
            .filter(|run| batch_and_seq(run) == (batch, defaults.seq))
            .filter_map(|run| MeasuredRun::new(run, &predictor.gpus))
            .collect();
        Ok(Self {
            model: defaults.model,
            steps,
            batch,
            request: PredictionRequest {
                seq: Some(defaults.seq).filter(|&seq| seq > 1),
                dtype: Some(dtype),
                steps: Some(steps),
                ..request.clone()
            },
            time_models,
            measured_runs,
            predictions: BTreeMap::new(),
        })
    }

    /// What the run would take on a machine, or the reason why the machine cannot do it.
    pub(super) fn candidate(
        &mut self,
        (shape, quote): &Offer<'_>,
        g_per_kwh: Option<f64>,
    ) -> Result<Candidate, String> {
        let key = cache_key(shape);
        if !self.predictions.contains_key(&key) {
            let prediction = self.predict_one_gpu(&key.0, shape.gpus);
            self.predictions.insert(key.clone(), prediction);
        }
        let (gpu, prediction) = self.predictions[&key].as_ref()?;
        let measured = self
            .measured_runs
            .iter()
            .rfind(|run| run.ran_on(shape, gpu));
        let peak_bytes = prediction.memory.peak_bytes;
        let available_bytes = prediction.memory.available_bytes;
        if measured.is_none() && available_bytes.is_some_and(|available| peak_bytes > available) {
            return Err("the step would not fit in their GPU's memory".to_owned());
        }

        let gpus = f64::from(shape.gpus);
        let (time_s, busy_share) = self.time_and_busy_share(gpu, gpus, prediction, measured);
        let tdp_w = gpu
            .tdp_w
            .ok_or_else(|| format!("{} has no tdp_w", gpu.name))?;
        let mut watts = Estimate::default();
        [watts.low, watts.value, watts.high] = BUSY_POWER.map(|share| {
            let modelled =
                gpus * tdp_w * (IDLE_SHARE_OF_TDP + (share - IDLE_SHARE_OF_TDP) * busy_share.value);
            measured.and_then(|run| run.watts).unwrap_or(modelled)
        });
        let energy_j = combine(time_s, watts, |seconds, watts| seconds * watts);
        let usd_per_hour = quote.usd_per_hour();
        Ok(Candidate {
            name: shape.to_string(),
            shape: shape.clone(),
            usd_per_hour,
            price_origin: quote.origin(),
            basis: match measured {
                Some(_) => TimeBasis::Measured,
                None if prediction.has_run_on_device && self.request.model.is_none() => {
                    TimeBasis::Scaled
                }
                None => TimeBasis::Predicted,
            },
            time_s,
            cost_usd: time_s.map(|seconds| seconds / 3600.0 * usd_per_hour),
            gpu_utilization_percent: busy_share.map(|share| 100.0 * share),
            kg_co2e: g_per_kwh
                .map(|grams| energy_j.map(|joules| joules / JOULES_PER_KWH * grams / 1e3)),
            peak_bytes,
            on_front: false,
            at_risk: false,
        })
    }

    /// Predicts the run on one of `gpus` GPUs, which split the batch.
    fn predict_one_gpu(&mut self, name: &str, gpus: u32) -> GpuPrediction {
        let gpu = self.time_models.predictor.gpus.find(name);
        let gpu = gpu.or(Err("their GPU has no spec sheet, which --gpus can add"))?;
        if let Some(dtype) = self.request.dtype
            && gpu.check(dtype).is_err()
        {
            return Err(format!("their GPU has no {dtype}"));
        }
        if u64::from(gpus) > self.batch {
            return Err("they have more GPUs than the batch has samples".to_owned());
        }
        let request = PredictionRequest {
            device: Some(gpu.name.clone()),
            batch: Some(self.batch.div_ceil(gpus.into())),
            ..self.request.clone()
        };
        let prediction = request.answer(self.time_models, None);
        Ok((gpu, prediction.map_err(|error| error.to_string())?))
    }

    /// The run's seconds, and the share of them in which a GPU computes.
    fn time_and_busy_share(
        &self,
        gpu: &Device,
        gpus: f64,
        prediction: &Prediction,
        measured: Option<&MeasuredRun>,
    ) -> (Estimate, Estimate) {
        let (steps, one_gpu_s) = (self.steps as f64, prediction.run_s.unwrap_or_default());
        let has_nvlink =
            gpu.name.contains("SXM") || ["B200", "B300", "GB200"].contains(&&*gpu.name);
        let bandwidth = match has_nvlink {
            true => NVLINK_BYTES_PER_S,
            false => PCIE_BYTES_PER_S,
        };
        let gradient_bytes = prediction.memory.gradient_bytes as f64;
        let all_reduce_s = steps * 2.0 * (gpus - 1.0) / gpus * gradient_bytes / bandwidth;
        let spread = UNCERTAINTY_FACTOR.ln();
        let time_s = match measured {
            Some(run) => {
                let pauses_s = one_gpu_s.value - steps * prediction.step_ms.value / 1e3;
                Estimate::around(steps * run.step_s + pauses_s, Z_90 * RUN_TO_RUN_VARIATION)
            }
            None => combine(one_gpu_s, Estimate::around(all_reduce_s, spread), f64::add),
        };
        let idle = 1.0 - prediction.busy_share * one_gpu_s.value / (one_gpu_s.value + all_reduce_s);
        let busy_share = match measured.and_then(|run| run.busy_share) {
            Some(share) => Estimate::around(share, 0.0),
            // The negative spread swaps the bounds, since more idle time is less busy time.
            None => Estimate::around(idle, -spread).map(|idle| (1.0 - idle).max(0.0)),
        };
        (time_s, busy_share)
    }

    /// The assumptions behind these ranked candidates, and where the best one extrapolates.
    pub(super) fn assumptions(&self, ranked: &[Candidate]) -> Vec<String> {
        let Some(best) = ranked.first() else {
            return Vec::new();
        };
        let mut notes = Vec::new();
        if ranked.iter().any(|candidate| candidate.shape.gpus > 1) {
            let [nvlink, pcie] = [NVLINK_BYTES_PER_S, PCIE_BYTES_PER_S]
                .map(|bytes| cell::metric(Some(bytes), "B/s"));
            notes.push(format!(
                "Several GPUs split the batch, and then sum their gradients at {nvlink} over NVLink or {pcie} over PCIe, with no overlap. candle does not do that by itself: give --max-gpus 1 unless your program does."
            ));
        }
        if ranked.iter().any(|candidate| candidate.shape.spot) {
            notes.push("A spot machine is assumed not to be preempted during the run.".to_owned());
        }
        if ranked
            .iter()
            .any(|candidate| candidate.basis != TimeBasis::Measured)
        {
            let note = "Every host feeds its GPUs equally well. Emissions are those of the GPUs, at 80% of their TDP while busy.";
            notes.push(note.to_owned());
        }
        notes.push("Start-up, disks and the network are not in the cost.".to_owned());
        if best.basis != TimeBasis::Measured
            && let Some(Ok((_, prediction))) = self.predictions.get(&cache_key(&best.shape))
        {
            let extrapolations = prediction.extrapolations.iter();
            notes.extend(extrapolations.map(|note| format!("For the best machine: {note}.")));
        }
        notes
    }
}

/// The name of a machine's GPU in the table of spec sheets, and the number of its GPUs.
fn cache_key(shape: &Shape) -> (String, u32) {
    (shape.spec_sheet_name().unwrap_or("").to_owned(), shape.gpus)
}

/// A run's mean batch over all its ranks, and its mean sequence length.
fn batch_and_seq(run: &StoredRun) -> (u64, u64) {
    let (ranks, training) = (run.first().run.job.ranks, &run.first().summary.training);
    let mean = |total: Option<u64>, count: u64| {
        (total.unwrap_or(count) as f64 / count.max(1) as f64).round() as u64
    };
    let batch = mean(training.samples, training.steps).saturating_mul(ranks.into());
    (batch, mean(training.tokens, training.samples.unwrap_or(1)))
}

/// Applies `operation` to the two values, to the two lower bounds and to the two upper bounds.
fn combine(mut a: Estimate, b: Estimate, operation: fn(f64, f64) -> f64) -> Estimate {
    a.value = operation(a.value, b.value);
    a.low = operation(a.low, b.low);
    a.high = operation(a.high, b.high);
    a
}
