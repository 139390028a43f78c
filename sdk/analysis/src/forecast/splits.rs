//! Estimates how each row's time grows with the size of a step, before steps of other sizes have shown it.

use super::measured_step::MeasuredStep;
use super::profile::Profile;
use super::scalable_step::ScalableStep;
use super::shape::Shape;
use super::step_cost::ReferenceCosts;
use crate::cost_model::{CostModel, RateFit, Rates};

impl ReferenceCosts {
    pub(super) fn new(profile: &Profile) -> Self {
        let step = ScalableStep::new(profile);
        let model = CostModel::new(&profile.spec_sheet(), profile.cpu.as_ref());
        let Shape { batch, seq } = step.shape;
        let shapes = [(batch, seq), (2.0 * batch, seq), (batch, 2.0 * seq)];
        let cost = |(batch, seq)| {
            step.cost(Shape { batch, seq }, model.backend(), |kernel| {
                model.cost(&kernel, profile.dtype)
            })
        };
        Self {
            costs: shapes.map(cost),
            sizes: step.shape.sizes(),
        }
    }

    /// Refits the device's rates to the operators' times so far. Returns the constant, the per-row and the
    /// per-pair part of each row's time, forward and backward.
    pub(super) fn splits(&self, profile: &Profile) -> Vec<[[f64; 3]; 2]> {
        let (measured, mut fit) = (
            MeasuredStep::new(profile, &self.costs[0]),
            RateFit::new(Rates::default()),
        );
        measured.teach(&mut fit);
        let rates = fit.solve();
        let times = self
            .costs
            .each_ref()
            .map(|cost| match measured.launch_factor {
                // A row that launches nothing is constant too.
                Some(_) => measured
                    .launches_s(cost)
                    .into_iter()
                    .map(|row| row.map(|seconds| seconds + f64::EPSILON))
                    .collect(),
                None => measured.scaled(cost, &rates),
            });
        let rows = profile.rows.iter().enumerate();
        rows.map(|(index, row)| {
            [0, 1].map(|direction| row.split(times.each_ref().map(|all| all[index][direction])))
        })
        .collect()
    }
}
