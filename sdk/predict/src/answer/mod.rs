//! Answers a question about one model, by the best route that there is to it.

mod described;
mod prediction;
mod recorded;
mod text;

use candle_meter_analysis::forecast::Profile;
use candle_meter_analysis::{CPU, DATA_PATH, Device, Dtype, OTHER_PATH};
use candle_meter_input::{Error, invalid, require};
use candle_meter_record::Estimate;

pub use self::prediction::{LayerPrediction, Memory, Prediction};
pub(crate) use self::recorded::RUN_TO_RUN;
use crate::lower::state_tensors;
use crate::{Framework, Network, Optimizer, Pass, Timers, Workload};

const GIB: f64 = (1_u64 << 30) as f64;
/// CUDA's context and libraries take about this much of a card.
const CONTEXT_BYTES: f64 = 0.5 * GIB;
/// The tensors of the largest size that a backward pass, or a forward pass alone, has at once.
const TRANSIENT_TENSORS: f64 = 4.0;

/// What is asked. What it leaves out is as in the latest run, or has a default.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the names say it")]
pub struct PredictionRequest {
    pub model: Option<Network>,
    /// A GPU's name, or `cpu`.
    pub device: Option<String>,
    pub batch: Option<u64>,
    pub seq: Option<u64>,
    pub dtype: Option<Dtype>,
    pub framework: Option<Framework>,
    pub optimizer: Option<Optimizer>,
    pub is_forward_only: bool,
    pub steps: Option<u64>,
    /// In an epoch.
    pub samples: Option<u64>,
    pub epochs: Option<u64>,
}

/// What a route finds out.
struct Draft {
    model: String,
    workload: Workload,
    parameters: f64,
    /// Each with its path, kind, count, and milliseconds in proportion, forward and backward.
    rows: Vec<(String, String, f64, [f64; 2])>,
    step_ms: Estimate,
    /// The share of the operators' time that goes on launching them, if that is modelled.
    launch_share: f64,
    activation_bytes: f64,
    largest_bytes: f64,
    /// Of validation and the like, spread over the steps.
    pause_ms: f64,
    watts: Option<f64>,
    run_steps: Option<u64>,
    basis: Vec<String>,
    extrapolations: Vec<String>,
}

/// The device that a question is about. A run may be on one that has no spec sheet.
struct Target {
    name: String,
    /// As the user or the run spells it.
    given_name: String,
    spec_sheet: Option<Device>,
}

impl Target {
    fn spec_sheet(&self, timers: &Timers<'_>) -> Result<Device, Error> {
        self.spec_sheet
            .clone()
            .map_or_else(|| timers.predictor().card(&self.name), Ok)
    }

    fn has_run(&self, profile: &Profile, timers: &Timers<'_>) -> bool {
        let theirs = timers.predictor().card(&profile.identity.device).ok();
        profile.identity.device == self.name
            || theirs
                .zip(self.spec_sheet.as_ref())
                .is_some_and(|(a, b)| a.is_twin_of(b))
    }
}

impl PredictionRequest {
    /// The types in which this machine's processor must be timed before it can be answered.
    pub fn calibrations(&self, timers: &Timers<'_>) -> Result<Vec<Dtype>, Error> {
        let (target, predictor) = (self.target(timers)?, timers.predictor());
        if target.name != CPU || self.run_on(&target, timers).is_some() {
            return Ok(Vec::new());
        }
        // A mistake should not have to wait for it.
        let dtype = match &self.model {
            Some(model) => described::lower(self, model, &target, timers)?.0.dtype,
            None => self
                .dtype
                .or(predictor.profiles().last().map(|latest| latest.dtype))
                .unwrap_or(Dtype::F32),
        };
        let timed = predictor.measured_on(&Device::cpu(), self.framework());
        let mut needed = vec![dtype, dtype.widened()];
        needed.dedup();
        needed.retain(|&dtype| {
            !timed.is_some_and(|it| it.operators().any(|(operator, _)| operator.dtype == dtype))
        });
        require!(
            needed.is_empty() || self.framework() == Framework::Candle,
            "only candle can be timed on this processor: give --gpu"
        );
        Device::cpu().check(dtype).map(|()| needed)
    }

