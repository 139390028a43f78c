//! What was predicted during a run, against what then happened.

use candle_meter_record::{Estimate, Forecast, Nanos, Run};
use serde::Serialize;

/// The predictions of a run. Every figure in it is predicted, or is the error of one that was.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ForecastSummary {
    /// While the run has steps to go: the time that they take,
    pub remaining_s: Option<Estimate>,
    /// its energy at the end,
    pub final_energy_j: Option<Estimate>,
    /// and its emissions.
    pub final_kg_co2e: Option<Estimate>,
    /// The steps that were predicted before they were learnt from.
    pub scored_steps: u64,
    /// Their mean absolute error.
    pub step_error_percent: Option<f64>,
    /// How many of them were in their 90% intervals.
    pub step_coverage_percent: Option<f64>,
    /// The first forecast in each tenth of the run.
    pub checks: Vec<ForecastCheck>,
}

/// One forecast of the whole run. The errors are known once the run has done all its steps.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ForecastCheck {
    /// The steps that were done when it was made.
    pub steps_done: u64,
    /// The run's length.
    pub duration_s: Estimate,
    /// Above 0 if that was too much.
    pub duration_error_percent: Option<f64>,
    /// The run's energy.
    pub energy_j: Option<Estimate>,
    /// Above 0 if that was too much.
    pub energy_error_percent: Option<f64>,
}

#[derive(Default)]
pub(crate) struct Forecasts {
    latest: Forecast,
    by_tenth: [Option<Forecast>; 10],
}

impl Forecasts {
    pub(crate) fn add(&mut self, forecast: &Forecast, run: &Run) {
        self.latest = *forecast;
        let tenth = run
            .tenths_done(forecast.steps_done)
            .filter(|_| forecast.duration_s.is_some());
        if let Some(first) = tenth.and_then(|tenth| self.by_tenth.get_mut(tenth as usize)) {
            first.get_or_insert(*forecast);
        }
    }

    /// The remaining time, and the final energy and emissions, as they stand at `now`.
    pub(crate) fn outlook(&self, now: Nanos) -> [Option<Estimate>; 3] {
        let latest = &self.latest;
        [
            latest.remaining_s(now.max(latest.at_ns)),
            latest.energy_j,
            latest.kg_co2e,
        ]
    }

    pub(crate) fn summary(
        &self,
        run: &Run,
        duration: Nanos,
        has_ended: bool,
        energy_j: Option<f64>,
    ) -> ForecastSummary {
        let (score, is_done) = (
            self.latest.score,
            run.total_steps == Some(self.latest.steps_done),
        );
        let error = |predicted: Option<Estimate>, truth: Option<f64>| {
            Some(100.0 * (predicted?.value / truth? - 1.0))
                .filter(|error| has_ended && is_done && error.is_finite())
        };
        let check = |forecast: &Forecast| {
            Some(ForecastCheck {
                steps_done: forecast.steps_done,
                duration_s: forecast.duration_s?,
                duration_error_percent: error(forecast.duration_s, Some(duration.as_secs())),
                energy_j: forecast.energy_j,
                energy_error_percent: error(forecast.energy_j, energy_j),
            })
        };
        let [remaining_s, final_energy_j, final_kg_co2e] = self
            .outlook(duration)
            .map(|figure| figure.filter(|_| !is_done));
        ForecastSummary {
            remaining_s,
            final_energy_j,
            final_kg_co2e,
            scored_steps: score.steps,
            step_error_percent: score.mean_error().map(|error| 100.0 * error),
            step_coverage_percent: (score.steps > 0)
                .then(|| 100.0 * score.covered as f64 / score.steps as f64),
            checks: self.by_tenth.iter().flatten().filter_map(check).collect(),
        }
    }
}
