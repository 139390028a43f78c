//! The energy of a single step, and its division among the step's layers or timeline segments.

use candle_meter_record::{Basis, Part, Segment};

use super::shares::{self, SensorPower};
use crate::LayerSummary;

/// The mean power of each sensor during one step. A sensor without readings is left out.
pub(crate) struct StepPower<'a> {
    pub(super) sensor_powers: Vec<SensorPower<'a>>,
    pub(super) seconds: f64,
    pub(super) basis: Basis,
}

impl StepPower<'_> {
    pub(crate) fn energy(&self) -> Option<(f64, Basis)> {
        let watts = self.sensor_powers.iter().map(|sensor| sensor.mean_w);
        Some((watts.reduce(|a, b| a + b)? * self.seconds, self.basis))
    }

    pub(crate) fn is_calibrated(&self, kind: &str) -> bool {
        self.sensor_powers
            .iter()
            .any(|sensor| sensor.calibrated_w.contains_key(kind))
    }

    /// Gives the step's rows their energy, and adds the idle row.
    pub(crate) fn share_among(&self, rows: &mut Vec<LayerSummary>) {
        if !self.sensor_powers.is_empty() {
            shares::add_idle_row(rows);
            shares::apportion(rows, &self.sensor_powers, self.seconds);
        }
    }

    /// The joules of each segment, by the same rule as for rows. `kind` gives the calibrated kind
    /// of layer that applies to a segment.
    pub(crate) fn share_over<'k>(
        &self,
        timeline: &[Segment],
        kind: impl Fn(&Segment) -> Option<&'k str>,
    ) -> Option<Vec<f64>> {
        self.sensor_powers.first()?;
        let part_of_step = |segment: &Segment| match segment.part {
            Part::Away => 0.0,
            _ => segment.duration_ns.as_secs() / self.seconds,
        };
        let times: Vec<_> = timeline.iter().map(part_of_step).collect();
        let mut joules = vec![0.0; timeline.len()];
        for sensor in &self.sensor_powers {
            let known_w = |segment: &Segment| match segment.part {
                Part::Data => sensor.idle_w.filter(|_| sensor.idles_during_data),
                _ => sensor.calibrated_w.get(kind(segment)?).copied(),
            };
            let known_w: Vec<_> = timeline.iter().map(known_w).collect();
            let shares = sensor.shares(&times, &known_w);
            for (joules, share) in joules.iter_mut().zip(shares) {
                *joules += share * sensor.mean_w * self.seconds;
            }
        }
        Some(joules)
    }
}
