//! Learns from a run's own records, in bounded memory and a constant time for each step.

mod learner;
mod level;
mod locked_file;
mod overlap;
mod pauses;
pub mod predictor_file;
mod profile;
mod profiles;
mod roster;
mod shape;
mod start;
mod supply;
mod work;

use std::sync::Arc;

use candle_meter_record::{Estimate, Finding, Forecast, Nanos, Record, Run, Step};

use self::learner::Learner;
pub use self::learner::NINE_IN_TEN;
use self::overlap::Overlap;
use self::pauses::{Pauses, STALL};
pub use self::profile::Profile;
use self::profile::Usual;
pub use self::profiles::Profiles;
pub use self::shape::{Shape, Sizes};
use self::supply::EnergyForecast;
pub use self::work::{KERNELS_PER_NODE, PARAMETER_PASSES, PASSES, Work};

/// A forecast is renewed after a thousandth of the run so far, but within these, and whenever the
/// steps behind it have doubled.
const RENEWAL_S: [f64; 2] = [1.0, 30.0];
/// A shorter gap between steps is only rounding.
const LEAST_PAUSE: Nanos = Nanos(10_000);
const UNNAMED_PAUSE: &str = "(between steps)";

/// Turns a run's records into forecasts of its end.
pub struct Forecaster {
    run: Run,
    /// Until the first step shows which model this is.
    earlier: Vec<Profile>,
    learner: Learner,
    overlap: Overlap,
    pauses: Pauses,
    supply: EnergyForecast,
    /// When the last training step ended.
    now: Option<Nanos>,
    steps_done: u64,
    /// The longest phase that began and ended since then.
    interlude: Option<(Arc<str>, Nanos)>,
    renewal_s: f64,
    renewal_steps: u64,
    tenths_done: u64,
}

/// What a record has led to.
#[derive(Default)]
#[allow(missing_docs, reason = "the names say it")]
pub struct ForecastUpdate {
    pub forecast: Option<Forecast>,
    pub slowdown: Option<Finding>,
}

impl Forecaster {
    /// `earlier` is what other runs have shown. It goes on from the one of the same model.
    pub fn new(run: &Run, earlier: Vec<Profile>) -> Self {
        Self {
            run: run.clone(),
            earlier,
            learner: Learner::new(Profile::identity_of(run), Profile::card_of(run)),
            overlap: Overlap::default(),
            pauses: Pauses::new(run.first_step, Vec::new()),
            supply: EnergyForecast::default(),
            now: None,
            steps_done: run.first_step,
            interlude: None,
            renewal_s: 0.0,
            renewal_steps: 0,
            tenths_done: 0,
        }
    }

    /// Takes the run's next record.
    pub fn take(&mut self, record: &Record) -> ForecastUpdate {
        match record {
            Record::Layer(layer) => self.learner.declare(layer),
            Record::Window(window) => self.supply.add(window, &self.run, self.now.is_some()),
            Record::Step(step) if step.training => return self.take_step(step),
            Record::AggregatedDetail(folded) if folded.sort.training && !folded.sort.warmup => {
                self.learner.take_folded(folded);
            }
            Record::Phase(stay) => {
                let is_between_steps = self.now.is_some_and(|now| stay.interval().start_ns >= now);
                if is_between_steps
                    && self
                        .interlude
                        .as_ref()
                        .is_none_or(|(_, longest)| stay.duration_ns > *longest)
                {
                    self.interlude = Some((stay.path.clone(), stay.duration_ns));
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

    /// What this run has shown, unless it was too short to show anything.
    pub fn into_profile(self) -> Option<Profile> {
        let habits = self.pauses.habits(self.steps_done as f64);
        let total_steps = self.run.total_steps.or(Some(self.steps_done));
        let usual = Usual {
            habits,
            watts: self.supply.watts,
            total_steps,
            concurrency: Some(self.overlap.concurrency()),
            ..Usual::default()
        };
        let mut profile = self.learner.into_profile(usual)?;
        profile.add_runs([self.run.id]);
        Some(profile)
    }

    fn take_step(&mut self, step: &Step) -> ForecastUpdate {
        if self.now.is_none() {
            let usual = self
                .learner
                .recognise(step, std::mem::take(&mut self.earlier));
            (self.pauses, self.supply.watts) = (
                Pauses::new(self.run.first_step, usual.habits.clone()),
                usual.watts,
            );
            self.overlap.inherited = usual.concurrency;
        }
        let (own, end) = (step.parts.total(), step.extent().end_ns);
        // Steps on several threads may overlap.
        let passed = self.now.map_or(own, |now| end - now);
        let (now, interlude) = (end.max(self.now.unwrap_or(end)), self.interlude.take());
        // Steps that were dropped took that time too.
        let is_next = step.index <= self.steps_done;
        if passed - own > LEAST_PAUSE && is_next {
            let cause = interlude.as_ref().map_or(UNNAMED_PAUSE, |(path, _)| path);
            self.pauses
                .add(cause, self.steps_done as f64, (passed - own).as_secs());
        }
        (self.now, self.steps_done) =
            (Some(now), self.steps_done.max(step.index.saturating_add(1)));
        self.overlap
            .add(step.extent(), own.as_secs(), own.min(passed).as_secs());
        let lesson = self.learner.take(step);
        if let Some(seconds) = lesson.stall_s {
            let seconds = seconds / self.overlap.concurrency();
            self.pauses.add(STALL, self.steps_done as f64, seconds);
        }

        let tenths = self.run.tenths_done(self.steps_done).unwrap_or(0);
        let is_due = now.as_secs() >= self.renewal_s
            || tenths > self.tenths_done
            || self.learner.score.steps >= self.renewal_steps
            || lesson.has_new_pace;
        let forecast = is_due
            .then(|| self.forecast(now))
            .filter(|it| it.duration_s.is_some() || it.score.steps > 0);
        if forecast.is_some() {
            self.renewal_s =
                now.as_secs() + (now.as_secs() / 1000.0).clamp(RENEWAL_S[0], RENEWAL_S[1]);
            self.renewal_steps = 2 * self.learner.score.steps + 1;
            self.tenths_done = tenths;
        }
        ForecastUpdate {
            forecast,
            slowdown: lesson.slowdown,
        }
    }

    fn forecast(&self, now: Nanos) -> Forecast {
        let duration_s = self
            .remaining_s()
            .map(|rest| rest.map(|seconds| now.as_secs() + seconds));
        let (energy_j, kg_co2e) = duration_s
            .and_then(|duration_s| self.supply.at_the_end(duration_s, &self.run))
            .unzip();
        Forecast {
            at_ns: now,
            steps_done: self.steps_done,
            step_s: self.learner.mean_step(1.0).filter(|it| it.high.is_finite()),
            duration_s,
            energy_j,
            kg_co2e,
            score: self.learner.score,
        }
    }

    fn remaining_s(&self) -> Option<Estimate> {
        let (done, total) = (self.steps_done as f64, self.run.total_steps? as f64);
        let steps = Some(total - done).filter(|&steps| steps >= 0.0)?;
        let mut rest = self
            .learner
            .mean_step(steps)?
            .map(|seconds| steps * seconds / self.overlap.concurrency());
        let [least, likeliest, most] = self.pauses.to_come(done, total);
        (rest.low, rest.value, rest.high) =
            (rest.low + least, rest.value + likeliest, rest.high + most);
        Some(rest).filter(|rest| rest.high.is_finite())
    }
}

#[cfg(test)]
mod tests;
