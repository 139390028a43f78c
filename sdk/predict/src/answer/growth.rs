//! Gives the rows of a recorded step their times in another shape, on the run's own device.

use candle_meter_analysis::forecast::{MeasuredStep, Profile, ScalableStep, Shape, Sizes};

use super::launches::{self, Bottleneck};
use super::step::Row;
use crate::network::Workload;
use crate::time_model::CandleModel;

/// What the uncertainty of a grown step depends on.
#[derive(Default)]
pub(super) struct Growth {
    /// The part of its time that is page faults.
    pub(super) fault_share: f64,
    /// That of the run, if it was on a GPU.
    pub(super) bottleneck: Option<Bottleneck>,
}

/// How many of the run's steps ran at once. Each adds only a part of its time to the run.
pub(super) fn concurrency(profile: &Profile) -> f64 {
    profile.latest_run.concurrency.unwrap_or(1.0).max(1.0)
}

/// The rows as their own times give them, which holds within the shapes that ran.
pub(super) fn rows_at(profile: &Profile, sizes: &Sizes) -> Vec<Row> {
    let factor = 1e3 * profile.latest_run.time_factor / concurrency(profile);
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
/// resized graph. On a GPU it leaves the launches apart from the kernels.
pub(super) fn grow(
    rows: &mut [Row],
    (profile, scalable): (&Profile, &ScalableStep<'_>),
    nearest: Shape,
    (shape, as_run): (Shape, &Workload),
    model: &mut CandleModel<'_>,
) -> Growth {
    let [own, near, new] = [scalable.shape, nearest, shape]
        .map(|shape| model.step_cost(scalable, shape, [profile.dtype; 2]));
    let (measured, has_launches) = (
        MeasuredStep::new(profile, &own),
        near.total.launches_s > 0.0,
    );
    let kernels_s = [&near, &new].map(|cost| measured.scaled(cost, &model.rates));
    let launches_s = [&near, &new].map(|cost| measured.launches_s(cost));
    for ((row, near_row), near_s) in rows
        .iter_mut()
        .zip(rows_at(profile, &nearest.sizes()))
        .zip(&kernels_s[0])
    {
        let is_separated = has_launches && launches::has_kernels(row);
        for pass in (0..2).filter(|&pass| is_separated || near_s[pass] > 0.0) {
            row.ms[pass] = near_row.ms[pass];
        }
    }
    let bottleneck = has_launches.then(|| {
        let optimizer = model.optimizer_cost(&scalable.variables(), as_run);
        launches::separate(rows, model, &measured, (&near, &optimizer))
    });
    for (index, row) in rows.iter_mut().enumerate() {
        for (ms, [near_s, new_s]) in [(&mut row.ms, &kernels_s), (&mut row.launch_ms, &launches_s)]
        {
            for pass in (0..2).filter(|&pass| near_s[index][pass] > 0.0) {
                ms[pass] *= new_s[index][pass] / near_s[index][pass];
            }
        }
    }
    let faults_s = measured
        .heap
        .for_other_step(0.0)
        .step_seconds(new.total.allocations, new.peak_bytes);
    Growth {
        fault_share: faults_s / (faults_s + model.rates.seconds(&new.total)).max(f64::MIN_POSITIVE),
        bottleneck,
    }
}
