//! How long a run takes on so many of a GPU.

use std::collections::BTreeMap;

use candle_meter_analysis::forecast::NINE_IN_TEN;
use candle_meter_analysis::{Device, cell};
use candle_meter_input::{Error, invalid, require};
use candle_meter_prices::Shape;
use candle_meter_record::{Estimate, Memory};
use candle_meter_report::StoredRun;

use super::{Candidate, Knowledge};
use crate::answer::RUN_TO_RUN;
use crate::{Prediction, PredictionRequest, Timers};

/// Bytes a second between GPUs in an all-reduce: over NVLink, which the SXM cards have, and over PCIe.
const NVLINK: f64 = 100e9;
const PCIE: f64 = 10e9;
/// That, and the share of its time in which a GPU is idle, may be off by this factor.
const DOUBT: f64 = 2.0;
/// The share of its TDP that a GPU is taken to draw when idle, and when busy at least, as a rule and at most.
const IDLE_POWER: f64 = 0.2;
const BUSY_POWER: [f64; 3] = [0.5, 0.8, 1.0];

/// What the whole run takes.
#[derive(Clone)]
pub(super) struct Pace {
    pub(super) basis: Knowledge,
    pub(super) time_s: Estimate,
    /// The share of it in which a GPU computes.
    pub(super) busy: Estimate,
    pub(super) energy_j: Estimate,
    pub(super) peak_bytes: u64,
}

/// A stored run of the very work that is asked about.
struct Trial {
    card: Device,
    gpus: u32,
    /// Its provider and machine, if it says.
    machine: Option<(String, String)>,
    step_s: f64,
    busy: Option<f64>,
    watts: Option<f64>,
}

pub(super) struct Pacer<'a, 'b> {
    pub(super) model: String,
    pub(super) steps: u64,
    /// Of all GPUs together.
    pub(super) batch: u64,
    question: PredictionRequest,
    timers: &'a mut Timers<'b>,
    trials: Vec<Trial>,
    /// The latest run's own account, if only the batch differs from it.
    account: Option<&'a Memory>,
    predictions: BTreeMap<(String, u32), Result<(Device, Prediction), String>>,
}

impl<'a, 'b> Pacer<'a, 'b> {
    pub(super) fn new(
        asked: &PredictionRequest,
        timers: &'a mut Timers<'b>,
        runs: &'a [StoredRun],
    ) -> Result<Self, Error> {
        // Any GPU will do to learn a description's sizes, and to find a mistake in the question.
        let probe = match asked.model {
            Some(_) => PredictionRequest {
                device: Some("A100".to_owned()),
                ..asked.clone()
            },
            None => PredictionRequest {
                dtype: None,
                ..asked.clone()
            },
        };
        let usual = probe.answer(timers, None)?;
        let steps = usual
            .run_steps
            .ok_or_else(|| invalid!("the length of the run is not known: give --steps"))?;
        require!(steps > 0, "the run has no steps: give --steps");
        let latest = runs.last().filter(|_| asked.model.is_none());
        let ranks = latest.map_or(1, |run| u64::from(run.first().run.job.ranks));
        let batch = asked.batch.unwrap_or(usual.batch.saturating_mul(ranks));
        let seq = Some(usual.seq).filter(|&seq| seq > 1);
        let question = PredictionRequest {
            seq,
            dtype: asked.dtype.or(Some(usual.dtype)),
            steps: Some(steps),
            ..asked.clone()
        };

        let is_as_run = question.dtype == Some(usual.dtype)
            && asked.optimizer.is_none()
            && !asked.is_forward_only;
        let is_the_work = |run: &&StoredRun| {
            let (rank, steps) = (run.first(), &run.first().summary.training);
            let each = |count: Option<u64>, of: u64| {
                (count.unwrap_or(of) as f64 / of.max(1) as f64).round() as u64
            };
            let is_of_the_model = timers.predictor().is_of_the_latest_model(&rank.run);
            is_as_run
                && is_of_the_model
                && each(steps.samples, steps.steps).saturating_mul(rank.run.job.ranks.into())
                    == batch
                && each(steps.tokens, steps.samples.unwrap_or(1)) == usual.seq
        };
        let runs = runs.iter().filter(|_| latest.is_some());
        let trials: Vec<_> = runs
            .filter(is_the_work)
            .filter_map(|run| Trial::of(run, timers))
            .collect();
        Ok(Self {
            model: usual.model,
            steps,
            batch,
            account: latest
                .and_then(|run| run.first().memory.as_ref())
                .filter(|_| is_as_run && asked.seq.is_none()),
            question,
            timers,
            trials,
            predictions: BTreeMap::new(),
        })
    }

