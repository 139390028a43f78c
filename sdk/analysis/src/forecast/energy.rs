//! Forecasts a run's final energy and emissions from its recent power.

use std::time::Duration;

use candle_meter_record::{Estimate, JOULES_PER_KWH, Run, Window};

/// The mean power is based on about this last share of the training so far.
const HISTORY_SHARE: f64 = 0.2;
/// How far the future mean power may be from the recent one, in the log. This is an assumption.
const POWER_SPREAD: f64 = 0.05;
/// How many times the hourly intensity is sampled over the rest of the run.
const LOOKUPS: u32 = 48;

#[derive(Default)]
pub(super) struct EnergyForecast {
    joules: f64,
    grams: f64,
    read_until_s: f64,
    training_s: f64,
    pub(super) watts: Option<f64>,
}

impl EnergyForecast {
    pub(super) fn add(&mut self, window: &Window, run: &Run, is_training: bool) {
        let seconds = window.duration().as_secs();
        self.read_until_s = window.start_ns.as_secs() + seconds;
        let readings = window.readings.iter().flatten();
        let joules = readings.map(|reading| reading.joules);
        let (Some(joules), Some(grid)) = (joules.reduce(|a, b| a + b), &run.grid) else {
            return;
        };
        self.joules += joules;
        let hourly = run.hourly_intensity(window);
        let g_per_kwh = hourly.unwrap_or(grid.intensity.g_per_kwh);
        self.grams += joules / JOULES_PER_KWH * grid.pue * g_per_kwh;
        if is_training && seconds > 0.0 {
            self.training_s += seconds;
            let gain = (seconds / (HISTORY_SHARE * self.training_s)).min(1.0);
            let watts = self.watts.get_or_insert_default();
            *watts += gain * (joules / seconds - *watts);
        }
    }

    /// The run's final joules and kilograms of CO2e, if it lasts `duration_s`.
    pub(super) fn final_totals(
        &self,
        duration_s: Estimate,
        run: &Run,
    ) -> Option<(Estimate, Estimate)> {
        let (watts, grid) = (self.watts?, run.grid.as_ref()?);
        let rest_s = duration_s.map(|seconds| (seconds - self.read_until_s).max(0.0));
        let mut rest_j = rest_s.map(|seconds| watts * seconds);
        rest_j.low /= POWER_SPREAD.exp();
        rest_j.high *= POWER_SPREAD.exp();

        let hourly = |lookup: u32| {
            let ahead_s = rest_s.value * (f64::from(lookup) + 0.5) / f64::from(LOOKUPS);
            let elapsed = Duration::try_from_secs_f64(self.read_until_s + ahead_s).ok()?;
            let time = run.started.checked_add(elapsed).ok()?;
            grid.intensity.hourly.as_ref()?.at(time)
        };
        let intensities =
            (0..LOOKUPS).map(|lookup| hourly(lookup).unwrap_or(grid.intensity.g_per_kwh));
        let grams_per_joule =
            intensities.sum::<f64>() / f64::from(LOOKUPS) * grid.pue / JOULES_PER_KWH;
        Some((
            rest_j.map(|joules| self.joules + joules),
            rest_j.map(|joules| (self.grams + joules * grams_per_joule) / 1e3),
        ))
    }
}
