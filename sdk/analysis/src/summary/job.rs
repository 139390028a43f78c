//! The part of a summary that describes the processes of a job.

use serde::{Deserialize, Serialize};

use super::steps::{Breakdown, Quantiles};

/// The processes (ranks) that train together in a run.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// let job = &summary.job;
/// if let Some(rank) = job.straggler {
///     println!("rank {rank} of {} is slow in {:?}", job.size, job.slow_layers);
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct JobSummary {
    /// The job's id, from its launcher or from the user.
    pub id: Option<String>,
    /// `slurm`, `open-mpi`, `mpich`, `pmi` or `torchrun`.
    pub launcher: Option<String>,
    /// How many processes the job was started with.
    pub size: u32,
    /// The ranks that this summary covers. The summary's steps, layers and phases are those of the
    /// first.
    pub ranks: Vec<RankSummary>,
    /// The rank that slows the others down, if there is one.
    pub straggler: Option<u32>,
    /// The paths of the layers in which the straggler loses the most time, the worst first.
    pub slow_layers: Vec<String>,
}

/// One process of a job.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// for rank in summary.job.ranks.iter().filter(|rank| !rank.complete) {
///     println!("rank {} on {} stopped after {} steps", rank.rank, rank.device, rank.steps);
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RankSummary {
    /// Its number in the job.
    pub rank: u32,
    /// Its number on its machine.
    pub local_rank: Option<u32>,
    /// Its machine's host name.
    pub host: Option<String>,
    /// `cpu`, `cuda:N` or `metal:N`.
    pub device: String,
    /// Whether its meter shut down normally.
    pub complete: bool,
    /// How many steps it ran.
    pub steps: u64,
    /// The time of its steps.
    pub step_ms: Quantiles,
    /// The time of its mean step, split into parts.
    pub breakdown_ms: Breakdown,
    /// The part of the mean step spent in layers and in marked data loading. This excludes waiting
    /// for other ranks.
    pub work_ms: Option<f64>,
    /// Its own samples per second.
    pub samples_per_s: Option<f64>,
    /// Its own tokens per second.
    pub tokens_per_s: Option<f64>,
    /// Its energy. A GPU that it shares with other ranks counts in full.
    pub energy_j: Option<f64>,
}
