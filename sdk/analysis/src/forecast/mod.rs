//! Forecasts a run's duration, energy and emissions from its own records, in bounded memory and
//! constant time per step.
//!
//! The time left is the predicted time of the remaining steps (`step_predictor`), divided by how
//! many steps run at once (`concurrency`), plus the pauses expected between them (`pauses`). What a
//! run has shown is kept as a [`Profile`], which can be saved to start the next run's forecast.
//!
//! A profile also keeps a step's graphs with the times of their operators. [`ScalableStep`] gives the kernels
//! of that step in any shape, and [`MeasuredStep`] carries the measured times over to it.

mod change_detector;
mod concurrency;
mod energy;
mod graph_samples;
mod layer_index;
mod layer_profile;
mod locked_file;
mod measured_step;
mod pauses;
pub mod predictor_file;
mod profile;
mod profiles;
mod refit;
mod scalable_step;
mod shape;
mod slow_start;
mod splits;
mod step_cost;
mod step_predictor;
mod totals;

use std::sync::Arc;

use candle_meter_record::{Estimate, Finding, Forecast, Nanos, Record, Run, Step};

use self::concurrency::ConcurrencyEstimator;
use self::energy::EnergyForecast;
pub use self::measured_step::MeasuredStep;
use self::pauses::{Pauses, STALL};
use self::profile::LatestRun;
pub use self::profile::{MeanStep, Profile};
pub use self::profiles::Profiles;
pub use self::scalable_step::ScalableStep;
pub use self::shape::{Shape, Sizes};
pub use self::step_cost::StepCost;
use self::step_predictor::StepPredictor;
pub use self::step_predictor::Z_90;
use crate::memory_tracker::MemoryTracker;

/// A forecast is refreshed after a thousandth of the run so far, within this range, and whenever
/// the number of steps behind it has doubled.
const REFRESH_RANGE_S: [f64; 2] = [1.0, 30.0];
/// A shorter gap between steps is only rounding.
const MIN_PAUSE: Nanos = Nanos(10_000);
const UNNAMED_PAUSE: &str = "(between steps)";

/// Turns a run's records into forecasts of its end.
pub struct Forecaster {
    run: Run,
    /// The profiles of earlier runs, kept until the first step shows which model this is.
    earlier: Vec<Profile>,
    predictor: StepPredictor,
    concurrency: ConcurrencyEstimator,
    pauses: Pauses,
    energy: EnergyForecast,
    memory: MemoryTracker,
    has_new_account: bool,
    /// When the last training step ended.
    now: Option<Nanos>,
    steps_done: u64,
    /// The longest phase that began and ended since then.
    longest_phase: Option<(Arc<str>, Nanos)>,
    refresh_at_s: f64,
    refresh_at_steps: u64,
    tenths_done: u64,
}

/// What a record has produced.
#[derive(Default)]
pub struct ForecastUpdate {
    /// A new forecast, if one was due.
    pub forecast: Option<Forecast>,
    /// A finding, if this step confirmed that steps have become slower.
    pub slowdown: Option<Finding>,
}

impl Forecaster {
    /// `earlier` are the profiles of earlier runs. The forecast starts from the one of the same
    /// model, if there is one.
    pub fn new(run: &Run, earlier: Vec<Profile>) -> Self {
        Self {
            run: run.clone(),
            earlier,
            predictor: StepPredictor::new(run),
            concurrency: ConcurrencyEstimator::default(),
            pauses: Pauses::new(run.first_step, Vec::new()),
            energy: EnergyForecast::default(),
            memory: MemoryTracker::default(),
            has_new_account: false,
            now: None,
            steps_done: run.first_step,
            longest_phase: None,
            refresh_at_s: 0.0,
            refresh_at_steps: 0,
            tenths_done: 0,
        }
    }

    /// Takes the run's next record.
    pub fn add(&mut self, record: &Record) -> ForecastUpdate {
        self.memory.add(record);
        match record {
            Record::Layer(layer) => self.predictor.declare(layer),
            Record::Memory(_) => self.has_new_account = true,
            Record::Graph(graph) => self.predictor.add_graph(graph),
            Record::Runtime(runtime) => self.predictor.set_runtime(runtime),
            Record::Window(window) => self.energy.add(window, &self.run, self.now.is_some()),
            Record::Step(step) if step.training => return self.add_step(step),
            Record::AggregatedDetail(aggregated)
                if aggregated.group.training && !aggregated.group.warmup =>
            {
                self.predictor.add_aggregated(aggregated);
            }
            Record::Phase(phase) => {
                let start = phase.interval().start_ns;
                let is_between_steps = self.now.is_some_and(|now| start >= now);
                let longest = self.longest_phase.as_ref().map(|&(_, duration)| duration);
                if is_between_steps && Some(phase.duration_ns) > longest {
                    self.longest_phase = Some((phase.path.clone(), phase.duration_ns));
                }
            }
            Record::End(_) => {
                return ForecastUpdate {
                    forecast: self.now.map(|now| self.forecast(now)),
                    slowdown: None,
                };
            }
            _ => {}
        }
        ForecastUpdate::default()
    }

