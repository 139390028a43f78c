//! The processes of a run, as its summary lists them.

use candle_meter_record::{Basis, RESERVED_KIND, Run, UNOWNED_PATH};
use serde::Serialize;

use crate::{Breakdown, DATA_PATH, LayerSummary, Quantiles, Steps, Summary};

/// The processes of a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct JobSummary {
    /// What its launcher or the user calls it.
    pub id: Option<String>,
    /// `slurm`, `open-mpi`, `mpich`, `pmi` or `torchrun`.
    pub launcher: Option<String>,
    /// How many processes it was started with.
    pub size: u32,
    /// Those that this summary covers. Its steps, layers and phases are the first one's.
    pub ranks: Vec<RankSummary>,
    /// The rank that holds the others up, if one does.
    pub straggler: Option<u32>,
    /// The paths of the rows in which it loses most, the worst first.
    pub slow_layers: Vec<String>,
}

/// One process.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RankSummary {
    /// Its number in the job.
    pub rank: u32,
    /// Its number on its machine.
    pub local_rank: Option<u32>,
    /// That machine's name.
    pub host: Option<String>,
    /// `cpu`, `cuda:N` or `metal:N`.
    pub device: String,
    /// Whether it ended in order.
    pub complete: bool,
    /// How many steps it ran.
    pub steps: u64,
    /// Their time.
    pub step_ms: Quantiles,
    /// Its mean step, in parts.
    pub breakdown_ms: Breakdown,
    /// The part of that in its layers and its marked loading, which leaves out waiting for others.
    pub work_ms: Option<f64>,
    /// The samples that it counted, per second.
    pub samples_per_s: Option<f64>,
    /// The tokens that it counted, per second.
    pub tokens_per_s: Option<f64>,
    /// Its energy, with the whole of any GPU that it shares.
    pub energy_j: Option<f64>,
}

impl JobSummary {
    /// The job as one of its ranks sees it.
    pub(crate) fn of_rank(run: &Run, summary: &Summary) -> Self {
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
                work_ms: steps.work_ms(),
                samples_per_s: steps.samples_per_s,
                tokens_per_s: steps.tokens_per_s,
                energy_j: summary.energy.total_j,
            }],
            ..Self::default()
        }
    }
}

impl Steps {
    /// Whether a row is the rank's own work. Time outside layers may be a wait for other ranks, and
    /// so may a gap that is only assumed to be loading.
    #[doc(hidden)]
    pub fn is_work(&self, row: &LayerSummary) -> bool {
        row.kind != RESERVED_KIND || (row.path == DATA_PATH && self.data_basis == Basis::Measured)
    }

    /// The rank's own work in a mean step.
    #[doc(hidden)]
    pub fn work_ms(&self) -> Option<f64> {
        let has_layers = self.layers.iter().any(|row| row.kind != RESERVED_KIND);
        let counts =
            |row: &&LayerSummary| self.is_work(row) || (!has_layers && row.path == UNOWNED_PATH);
        let rows = self.layers.iter().filter(counts);
        rows.map(|row| row.self_ms).reduce(|a, b| a + b)
    }
}
