//! What one trial of a sweep measured: its run's time and energy, and the idle machine before and
//! after it. This is the trial's `measurement.json`.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use candle_meter_analysis::{PhaseSummary, Summarizer, Summary};
use candle_meter_energy::{Sampler, SamplerEvent, SensorChoice};
use candle_meter_record::{Basis, FindingCode, Record, RecordSink};
use quanta::Instant;
use serde::{Deserialize, Serialize};

use super::training::Training;
use crate::Error;
use crate::trial::open_single_run;

const POLL: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Measurement {
    /// The whole run, without the idle and calibration phases that its meter added.
    pub(super) whole: Metrics,
    pub(super) phases: Vec<(String, Metrics)>,
    /// How the energy of the best sensor is known.
    pub(super) basis: Basis,
    pub(super) samples: Option<u64>,
    pub(super) tokens: Option<u64>,
    pub(super) gpu_peak_w: Option<f64>,
    /// Whether the driver reported that the power limit throttled the clocks.
    pub(super) was_capped: bool,
    /// The measured idle power before the trial.
    pub(super) idle_w: Option<f64>,
    #[serde(skip)]
    pub(super) training: Training,
}

/// The metrics of a run, or of one phase.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Metrics {
    pub(super) duration_s: f64,
    pub(super) energy_j: Option<f64>,
    pub(super) power_avg_w: Option<f64>,
    pub(super) power_peak_w: Option<f64>,
    pub(super) samples_per_s: Option<f64>,
    pub(super) tokens_per_s: Option<f64>,
    pub(super) kg_co2e: Option<f64>,
    /// Whether it was too short for the sensors to measure.
    pub(super) too_short: bool,
}

type Getter = fn(&Metrics) -> Option<f64>;

impl Metrics {
    /// Each metric, with its name in the results.
    pub(super) const FIELDS: [(&'static str, Getter); 7] = [
        ("duration_s", |metrics| Some(metrics.duration_s)),
        ("energy_j", |metrics| metrics.energy_j),
        ("power_avg_w", |metrics| metrics.power_avg_w),
        ("power_peak_w", |metrics| metrics.power_peak_w),
        ("samples_per_s", |metrics| metrics.samples_per_s),
        ("tokens_per_s", |metrics| metrics.tokens_per_s),
        ("kg_co2e", |metrics| metrics.kg_co2e),
    ];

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
    /// Reads the run in `runs`. With `needs_gpu`, it fails if the run did not train on the
    /// measured GPU.
    pub(super) fn read(runs: &Path, needs_gpu: bool) -> Result<Self, Error> {
        let run = open_single_run(runs)?.summary();
        if let Some(finding) = run.finding(FindingCode::NoGpuEnergy).filter(|_| needs_gpu) {
            return Err(Error::unusable_run(finding.message.trim_end_matches('.')));
        }
        let components = || run.energy.components.iter();
        let utilization = components()
            .filter_map(|component| component.gpu.as_ref()?.utilization_percent)
            .reduce(f64::max);
        // The device alone proves nothing: it is also `cpu` if the program did not name one.
        if needs_gpu && run.device == "cpu" && utilization == Some(0.0) {
            let problem = "the run trains on the CPU, and left the sweep's GPU idle";
            return Err(Error::unusable_run(problem));
        }
        let Some(total_j) = run.energy.total_j else {
            return Err(Error::unusable_run("the run recorded no energy"));
        };
        let kg_co2e = |joules: f64| run.emissions.kg_co2e.map(|kg| kg * joules / total_j);
        let named_metrics = |phase: &PhaseSummary| {
            let metrics = Metrics {
                duration_s: phase.duration_s,
                energy_j: phase.usage.energy_j,
                power_avg_w: phase.usage.power_avg_w,
                power_peak_w: phase.usage.power_peak_w,
                samples_per_s: phase.steps.samples_per_s,
                tokens_per_s: phase.steps.tokens_per_s,
                kg_co2e: phase.usage.energy_j.and_then(kg_co2e),
                too_short: phase.usage.too_short,
            };
            (phase.path.clone(), metrics)
        };

        let (mut added_s, mut added_j) = (0.0, 0.0);
        for phase in &run.phases {
            let is_idle_baseline = phase.path == "idle" && run.energy.idle_w.is_some();
            if is_idle_baseline || phase.path.starts_with("calibrate ") {
                added_s += phase.duration_s;
                added_j += phase.usage.energy_j.unwrap_or(0.0);
            }
        }
        let (duration_s, energy_j) = (run.duration_s - added_s, total_j - added_j);

        let (mut samples, mut tokens) = (run.training.samples, run.training.tokens);
        if let Some(inference) = &run.inference {
            let served = inference.batch.saturating_mul(inference.requests as u64);
            samples = Some(served);
            tokens = inference.new_tokens.map(|each| served.saturating_mul(each));
        }
        let gpus = components().filter(|component| component.gpu.is_some());
        let mut throttles = components().filter_map(|gpu| gpu.gpu.as_ref()?.throttled_s.as_ref());
        let basis = components().map(|component| component.basis).min();
        Ok(Self {
            whole: Metrics {
                duration_s,
                energy_j: Some(energy_j),
                power_avg_w: Some(energy_j / duration_s),
                kg_co2e: kg_co2e(energy_j),
                ..Metrics::of_run(&run)
            },
            phases: run.phases.iter().map(named_metrics).collect(),
            basis: basis.unwrap_or_default(),
            samples,
            tokens,
            gpu_peak_w: gpus.filter_map(|gpu| gpu.power_peak_w).reduce(f64::max),
            was_capped: throttles.any(|causes| causes.contains_key("power-cap")),
            idle_w: None,
            training: Training::default(),
        })
    }

    /// Adds the idle periods around the trial, as its first and last phases.
    pub(super) fn add_idle(&mut self, before: Option<Summary>, after: Option<Summary>) {
        let components = before.iter().flat_map(|idle| &idle.energy.components);
        self.idle_w = components
            .filter(|component| component.basis != Basis::Modelled)
            .filter_map(|component| component.power_avg_w)
            .reduce(|a, b| a + b);
        let [before, after] = [("idle_pre", before), ("idle_post", after)]
            .map(|(name, idle)| Some((name.to_owned(), Metrics::of_run(&idle?))));
        self.phases.splice(..0, before);
        self.phases.extend(after);
    }
}

/// Reads the sensors for `time` while nothing runs. Returns `None` if `time` is zero.
pub(super) fn measure_idle(
    sensors: &SensorChoice,
    time: Duration,
    interrupted: &AtomicBool,
) -> Result<Option<Summary>, Error> {
    if time.is_zero() {
        return Ok(None);
    }
    let (start, mut summarizer) = (Instant::now(), Summarizer::default());
    let sampler = Sampler::start(sensors.clone(), start)?;
    let mut record = |event| match event {
        SamplerEvent::Sensor(sensor) => summarizer.record(&Record::Sensor(sensor)),
        SamplerEvent::Window(window) => summarizer.record(&Record::Window(window)),
        SamplerEvent::SensorWarning(_) => {}
    };
    while start.elapsed() < time {
        if interrupted.load(Ordering::Relaxed) {
            return Err(Error::Interrupted);
        }
        sampler.events().for_each(&mut record);
        std::thread::sleep(POLL);
    }
    sampler.stop().into_iter().for_each(record);
    Ok(Some(summarizer.summary()))
}
