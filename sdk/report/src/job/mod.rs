//! Several ranks as one job.

mod energy;
mod straggler;

use std::collections::{BTreeMap, HashSet};

use candle_meter_record::{Finding, Run};
use serde::Serialize;

use crate::{Breakdown, Quantiles, StoredRank, StoredRun, Summary};

/// A message lists no more ranks than this.
const MAX_LISTED: usize = 8;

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
                work_ms: straggler::work_ms(steps),
                samples_per_s: steps.samples_per_s,
                tokens_per_s: steps.tokens_per_s,
                energy_j: summary.energy.total_j,
            }],
            ..Self::default()
        }
    }
}

/// The first rank's steps, with the totals of all the ranks.
pub(crate) fn merge(run: &StoredRun) -> Summary {
    let (ranks, started) = (run.ranks(), run.started());
    let mut whole = run.first().summary.clone();
    if ranks.len() > 1 {
        let each = || ranks.iter().map(|rank| &rank.summary);
        let sum = |count: fn(&Summary) -> u64| each().map(count).fold(0, u64::saturating_add);
        let end_s = |rank: &StoredRank| {
            rank.run.started.duration_since(started).as_secs_f64() + rank.summary.duration_s
        };
        whole.started = started.to_string();
        whole.duration_s = ranks.iter().map(end_s).fold(0.0, f64::max);
        whole.complete = each().all(|rank| rank.complete);
        whole.finished = each().all(|rank| rank.finished);
        whole.dropped = sum(|rank| rank.dropped);
        whole.dropped_spans = sum(|rank| rank.dropped_spans);
        whole.dropped_metric_points = sum(|rank| rank.dropped_metric_points);
        whole.stray_layer_calls = sum(|rank| rank.stray_layer_calls);
        whole.job.ranks = each().flat_map(|rank| rank.job.ranks.clone()).collect();
        whole.findings = findings(ranks);
        let first_end_s = ranks.iter().map(end_s).fold(f64::INFINITY, f64::min);
        let is_late = |rank: &&StoredRank| end_s(rank) - rank.summary.duration_s > first_end_s;
        let mut late = ranks
            .iter()
            .filter(is_late)
            .map(|rank| rank.run.job.rank)
            .peekable();
        if late.peek().is_some() {
            let message = format!(
                "By their clocks, {} began after another had ended, so these files may be from \
                 different launches. Give each launch its own CANDLE_METER_JOB.",
                listed(late)
            );
            whole.findings.push(Finding::new("ranks-apart", message));
        }
        energy::merge(ranks, &mut whole);
        straggler::find(ranks, &mut whole);
        whole.cost = run
            .first()
            .run
            .tariff
            .as_ref()
            .map(|tariff| run.cost(tariff, &whole));
    }
    let present = HashSet::<_>::from_iter(ranks.iter().map(|rank| rank.run.job.rank));
    let mut missing = (0..whole.job.size)
        .filter(|rank| !present.contains(rank))
        .peekable();
    if missing.peek().is_some() {
        (whole.complete, whole.finished) = (false, false);
        let message = format!(
            "There is nothing from {} of {}, so the totals leave that out. If the machines have \
             their own disks, copy their files into one folder.",
            listed(missing),
            whole.job.size
        );
        whole.findings.push(Finding::new("missing-ranks", message));
    }
    whole.verdict = crate::findings::verdict(&whole);
    whole
}

/// Each kind once, in the words of the first rank that had it.
fn findings(ranks: &[StoredRank]) -> Vec<Finding> {
    let mut kinds = BTreeMap::<_, (&Finding, Vec<u32>)>::new();
    for rank in ranks {
        // A rank may have several of one code, such as one for each limit that it reached.
        let mut counts = BTreeMap::<_, usize>::new();
        for finding in &rank.summary.findings {
            let count = counts.entry((&finding.code, &finding.layer)).or_default();
            *count += 1;
            let kind = kinds.entry((&finding.code, &finding.layer, *count));
            kind.or_insert((finding, Vec::new()))
                .1
                .push(rank.run.job.rank);
        }
    }
    let with_ranks = |(finding, ranks): (&Finding, Vec<u32>)| {
        let mut finding = finding.clone();
        finding.message = format!("On {}: {}", listed(ranks.into_iter()), finding.message);
        finding
    };
    kinds.into_values().map(with_ranks).collect()
}

fn listed(mut ranks: impl Iterator<Item = u32>) -> String {
    let some = Vec::from_iter(ranks.by_ref().take(MAX_LISTED).map(|rank| rank.to_string()));
    let plural = if some.len() > 1 { "s" } else { "" };
    let more = ranks.next().map_or("", |_| " and more");
    format!("rank{plural} {}{more}", some.join(", "))
}
