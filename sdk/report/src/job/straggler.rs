//! Finds the straggler: the rank that slows a job down.
//!
//! Ranks that exchange gradients all have the same step time, because the fast ones wait. So if the
//! step times do not differ, the time in each rank's own work is compared. If the ranks wait inside
//! a layer, that is equal too, and only the layers that have a backward pass are compared.

use std::collections::HashMap;

use candle_meter_analysis::text::cell;
use candle_meter_analysis::{LayerSummary, Steps, Summary, is_own_work, own_work_ms};
use candle_meter_record::{Finding, FindingCode, RESERVED_KIND};

use crate::stored_rank::StoredRank;

/// A straggler is behind the other ranks' median by at least this share of their step time.
const MIN_LAG: f64 = 0.1;
/// Only ranks with this many steps after the warm-up are compared.
const MIN_STEPS: u64 = 3;
/// A row is named if it explains at least this share of the lag.
const MIN_SHARE_OF_LAG: f64 = 0.1;
const MAX_NAMED: usize = 3;

/// The own work in layers that have a backward pass. This excludes an exchange of gradients, which
/// is in no graph.
fn differentiated_ms(steps: &Steps) -> Option<f64> {
    let counts = |row: &&LayerSummary| {
        is_own_work(steps, row) && (row.kind == RESERVED_KIND || row.self_backward_ms > Some(0.0))
    };
    let rows = steps.layers.iter().filter(counts);
    rows.map(|row| row.self_ms).reduce(|a, b| a + b)
}

/// The slowest rank by some figure, and the median of the others.
struct Lag<'a> {
    rank: &'a StoredRank,
    own_ms: f64,
    others_ms: f64,
}

impl<'a> Lag<'a> {
    fn by(ranks: &[&'a StoredRank], figure: fn(&Steps) -> Option<f64>) -> Option<Self> {
        let known = ranks
            .iter()
            .filter_map(|&rank| Some((rank, figure(&rank.summary.training)?)));
        let mut known: Vec<_> = known.collect();
        known.sort_by(|a, b| a.1.total_cmp(&b.1));
        let (rank, own_ms) = known.pop()?;
        let others_ms = median(known.into_iter().map(|(_, figure)| figure))?;
        Some(Self {
            rank,
            own_ms,
            others_ms,
        })
    }

    fn ms(&self) -> f64 {
        self.own_ms - self.others_ms
    }
}

pub(super) fn find(ranks: &[StoredRank], whole: &mut Summary) {
    let has_run_enough = |rank: &&StoredRank| {
        let steps = &rank.summary.training;
        steps.steps >= steps.warmup_steps + MIN_STEPS
    };
    let ranks: Vec<_> = ranks.iter().filter(has_run_enough).collect();
    let Some(by_step) = Lag::by(&ranks, |steps| steps.step_ms.median) else {
        return;
    };
    let min_lag_ms = MIN_LAG * by_step.others_ms;
    let lag_by = |figure| Lag::by(&ranks, figure).filter(|lag| lag.ms() > min_lag_ms);
    let by_work = lag_by(own_work_ms).or_else(|| lag_by(differentiated_ms));
    let (lag, what) = match by_work {
        _ if by_step.ms() > min_lag_ms => (by_step, "step"),
        Some(by_work) => (by_work, "own work in a step"),
        None => return,
    };

    let (run, mut slow_rows) = (&lag.rank.run, slow_rows(&lag, &ranks));
    let outstanding = slow_rows.partition_point(|(_, ms)| *ms >= MIN_SHARE_OF_LAG * lag.ms());
    if outstanding > 0 {
        slow_rows.truncate(outstanding);
    }
    let host = run.host.name.as_ref().map(|host| format!(" on {host}"));
    let [own, others] = [lag.own_ms, lag.others_ms].map(|ms| cell::millis(Some(ms)));
    let loss = |(path, ms): &(&str, f64)| format!("{} ms in {path}", cell::millis(Some(*ms)));
    let losses: Vec<_> = slow_rows.iter().map(loss).collect();
    let losses = losses.join(", ");
    let cause = match outstanding {
        _ if losses.is_empty() => "No layer explains the difference".to_owned(),
        0 => format!("The extra time is spread over many layers, the largest being {losses}"),
        _ => format!("It loses {losses}"),
    };
    let message = format!(
        "Rank {}{} is the straggler: its {what} takes {own} ms, and the others' {others} ms. {cause}.",
        run.job.rank,
        host.unwrap_or_default(),
    );
    whole.job.straggler = Some(run.job.rank);
    whole.job.slow_layers = slow_rows
        .iter()
        .map(|(path, _)| (*path).to_owned())
        .collect();
    let finding =
        Finding::new(FindingCode::Straggler, message).in_layer(whole.job.slow_layers.first());
    whole.findings.insert(0, finding);
}

/// The rows in which the straggler loses the most time against the other ranks, each with that
/// time.
fn slow_rows<'a>(lag: &Lag<'a>, ranks: &[&StoredRank]) -> Vec<(&'a str, f64)> {
    let mut theirs = HashMap::<&str, Vec<f64>>::new();
    let others = ranks
        .iter()
        .filter(|rank| rank.run.job.rank != lag.rank.run.job.rank);
    for row in others.flat_map(|rank| &rank.summary.training.layers) {
        theirs.entry(&row.path).or_default().push(row.self_ms);
    }
    let loss = |row: &'a LayerSummary| {
        let usual_ms = theirs
            .get(&*row.path)
            .and_then(|times| median(times.iter().copied()));
        (&*row.path, row.self_ms - usual_ms.unwrap_or(0.0))
    };
    let losses = lag.rank.summary.training.layers.iter().map(loss);
    let mut losses: Vec<_> = losses.filter(|(_, ms)| *ms > 0.0).collect();
    losses.sort_by(|a, b| b.1.total_cmp(&a.1));
    losses.truncate(MAX_NAMED);
    losses
}

/// The median. Of two middle values it takes the lower, so that two slow ranks of three do not hide
/// each other.
fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len().checked_sub(1)? / 2).copied()
}