    /// Answers it. `host_bytes` is the memory that a run on this machine's processor may use.
    pub fn answer(
        &self,
        timers: &mut Timers<'_>,
        host_bytes: Option<u64>,
    ) -> Result<Prediction, Error> {
        let target = self.target(timers)?;
        let mut draft = match (&self.model, timers.predictor().profiles().last()) {
            (Some(model), _) => described::draft(self, model, &target, timers)?,
            (None, Some(latest)) => recorded::draft(self, latest, &target, timers)?,
            (None, None) => return Err(no_subject()),
        };
        let run = self.run_on(&target, timers);
        let is_here =
            run.is_none_or(|profile| profile.identity.processor == timers.predictor().processor);
        if run.is_some()
            && self
                .optimizer
                .is_some_and(|optimizer| optimizer != Optimizer::None)
        {
            draft.basis.push("the time of that run's own optimizer: the one that was named counts only for memory".into());
        }
        if target.spec_sheet.is_none() {
            draft.extrapolations.push(format!(
                "the specifications of {} are unknown, so only the runs' own shapes tell how time \
                 grows on it. --gpus FILE.csv adds them",
                target.name
            ));
        }
        let available = match &target.spec_sheet {
            Some(device) if device.is_cpu() => {
                host_bytes.filter(|_| is_here).map(|bytes| bytes as f64)
            }
            device => device.as_ref().and_then(|device| {
                Some(
                    timers
                        .predictor()
                        .usable_bytes(&target.given_name, device)?
                        - CONTEXT_BYTES,
                )
            }),
        };
        Ok(Prediction {
            is_from_a_run_there: run.is_some(),
            ..self.complete(draft, target.name, available)?
        })
    }

    fn framework(&self) -> Framework {
        self.framework.unwrap_or(Framework::Candle)
    }

    fn workload(&self, batch: f64, seq: f64, dtype: Dtype) -> Result<Workload, Error> {
        let workload = Workload {
            batch: self.batch.map_or(batch, |batch| batch as f64),
            seq: self.seq.map_or(seq, |seq| seq as f64),
            dtype: self.dtype.unwrap_or(dtype),
            framework: self.framework(),
            pass: if self.is_forward_only {
                Pass::Forward
            } else {
                Pass::Step
            },
            optimizer: if self.is_forward_only {
                Optimizer::None
            } else {
                self.optimizer.unwrap_or(Optimizer::AdamW)
            },
        };
        workload.check().map(|()| workload)
    }

    fn target(&self, timers: &Timers<'_>) -> Result<Target, Error> {
        let profiles = timers.predictor().profiles();
        let name = match (&self.device, profiles.last()) {
            (Some(name), _) => name,
            (None, Some(latest)) => &latest.identity.device,
            (None, None) if self.model.is_some() => CPU,
            (None, None) => return Err(no_subject()),
        };
        Ok(match timers.predictor().card(name) {
            Ok(device) => Target {
                name: device.name.clone(),
                given_name: name.to_owned(),
                spec_sheet: Some(device),
            },
            Err(_)
                if profiles
                    .iter()
                    .any(|profile| profile.identity.device == name) =>
            {
                Target {
                    name: name.to_owned(),
                    given_name: name.to_owned(),
                    spec_sheet: None,
                }
            }
            Err(unknown) => return Err(unknown),
        })
    }

