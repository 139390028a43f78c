//! What one trial of a sweep has shown.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use candle_meter_analysis::{PhaseSummary, Summarizer, Summary};
use candle_meter_energy::{Event, Sampler, SensorChoice};
use candle_meter_record::{Basis, Record, Sink};
use quanta::Instant;
use serde::{Deserialize, Serialize};

use crate::Error;

const POLL: Duration = Duration::from_millis(20);
pub(super) const RESTS: [&str; 2] = ["idle_pre", "idle_post"];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Measurement {
    /// The run, less the phases that its meter added.
    pub(super) whole: Figures,
    pub(super) phases: Vec<(String, Figures)>,
    pub(super) basis: Basis,
    /// The work that it did.
    pub(super) samples: Option<u64>,
    pub(super) tokens: Option<u64>,
    pub(super) gpu_peak_w: Option<f64>,
    /// Whether the driver said that the power limit held the clocks down.
    pub(super) was_capped: bool,
    /// What the sensors that measure read in the rest before it.
    pub(super) idle_w: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Figures {
    pub(super) duration_s: f64,
    pub(super) energy_j: Option<f64>,
    pub(super) power_avg_w: Option<f64>,
    pub(super) power_peak_w: Option<f64>,
    pub(super) samples_per_s: Option<f64>,
    pub(super) tokens_per_s: Option<f64>,
    pub(super) kg_co2e: Option<f64>,
    pub(super) too_short: bool,
}

impl Figures {
    pub(super) fn named(&self) -> [(&'static str, Option<f64>); 7] {
        [
            ("duration_s", Some(self.duration_s)),
            ("energy_j", self.energy_j),
            ("power_avg_w", self.power_avg_w),
            ("power_peak_w", self.power_peak_w),
            ("samples_per_s", self.samples_per_s),
            ("tokens_per_s", self.tokens_per_s),
            ("kg_co2e", self.kg_co2e),
        ]
    }

    fn of_run(run: &Summary) -> Self {
        Self {
            duration_s: run.duration_s,
            energy_j: run.energy.total_j,
            power_avg_w: run.energy.power_avg_w,
            power_peak_w: run.energy.power_peak_w,
            samples_per_s: run.training.samples_per_s,
            tokens_per_s: run.training.tokens_per_s,
            kg_co2e: run.emissions.kg_co2e,
            too_short: run.energy.too_short,
        }
    }
}

impl Measurement {
    /// With `needs_gpu`, a run that trained on another card than the measured one is refused.
    pub(super) fn read(runs: &Path, needs_gpu: bool) -> Result<Self, Error> {
        let run = crate::trial::only_run(runs)?.summary();
        if let Some(finding) = run.finding("no-gpu-energy").filter(|_| needs_gpu) {
            return Err(Error::NothingToJudge(
                finding.message.trim_end_matches('.').to_owned(),
            ));
        }
        let total_j = run
            .energy
            .total_j
            .ok_or(Error::NothingToJudge("the run has no energy".into()))?;
        let kg = |joules: f64| run.emissions.kg_co2e.map(|kg| kg * joules / total_j);
        let of_phase = |phase: &PhaseSummary| Figures {
            duration_s: phase.duration_s,
            energy_j: phase.usage.energy_j,
            power_avg_w: phase.usage.power_avg_w,
            power_peak_w: phase.usage.power_peak_w,
            samples_per_s: phase.steps.samples_per_s,
            tokens_per_s: phase.steps.tokens_per_s,
            kg_co2e: phase.usage.energy_j.and_then(kg),
            too_short: phase.usage.too_short,
        };
        let is_the_meters = |it: &&PhaseSummary| {
            (it.path == "idle" && run.energy.idle_w.is_some()) || it.path.starts_with("calibrate ")
        };
        let added = || run.phases.iter().filter(is_the_meters);
        let duration_s = run.duration_s - added().map(|it| it.duration_s).sum::<f64>();
        let energy_j = total_j - added().filter_map(|it| it.usage.energy_j).sum::<f64>();

        let served = run
            .inference
            .as_ref()
            .map(|it| (it.batch.saturating_mul(it.requests as u64), it.new_tokens));
        let gpus = || run.energy.components.iter().filter(|it| it.gpu.is_some());
        let throttles = gpus().filter_map(|it| it.gpu.as_ref()?.throttled_s.as_ref());
        Ok(Self {
            whole: Figures {
                duration_s,
                energy_j: Some(energy_j),
                power_avg_w: Some(energy_j / duration_s),
                kg_co2e: kg(energy_j),
                ..Figures::of_run(&run)
            },
            phases: run
                .phases
                .iter()
                .map(|it| (it.path.clone(), of_phase(it)))
                .collect(),
            basis: run
                .energy
                .components
                .iter()
                .map(|it| it.basis)
                .min()
                .unwrap_or_default(),
            samples: served.map(|(samples, _)| samples).or(run.training.samples),
            tokens: served.map_or(run.training.tokens, |(samples, each)| {
                Some(samples.saturating_mul(each?))
            }),
            gpu_peak_w: gpus().filter_map(|it| it.power_peak_w).reduce(f64::max),
            was_capped: throttles
                .into_iter()
                .any(|causes| causes.contains_key("power-cap")),
            idle_w: None,
        })
    }

    pub(super) fn add_rests(&mut self, before: Option<Summary>, after: Option<Summary>) {
        let components = before.iter().flat_map(|rest| &rest.energy.components);
        let measured = components.filter(|it| it.basis != Basis::Modelled);
        self.idle_w = measured
            .filter_map(|it| it.power_avg_w)
            .reduce(|a, b| a + b);
        let [before, after] = [(RESTS[0], before), (RESTS[1], after)]
            .map(|(name, rest)| Some((name.to_owned(), Figures::of_run(&rest?))));
        self.phases.splice(..0, before);
        self.phases.extend(after);
    }
}

/// Reads the sensors while nothing runs, unless `time` is zero.
pub(super) fn rest(
    sensors: &SensorChoice,
    time: Duration,
    interrupted: &AtomicBool,
) -> Result<Option<Summary>, Error> {
    if time.is_zero() {
        return Ok(None);
    }
    let (start, mut summarizer) = (Instant::now(), Summarizer::default());
    let sampler = Sampler::start(sensors.clone(), start)?;
    let mut take = |event| match event {
        Event::Sensor(sensor) => summarizer.record(&Record::Sensor(sensor)),
        Event::Window(window) => summarizer.record(&Record::Window(window)),
        Event::Notice(_) => {}
    };
    while start.elapsed() < time {
        if interrupted.load(Ordering::Relaxed) {
            return Err(Error::Interrupted);
        }
        sampler.events().for_each(&mut take);
        std::thread::sleep(POLL);
    }
    sampler.stop().into_iter().for_each(take);
    Ok(Some(summarizer.summary()))
}