    /// The profile of this run, unless it was too short to have one.
    pub fn into_profile(mut self) -> Option<Profile> {
        self.predictor.set_memory(self.memory.account());
        let this_run = LatestRun {
            pauses: self.pauses.periodic(self.steps_done as f64),
            watts: self.energy.watts,
            total_steps: self.run.total_steps.or(Some(self.steps_done)),
            concurrency: Some(self.concurrency.mean()),
            ..LatestRun::default()
        };
        let mut profile = self.predictor.into_profile(this_run)?;
        profile.add_runs([self.run.id]);
        Some(profile)
    }

    fn add_step(&mut self, step: &Step) -> ForecastUpdate {
        if self.now.is_none() {
            let earlier = std::mem::take(&mut self.earlier);
            let latest_run = self.predictor.load_profile(step, earlier);
            self.pauses = Pauses::new(self.run.first_step, latest_run.pauses.clone());
            self.energy.watts = latest_run.watts;
            self.concurrency.inherited = latest_run.concurrency;
        }
        let (own, end) = (step.parts.total(), step.extent().end_ns);
        // Steps on several threads may overlap.
        let passed = self.now.map_or(own, |now| end - now);
        let (now, longest_phase) = (end.max(self.now.unwrap_or(end)), self.longest_phase.take());
        // After dropped steps, the gap is their time and not a pause.
        let is_next = step.index <= self.steps_done;
        if passed - own > MIN_PAUSE && is_next {
            let cause = longest_phase
                .as_ref()
                .map_or(UNNAMED_PAUSE, |(path, _)| path);
            self.pauses
                .add(cause, self.steps_done as f64, (passed - own).as_secs());
        }
        self.now = Some(now);
        self.steps_done = self.steps_done.max(step.index.saturating_add(1));
        self.concurrency
            .add(step.extent(), own.as_secs(), own.min(passed).as_secs());
        if std::mem::take(&mut self.has_new_account) {
            self.predictor.set_memory(self.memory.account());
        }
        let outcome = self.predictor.add_step(step);
        if let Some(seconds) = outcome.stall_s {
            let seconds = seconds / self.concurrency.mean();
            self.pauses.add(STALL, self.steps_done as f64, seconds);
        }

        let tenths = self.run.tenths_done(self.steps_done).unwrap_or(0);
        let is_due = now.as_secs() >= self.refresh_at_s
            || tenths > self.tenths_done
            || self.predictor.score.steps >= self.refresh_at_steps
            || outcome.has_new_speed;
        let forecast = is_due
            .then(|| self.forecast(now))
            .filter(|forecast| forecast.duration_s.is_some() || forecast.score.steps > 0);
        if forecast.is_some() {
            self.refresh_at_s = now.as_secs()
                + (now.as_secs() / 1000.0).clamp(REFRESH_RANGE_S[0], REFRESH_RANGE_S[1]);
            self.refresh_at_steps = 2 * self.predictor.score.steps + 1;
            self.tenths_done = tenths;
        }
        ForecastUpdate {
            forecast,
            slowdown: outcome.slowdown,
        }
    }

    fn forecast(&self, now: Nanos) -> Forecast {
        let (step_s, remaining_s) = (self.predictor.mean_step(1.0), self.remaining_s());
        let duration_s = remaining_s.map(|rest| rest.map(|seconds| now.as_secs() + seconds));
        let (energy_j, kg_co2e) = duration_s
            .and_then(|duration_s| self.energy.final_totals(duration_s, &self.run))
            .unzip();
        Forecast {
            at_ns: now,
            steps_done: self.steps_done,
            step_s: step_s.filter(|step_s| step_s.high.is_finite()),
            duration_s,
            energy_j,
            kg_co2e,
            score: self.predictor.score,
        }
    }

    fn remaining_s(&self) -> Option<Estimate> {
        let (done, total) = (self.steps_done as f64, self.run.total_steps? as f64);
        let steps = Some(total - done).filter(|&steps| steps >= 0.0)?;
        let step_s = self.predictor.mean_step(steps)?;
        let mut rest = step_s.map(|seconds| steps * seconds / self.concurrency.mean());
        let [low, expected, high] = self.pauses.remaining_seconds(done, total);
        (rest.low, rest.value, rest.high) =
            (rest.low + low, rest.value + expected, rest.high + high);
        Some(rest).filter(|rest| rest.high.is_finite())
    }
}

#[cfg(test)]
mod tests;