    /// The latest run on the target that the answer can go by. With no model, it must be of the same one.
    fn run_on<'a>(&self, target: &Target, timers: &Timers<'a>) -> Option<&'a Profile> {
        let profiles = timers.predictor().profiles();
        let latest = profiles.last()?;
        let serves = |profile: &&Profile| {
            target.has_run(profile, timers)
                && self.framework() == Framework::Candle
                && self.dtype.is_none_or(|dtype| dtype == profile.dtype)
                && (self.model.is_some() || profile.is_of_the_model_of(latest))
        };
        profiles.iter().rfind(serves)
    }

    fn complete(
        &self,
        draft: Draft,
        device: String,
        available_bytes: Option<f64>,
    ) -> Result<Prediction, Error> {
        let Draft {
            workload, step_ms, ..
        } = draft;
        require!(
            step_ms.low > 0.0 && step_ms.high.is_finite(),
            "what was learnt gives no time for this step"
        );
        let epoch_steps = self
            .samples
            .map(|samples| samples.div_ceil(workload.batch as u64));
        let by_epochs = epoch_steps
            .zip(self.epochs)
            .map(|(steps, epochs)| steps.saturating_mul(epochs));
        let run_steps = self
            .steps
            .or(by_epochs)
            .or(draft.run_steps.filter(|_| epoch_steps.is_none()));
        let seconds = |steps: u64| step_ms.map(|ms| steps as f64 * (ms + draft.pause_ms) / 1e3);
        let run_s = run_steps.map(seconds);

        let sum: f64 = draft.rows.iter().flat_map(|row| row.3).sum();
        let layer = |(path, kind, count, times): &(String, String, f64, [f64; 2])| {
            let [forward_ms, backward_ms] = times.map(|ms| ms / sum * step_ms.value);
            let total_ms = step_ms.map(|ms| ms * (times[0] + times[1]) / sum);
            LayerPrediction {
                path: path.clone(),
                kind: kind.clone(),
                count: *count as u64,
                forward_ms,
                backward_ms,
                total_ms,
            }
        };
        let on_the_host = draft
            .rows
            .iter()
            .filter(|row| [DATA_PATH, OTHER_PATH].contains(&&*row.0));
        let host_share = on_the_host.flat_map(|row| row.3).sum::<f64>() / sum;
        Ok(Prediction {
            busy_share: (1.0 - host_share) * (1.0 - draft.launch_share),
            is_from_a_run_there: false,
            device,
            framework: workload.framework,
            dtype: workload.dtype,
            optimizer: workload.optimizer,
            forward_only: !workload.trains(),
            batch: workload.batch as u64,
            seq: workload.seq as u64,
            parameters: draft.parameters as u64,
            step_ms,
            epoch_steps,
            epoch_s: epoch_steps.map(seconds),
            run_steps,
            run_s,
            energy_j: run_s
                .zip(draft.watts)
                .map(|(run_s, watts)| run_s.map(|seconds| seconds * watts)),
            memory: Memory::of(&draft, available_bytes),
            layers: draft.rows.iter().map(layer).collect(),
            model: draft.model,
            basis: draft.basis,
            extrapolations: draft.extrapolations,
        })
    }
}

impl Memory {
    fn of(draft: &Draft, available_bytes: Option<f64>) -> Self {
        let workload = &draft.workload;
        let (weights, trains) = (
            draft.parameters * workload.weight_dtype().bytes(),
            f64::from(workload.trains()),
        );
        let parts = [
            weights,
            trains * weights,
            state_tensors(workload.optimizer) * weights,
            trains * draft.activation_bytes,
            TRANSIENT_TENSORS * draft.largest_bytes,
        ];
        let peak: f64 = parts.iter().sum();
        let [
            parameter_bytes,
            gradient_bytes,
            optimizer_bytes,
            activation_bytes,
            transient_bytes,
        ] = parts.map(|bytes| bytes as u64);
        Self {
            parameter_bytes,
            gradient_bytes,
            optimizer_bytes,
            activation_bytes,
            transient_bytes,
            peak_bytes: peak as u64,
            available_bytes: available_bytes.map(|bytes| bytes as u64),
            fits: available_bytes.map(|available| peak <= available),
        }
    }
}

fn no_subject() -> Error {
    invalid!("there is nothing to predict: give a run, --model FILE or --table FILE")
}
