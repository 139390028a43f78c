//! Finds the rank that holds a job up.
//!
//! Ranks that exchange gradients all have the same step time, as the fast ones wait. So where the
//! steps do not tell them apart, the time in their own work does. If they wait inside a layer,
//! that is alike too, and the layers that have a backward pass are left to go by.

use std::collections::HashMap;

use candle_meter_analysis::text::cell;
use candle_meter_analysis::{LayerSummary, Steps, Summary};
use candle_meter_record::{Finding, FindingCode, RESERVED_KIND};

use crate::StoredRank;

/// A straggler is behind the other ranks' median by this part of their step,
const LEAST_LAG: f64 = 0.1;
/// over at least this many steps after the warm-up.
const LEAST_STEPS: u64 = 3;
/// A row stands out if it explains this part of the lag.
const LEAST_BLAME: f64 = 0.1;
const MAX_NAMED: usize = 3;

/// An exchange of gradients is in no graph, so its layer has no backward pass.
fn differentiated_ms(steps: &Steps) -> Option<f64> {
    let counts = |row: &&LayerSummary| {
        steps.is_work(row) && (row.kind == RESERVED_KIND || row.self_backward_ms > Some(0.0))
    };
    let rows = steps.layers.iter().filter(counts);
    rows.map(|row| row.self_ms).reduce(|a, b| a + b)
}

/// The rank that is highest by some figure, against the median of the others.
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
        steps.steps >= steps.warmup_steps + LEAST_STEPS
    };
    let ranks: Vec<_> = ranks.iter().filter(has_run_enough).collect();
    let Some(by_step) = Lag::by(&ranks, |steps| steps.step_ms.median) else {
        return;
    };
    let least_ms = LEAST_LAG * by_step.others_ms;
    let lag_by = |figure| Lag::by(&ranks, figure).filter(|lag| lag.ms() > least_ms);
    let by_work = lag_by(Steps::work_ms).or_else(|| lag_by(differentiated_ms));
    let (lag, what) = match by_work {
        _ if by_step.ms() > least_ms => (by_step, "step"),
        Some(by_work) => (by_work, "own work in a step"),
        None => return,
    };

    let (run, mut slow_rows) = (&lag.rank.run, slow_rows(&lag, &ranks));
    let outstanding = slow_rows.partition_point(|(_, ms)| *ms >= LEAST_BLAME * lag.ms());
    if outstanding > 0 {
        slow_rows.truncate(outstanding);
    }
    let host = run.host.name.as_ref().map(|host| format!(" on {host}"));
    let [own, others] = [lag.own_ms, lag.others_ms].map(|ms| cell::millis(Some(ms)));
    let loss = |(path, ms): &(&str, f64)| format!("{} ms in {path}", cell::millis(Some(*ms)));
    let losses = slow_rows.iter().map(loss).collect::<Vec<_>>().join(", ");
    let cause = match outstanding {
        _ if losses.is_empty() => "No layer shows why".to_owned(),
        0 => format!("The loss is spread out, and at most {losses}"),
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

/// The rows in which it loses most against the other ranks, each with how much.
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

/// The lower of two middle values, so that two slow ranks of three do not hide each other.
fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len().checked_sub(1)? / 2).copied()
}