    /// Or why the shape cannot do the run.
    pub(super) fn on(&mut self, shape: &Shape) -> Result<Pace, String> {
        let key = (shape.card().unwrap_or_default().to_owned(), shape.gpus);
        let prediction = self
            .predictions
            .remove(&key)
            .unwrap_or_else(|| self.predict(&key.0, key.1));
        let pace = prediction
            .as_ref()
            .map_err(String::clone)
            .and_then(|(card, it)| self.pace(shape, card, it));
        self.predictions.insert(key, prediction);
        pace
    }

    fn predict(&mut self, card: &str, gpus: u32) -> Result<(Device, Prediction), String> {
        let card = self
            .timers
            .predictor()
            .gpus
            .find(card)
            .or(Err("their GPU has no spec sheet, which --gpus can add"))?;
        if let Some(dtype) = self
            .question
            .dtype
            .filter(|&dtype| card.check(dtype).is_err())
        {
            return Err(format!("their GPU has no {dtype}"));
        }
        if u64::from(gpus) > self.batch {
            return Err("they have more GPUs than the batch has samples".to_owned());
        }
        let (device, batch) = (
            Some(card.name.clone()),
            Some(self.batch.div_ceil(gpus.into())),
        );
        let prediction = PredictionRequest {
            device,
            batch,
            ..self.question.clone()
        }
        .answer(self.timers, None);
        Ok((card, prediction.map_err(|error| error.to_string())?))
    }

    fn pace(&self, shape: &Shape, card: &Device, prediction: &Prediction) -> Result<Pace, String> {
        let is_on_it = |trial: &&Trial| {
            let machine = trial.machine.as_ref();
            (&trial.card, trial.gpus) == (card, shape.gpus)
                && machine.is_none_or(|it| (&it.0, &it.1) == (&shape.provider, &shape.machine))
        };
        let trial = self.trials.iter().rfind(is_on_it);
        let counted = self.account.and_then(|account| {
            let growth = prediction.batch as f64 / account.samples? as f64;
            growth
                .is_finite()
                .then(|| crate::plan::scaled(account, growth).peak_bytes(|stage| stage.recomputed))
        });
        let peak_bytes = counted.unwrap_or(prediction.memory.peak_bytes);
        if trial.is_none()
            && prediction
                .memory
                .available_bytes
                .is_some_and(|room| peak_bytes > room)
        {
            return Err("the step would not fit in their GPU's memory".to_owned());
        }

        let (gpus, steps) = (f64::from(shape.gpus), self.steps as f64);
        let alone_s = prediction.run_s.unwrap_or_default();
        let pauses_s = alone_s.value - steps * prediction.step_ms.value / 1e3;
        let link = if card.name.contains("SXM") || ["B200", "B300", "GB200"].contains(&&*card.name)
        {
            NVLINK
        } else {
            PCIE
        };
        let sharing_s =
            steps * 2.0 * (gpus - 1.0) / gpus * prediction.memory.gradient_bytes as f64 / link;
        let time_s = match trial {
            Some(trial) => {
                Estimate::around(steps * trial.step_s + pauses_s, NINE_IN_TEN * RUN_TO_RUN)
            }
            None => combine(alone_s, Estimate::around(sharing_s, DOUBT.ln()), |a, b| {
                a + b
            }),
        };
        let busy = match trial.and_then(|trial| trial.busy) {
            Some(measured) => Estimate::around(measured, 0.0),
            None => {
                let idle =
                    1.0 - prediction.busy_share * alone_s.value / (alone_s.value + sharing_s);
                Estimate::around(idle, -DOUBT.ln()).map(|idle| (1.0 - idle).max(0.0))
            }
        };
        let tdp_w = card
            .tdp_w
            .ok_or_else(|| format!("{} has no tdp_w", card.name))?;
        let mut watts = Estimate::default();
        [watts.low, watts.value, watts.high] = BUSY_POWER.map(|share| {
            let modelled = gpus * tdp_w * (IDLE_POWER + (share - IDLE_POWER) * busy.value);
            trial.and_then(|trial| trial.watts).unwrap_or(modelled)
        });
        Ok(Pace {
            basis: match trial {
                Some(_) => Knowledge::Measured,
                None if prediction.is_from_a_run_there && self.question.model.is_none() => {
                    Knowledge::Scaled
                }
                None => Knowledge::Predicted,
            },
            time_s,
            busy,
            energy_j: combine(time_s, watts, |seconds, watts| seconds * watts),
            peak_bytes,
        })
    }

