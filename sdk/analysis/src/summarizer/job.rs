//! Describes one process as a job of its own. `candle-meter-report` merges those of a stored job.

use candle_meter_record::{Basis, RESERVED_KIND, Run, UNOWNED_PATH};

use crate::{DATA_PATH, JobSummary, LayerSummary, RankSummary, Steps, Summary};

impl JobSummary {
    /// The job as one of its ranks sees it.
    pub(super) fn of_rank(run: &Run, summary: &Summary) -> Self {
        let steps = &summary.training;
        Self {
            id: run.job.id.clone(),
            launcher: run.job.launcher.clone(),
            size: run.job.ranks,
            ranks: vec![RankSummary {
                rank: run.job.rank,
                local_rank: run.job.local_rank,
                host: run.host.name.clone(),
                device: run.device.clone(),
                complete: summary.complete,
                steps: steps.steps,
                step_ms: steps.step_ms,
                breakdown_ms: steps.breakdown_ms,
                work_ms: own_work_ms(steps),
                samples_per_s: steps.samples_per_s,
                tokens_per_s: steps.tokens_per_s,
                energy_j: summary.energy.total_j,
            }],
            ..Self::default()
        }
    }
}

/// Whether a row of `steps` is the rank's own work. Time outside layers may be a wait for other
/// ranks, and so may a gap between steps that was only assumed to be data loading.
pub fn is_own_work(steps: &Steps, row: &LayerSummary) -> bool {
    row.kind != RESERVED_KIND || (row.path == DATA_PATH && steps.data_basis == Basis::Measured)
}

/// The time of the rank's own work in a mean step.
pub fn own_work_ms(steps: &Steps) -> Option<f64> {
    let has_layers = steps.layers.iter().any(|row| row.kind != RESERVED_KIND);
    let counts =
        |row: &&LayerSummary| is_own_work(steps, row) || (!has_layers && row.path == UNOWNED_PATH);
    let rows = steps.layers.iter().filter(counts);
    rows.map(|row| row.self_ms).reduce(|a, b| a + b)
}
