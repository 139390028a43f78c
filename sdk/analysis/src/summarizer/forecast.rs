//! Collects the forecasts made during a run, and compares them with what then happened.

use candle_meter_record::{Estimate, Forecast, Nanos, Run};

use crate::{ForecastCheck, ForecastSummary};

/// The latest forecast, and the first one in each tenth of the run.
#[derive(Default)]
pub(super) struct ForecastLog {
    latest: Forecast,
    by_tenth: [Option<Forecast>; 10],
}

impl ForecastLog {
    pub(super) fn add(&mut self, forecast: &Forecast, run: &Run) {
        self.latest = *forecast;
        let tenth = run
            .tenths_done(forecast.steps_done)
            .filter(|_| forecast.duration_s.is_some());
        if let Some(first) = tenth.and_then(|tenth| self.by_tenth.get_mut(tenth as usize)) {
            first.get_or_insert(*forecast);
        }
    }

    /// The remaining time, and the final energy and emissions, as they stand at `now`.
    pub(super) fn predictions_at(&self, now: Nanos) -> [Option<Estimate>; 3] {
        let latest = &self.latest;
        [
            latest.remaining_s(now.max(latest.at_ns)),
            latest.energy_j,
            latest.kg_co2e,
        ]
    }

    pub(super) fn summary(
        &self,
        run: &Run,
        duration: Nanos,
        has_ended: bool,
        energy_j: Option<f64>,
    ) -> ForecastSummary {
        let score = self.latest.score;
        let is_done = run.total_steps == Some(self.latest.steps_done);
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
            .predictions_at(duration)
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
