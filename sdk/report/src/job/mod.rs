//! Merges the summaries of a job's ranks into one.

mod energy;
mod straggler;

use std::collections::{BTreeMap, HashSet};

use candle_meter_analysis::{Cost, Summary, job_cost};
use candle_meter_record::{Finding, FindingCode, Tariff};
use jiff::Timestamp;

use crate::stored_rank::StoredRank;

/// A message lists no more ranks than this.
const MAX_LISTED: usize = 8;

/// The summary of a job: the first rank's steps, with the totals of all ranks. `ranks` must not be
/// empty.
pub(crate) fn merge(ranks: &[StoredRank], started: Timestamp) -> Summary {
    let mut whole = ranks[0].summary.clone();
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
        let late = ranks.iter().filter(is_late);
        let mut late = late.map(|rank| rank.run.job.rank).peekable();
        if late.peek().is_some() {
            let message = format!(
                "According to the files, {} started after another rank had ended, so they may be from \
                 different launches. Give each launch its own CANDLE_METER_JOB.",
                listed(late)
            );
            let finding = Finding::new(FindingCode::RanksApart, message);
            whole.findings.push(finding);
        }
        energy::merge(ranks, &mut whole);
        straggler::find(ranks, &mut whole);
        let tariff = ranks[0].run.tariff.as_ref();
        whole.cost = tariff.map(|tariff| cost(ranks, tariff, &whole));
    }
    let present: HashSet<_> = ranks.iter().map(|rank| rank.run.job.rank).collect();
    let mut missing = (0..whole.job.size)
        .filter(|rank| !present.contains(rank))
        .peekable();
    if missing.peek().is_some() {
        (whole.complete, whole.finished) = (false, false);
        let message = format!(
            "There is no file for {} of {}, so the totals are incomplete. If the machines have \
             their own disks, copy their files into one folder.",
            listed(missing),
            whole.job.size
        );
        let finding = Finding::new(FindingCode::MissingRanks, message);
        whole.findings.push(finding);
    }
    whole.verdict = candle_meter_analysis::verdict(&whole);
    whole
}

/// The cost of a job whose merged summary is `whole`.
pub(crate) fn cost(ranks: &[StoredRank], tariff: &Tariff, whole: &Summary) -> Cost {
    let summaries: Vec<_> = ranks.iter().map(|rank| &rank.summary).collect();
    job_cost(tariff, whole, &summaries)
}

/// Each distinct finding once, with the message of the first rank that had it.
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
    let first = ranks.by_ref().take(MAX_LISTED);
    let some: Vec<_> = first.map(|rank| rank.to_string()).collect();
    let plural = if some.len() > 1 { "s" } else { "" };
    let more = ranks.next().map_or("", |_| " and more");
    format!("rank{plural} {}{more}", some.join(", "))
}
