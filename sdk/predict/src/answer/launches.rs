//! Separates a recorded step on a GPU into its kernels and their launches, which grow differently, and combines
//! them again.

use candle_meter_analysis::cost_model::{Cost, Overlap};
use candle_meter_analysis::forecast::{MeasuredStep, StepCost};
use candle_meter_analysis::{DATA_PATH, OPTIMIZER_PATH, OTHER_PATH};

use super::step::{Row, StepEstimate, total_ms};
use crate::time_model::CandleModel;

/// The relative standard deviation of the host's speed from one run to the next.
const HOST_VARIATION: f64 = 0.1;
/// That of the modelled time of kernels that were too short to measure.
const KERNEL_UNCERTAINTY: f64 = 0.2;

/// What set the time of a measured step.
#[derive(Clone, Copy)]
pub(super) enum Bottleneck {
    Host,
    Gpu,
}

impl Bottleneck {
    /// The relative standard deviation that this leaves in a step of which launches take this `share`.
    pub(super) fn uncertainty(self, share: f64) -> f64 {
        match self {
            Self::Host => (share * HOST_VARIATION).hypot((1.0 - share) * KERNEL_UNCERTAINTY),
            Self::Gpu => share * Overlap::UNCERTAINTY[0],
        }
    }
}

/// The rest has no kernels, and the GPU is taken to wait for it.
pub(super) fn has_kernels(row: &Row) -> bool {
    ![DATA_PATH, OTHER_PATH].contains(&&*row.path)
}

/// The `rows` have the measured times of a step of this `cost`. Their total shows only the slower of the host and
/// the GPU, so the other's time is estimated. Returns which was the slower.
pub(super) fn separate(
    rows: &mut [Row],
    model: &CandleModel<'_>,
    measured: &MeasuredStep<'_>,
    (cost, optimizer): (&StepCost, &Cost),
) -> Bottleneck {
    let mut estimates_s = [
        measured.launches_s(cost),
        measured.scaled(cost, &model.rates),
    ];
    if let Some(index) = rows
        .iter()
        .position(|row| row.path == OPTIMIZER_PATH && row.ms[0] > 0.0)
    {
        estimates_s[0][index][0] = optimizer.launches_s;
        estimates_s[1][index][0] = model.rates.seconds(optimizer);
    }
    let [launches_s, kernels_s] = estimates_s
        .each_ref()
        .map(|rows| rows.as_flattened().iter().sum::<f64>());
    let measured_ms = total_ms(rows.iter().filter(|row| has_kernels(row)));
    let [launches_ms, kernels_ms] = Overlap::split(
        measured_ms,
        [1e3 * model.launch_factor * launches_s, 1e3 * kernels_s],
    );
    for (index, row) in rows
        .iter_mut()
        .enumerate()
        .filter(|(_, row)| has_kernels(row))
    {
        row.launch_ms = estimates_s[0][index].map(|seconds| seconds / launches_s * launches_ms);
        row.ms = estimates_s[1][index].map(|seconds| seconds / kernels_s * kernels_ms);
    }
    if launches_ms > kernels_ms {
        Bottleneck::Host
    } else {
        Bottleneck::Gpu
    }
}

/// The times of the launches and of the kernels.
fn totals_ms(rows: &[Row]) -> [f64; 2] {
    let launches_ms = rows.iter().flat_map(|row| row.launch_ms).sum();
    [
        launches_ms,
        total_ms(rows.iter().filter(|row| has_kernels(row))),
    ]
}

/// The time that the rows will have once they are combined.
pub(super) fn combined_ms(rows: &[Row]) -> f64 {
    let [launches_ms, kernels_ms] = totals_ms(rows);
    total_ms(rows) - kernels_ms + Overlap::total(launches_ms, kernels_ms)
}

/// Gives each row the time that it adds to the step. Returns the share of that which is the launches'.
pub(super) fn combine(step: &mut StepEstimate) -> f64 {
    let [launches_ms, kernels_ms] = totals_ms(&step.rows);
    if launches_ms == 0.0 {
        return 0.0;
    }
    let (overlap, both_ms) = (
        Overlap::new(launches_ms, kernels_ms),
        Overlap::total(launches_ms, kernels_ms),
    );
    for row in step.rows.iter_mut().filter(|row| has_kernels(row)) {
        let launch_ms = std::mem::take(&mut row.launch_ms);
        row.ms = [0, 1].map(|pass| overlap.gpu * row.ms[pass] + overlap.host * launch_ms[pass]);
    }
    step.launch_share = 1.0 - kernels_ms / both_ms;
    overlap.host * launches_ms / both_ms
}
