//! Combines the kernels of a recorded step on a GPU with their launches.

use candle_meter_analysis::cost_model::Overlap;
use candle_meter_analysis::{DATA_PATH, OTHER_PATH};

use super::step::{Row, StepEstimate, total_ms};

/// The rest has no kernels, and the GPU is taken to wait for it.
pub(super) fn has_kernels(row: &Row) -> bool {
    ![DATA_PATH, OTHER_PATH].contains(&&*row.path)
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
