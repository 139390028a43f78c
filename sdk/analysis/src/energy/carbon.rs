//! Converts a run's energy to emissions, with the carbon intensity at the time of each window.

use candle_meter_record::{JOULES_PER_KWH, Run, Window};

use crate::Emissions;

/// A run's energy so far, split by the intensity that applies to it.
#[derive(Default)]
pub(super) struct EmissionsTracker {
    /// The energy that the user's hourly intensities cover.
    hourly_kwh: f64,
    hourly_grams: f64,
    /// The remaining energy, which gets the yearly intensity.
    yearly_kwh: f64,
}

impl EmissionsTracker {
    pub(super) fn add(&mut self, joules: f64, window: &Window, run: &Run) {
        let kwh = joules / JOULES_PER_KWH;
        match run.hourly_intensity(window) {
            Some(g_per_kwh) => {
                self.hourly_kwh += kwh;
                self.hourly_grams += kwh * g_per_kwh;
            }
            None => self.yearly_kwh += kwh,
        }
    }

    pub(super) fn kg_co2e(&self, run: &Run) -> Option<f64> {
        let grid = run.grid.as_ref()?;
        Some(grid.pue * (self.hourly_grams + self.yearly_kwh * grid.intensity.g_per_kwh) / 1e3)
    }

    /// The emissions section of the summary, without `kg_co2e`.
    pub(super) fn factors(&self, run: &Run) -> Emissions {
        let Some(grid) = &run.grid else {
            return Emissions::default();
        };
        let intensity = &grid.intensity;
        let yearly = Emissions {
            kg_co2e: None,
            pue: Some(grid.pue),
            g_per_kwh: Some(intensity.g_per_kwh),
            source: Some(intensity.source.clone()),
            year: intensity.year,
            place: intensity.place.clone(),
            assumed: intensity.assumed,
        };
        let Some(hourly) = intensity.hourly.as_ref().filter(|_| self.hourly_kwh > 0.0) else {
            return yearly;
        };
        let kwh = self.hourly_kwh + self.yearly_kwh;
        let g_per_kwh = Some((self.hourly_grams + self.yearly_kwh * intensity.g_per_kwh) / kwh);
        if self.yearly_kwh == 0.0 {
            return Emissions {
                g_per_kwh,
                source: Some(hourly.source.clone()),
                year: None,
                assumed: false,
                ..yearly
            };
        }
        let source = format!(
            "{}, and for the {:.1}% of the energy that it does not cover, {}",
            hourly.source,
            100.0 * self.yearly_kwh / kwh,
            intensity.source
        );
        Emissions {
            g_per_kwh,
            source: Some(source),
            ..yearly
        }
    }
}
