//! The energy of a single step.

use candle_meter_record::{Basis, Part, Segment};

use super::shares::{self, Load};
use crate::LayerSummary;

/// What each sensor drew during one step. It has no load if none was read.
pub(crate) struct StepPower<'a> {
    pub(super) loads: Vec<Load<'a>>,
    pub(super) seconds: f64,
    pub(super) basis: Basis,
}

impl StepPower<'_> {
    pub(crate) fn energy(&self) -> Option<(f64, Basis)> {
        let watts = self
            .loads
            .iter()
            .map(|load| load.mean_w)
            .reduce(|a, b| a + b)?;
        Some((watts * self.seconds, self.basis))
    }

    pub(crate) fn is_calibrated(&self, kind: &str) -> bool {
        self.loads
            .iter()
            .any(|load| load.calibrated_w.contains_key(kind))
    }

    /// Gives the step's rows their energy, and adds the idle row.
    pub(crate) fn share_among(&self, rows: &mut Vec<LayerSummary>) {
        if !self.loads.is_empty() {
            shares::add_idle_row(rows);
            shares::apportion(rows, &self.loads, self.seconds);
        }
    }

    /// The joules of each stretch, by the same rule. `kind` gives the calibration that holds for it.
    pub(crate) fn share_over<'k>(
        &self,
        timeline: &[Segment],
        kind: impl Fn(&Segment) -> Option<&'k str>,
    ) -> Option<Vec<f64>> {
        self.loads.first()?;
        let part_of_step = |stretch: &Segment| match stretch.part {
            Part::Away => 0.0,
            _ => stretch.duration_ns.as_secs() / self.seconds,
        };
        let times: Vec<_> = timeline.iter().map(part_of_step).collect();
        let mut joules = vec![0.0; timeline.len()];
        for load in &self.loads {
            let known_w = |stretch: &Segment| match stretch.part {
                Part::Data => load.idle_w.filter(|_| load.idles_during_data),
                _ => load.calibrated_w.get(kind(stretch)?).copied(),
            };
            let shares = load.shares(&times, &timeline.iter().map(known_w).collect::<Vec<_>>());
            for (joules, share) in joules.iter_mut().zip(shares) {
                *joules += share * load.mean_w * self.seconds;
            }
        }
        Some(joules)
    }
}
