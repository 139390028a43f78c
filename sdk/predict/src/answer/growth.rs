//! Gives the rows of a recorded step their times in another shape, on the run's own device.

use candle_meter_analysis::forecast::{MeasuredStep, Profile, ScalableStep, Shape, Sizes};

use super::step::Row;
use crate::time_model::CandleModel;

/// The rows as their own times give them, which holds within the shapes that ran.
pub(super) fn rows_at(profile: &Profile, sizes: &Sizes) -> Vec<Row> {
    let factor = 1e3 * profile.latest_run.time_factor / profile.concurrency();
    let rows = profile.rows.iter();
    rows.map(|row| {
        Row::new(
            &row.path,
            &row.kind,
            1.0,
            row.seconds(sizes).map(|seconds| factor * seconds),
        )
    })
    .collect()
}

/// Replaces each row's time by that in the `nearest` shape that ran, times the growth of its operators in the
/// resized graph. Returns the share of the new time that is page faults.
pub(super) fn grow(
    rows: &mut [Row],
    profile: &Profile,
    scalable: &ScalableStep<'_>,
    [nearest, shape]: [Shape; 2],
    model: &mut CandleModel<'_>,
) -> f64 {
    let [own, near, new] = [scalable.shape, nearest, shape]
        .map(|shape| model.step_cost(scalable, shape, [profile.dtype; 2]));
    let measured = MeasuredStep::new(profile, &own);
    let [near_s, new_s] = [&near, &new].map(|cost| measured.scaled(cost, &model.rates));
    for (index, near_row) in rows_at(profile, &nearest.sizes()).into_iter().enumerate() {
        for pass in (0..2).filter(|&pass| near_s[index][pass] > 0.0) {
            rows[index].ms[pass] = near_row.ms[pass] * new_s[index][pass] / near_s[index][pass];
        }
    }
    let faults_s = measured
        .heap
        .for_other_step(0.0)
        .step_seconds(new.total.allocations, new.peak_bytes);
    faults_s / (faults_s + model.rates.seconds(&new.total)).max(f64::MIN_POSITIVE)
}