    pub(super) fn assumptions(&self, shapes: &[Candidate]) -> Vec<String> {
        let any = |holds: fn(&Candidate) -> bool| shapes.iter().any(holds);
        let speed = |bytes| cell::metric(Some(bytes), "B/s");
        let best = shapes.first().and_then(|it| {
            self.predictions
                .get(&(it.shape.card()?.to_owned(), it.shape.gpus))?
                .as_ref()
                .ok()
        });
        let doubts = best
            .iter()
            .flat_map(|(_, prediction)| &prediction.extrapolations);
        let assumptions = [
            any(|it| it.shape.gpus > 1).then(|| format!(
                "Several GPUs split the batch, and then sum their gradients at {} over NVLink or {} over PCIe, with no overlap. candle does not do that by itself: give --max-gpus 1 unless your program does.",
                speed(NVLINK), speed(PCIE)
            )),
            any(|it| it.shape.spot).then(|| "A spot machine is not taken away during the run.".to_owned()),
            any(|it| it.basis != Knowledge::Measured).then(|| {
                "Every host feeds its GPUs equally well. Emissions are those of the GPUs, at 80% of their TDP while busy.".to_owned()
            }),
            any(|_| true).then(|| "Start-up, disks and the network are not in the cost.".to_owned()),
        ];
        let doubts = doubts
            .filter(|_| shapes[0].basis != Knowledge::Measured)
            .map(|it| format!("For the best: {it}."));
        assumptions.into_iter().flatten().chain(doubts).collect()
    }
}

impl Trial {
    fn of(run: &StoredRun, timers: &Timers<'_>) -> Option<Self> {
        let (header, summary) = (&run.first().run, run.summary());
        let hosts = &summary.job.ranks;
        if header.device == candle_meter_analysis::CPU
            || hosts.iter().any(|rank| rank.host != hosts[0].host)
        {
            return None;
        }
        let gpus: Vec<_> = summary
            .energy
            .components
            .iter()
            .filter(|part| part.gpu.is_some())
            .collect();
        let sum = |figure: fn(&candle_meter_analysis::Component) -> Option<f64>| {
            gpus.iter()
                .map(|part| figure(part))
                .sum::<Option<f64>>()
                .filter(|_| !gpus.is_empty())
        };
        let machine = header
            .tariff
            .as_ref()
            .and_then(|tariff| Shape::parse(tariff.machine.as_ref()?, |_| true).ok());
        Some(Self {
            card: timers
                .predictor()
                .gpus
                .find(header.device_name.as_ref()?)
                .ok()?,
            gpus: header.job.ranks,
            machine: machine.map(|shape| (shape.provider, shape.machine)),
            step_s: summary.training.step_ms.mean? / 1e3,
            busy: sum(|part| part.gpu.as_ref()?.utilization_percent)
                .map(|all| all / 100.0 / gpus.len() as f64),
            watts: sum(|part| part.power_avg_w),
        })
    }
}

/// Bound by bound.
fn combine(mut a: Estimate, b: Estimate, join: fn(f64, f64) -> f64) -> Estimate {
    (a.value, a.low, a.high) = (
        join(a.value, b.value),
        join(a.low, b.low),
        join(a.high, b.high),
    );
    a
}
