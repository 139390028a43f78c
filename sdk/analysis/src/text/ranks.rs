//! The table of a job's ranks.

use candle_meter_record::sort;

use super::cell;
use crate::{Column, Page, RankSummary, Summary, Table};

/// If a job has more ranks than this, only the slowest are listed.
const MAX_RANKS: usize = 16;

/// Says which ranks the report covers, if the run has several.
pub(super) fn scope(summary: &Summary) -> Option<String> {
    let job = &summary.job;
    let first = job.ranks.first().filter(|_| job.size > 1)?.rank;
    let id = job.id.as_ref().map(|id| format!(" in job {id}"));
    let (size, id) = (job.size, id.unwrap_or_default());
    Some(match job.ranks.len() {
        1 => format!("Only rank {first} of {size}{id}. A report on the run's folder merges them."),
        _ => format!(
            "{size} ranks{id}. Steps, layers, operators and phases are rank {first}'s, and energy is the job's."
        ),
    })
}

pub(super) fn write(page: &mut Page, summary: &Summary) {
    let job = &summary.job;
    if job.ranks.len() < 2 {
        return;
    }
    let mut shown: Vec<_> = job.ranks.iter().collect();
    let slowness = |rank: &RankSummary| match job.straggler == Some(rank.rank) || !rank.complete {
        true => f64::INFINITY,
        false => rank.work_ms.unwrap_or(0.0),
    };
    sort::by(&mut shown, |a, b| slowness(b).total_cmp(&slowness(a)));
    let hidden = shown.split_off(MAX_RANKS.min(shown.len())).len();
    sort::by(&mut shown, |a, b| a.rank.cmp(&b.rank));

    let mut table = Table::of([
        Column::names("Rank", 5),
        Column::names("host", 24),
        Column::names("device", 8),
        Column::figures("steps", 7),
        Column::figures("median ms", 10),
        Column::figures("work ms", 9),
        Column::figures("samples/s", 10),
        Column::figures("energy", 8),
    ]);
    for rank in shown {
        let note = match rank.complete {
            _ if job.straggler == Some(rank.rank) => "straggler",
            true => "",
            false => "incomplete",
        };
        let cells = [
            rank.rank.to_string(),
            rank.host.clone().unwrap_or_default(),
            rank.device.clone(),
            cell::count(Some(rank.steps as f64)),
            cell::millis(rank.step_ms.median),
            cell::millis(rank.work_ms),
            cell::count(rank.samples_per_s),
            cell::metric(rank.energy_j, "J"),
        ];
        table.row(cells).note = note.to_owned();
    }
    let mut all = <[String; 8]>::default();
    all[0] = "all".to_owned();
    all[6] = cell::count(job.ranks.iter().map(|rank| rank.samples_per_s).sum());
    all[7] = cell::metric(summary.energy.total_j, "J");
    table.row(all);
    page.section("Ranks").table(table);
    if hidden > 0 {
        page.paragraph(format!(
            "and {hidden} faster ranks, which are in the JSON report"
        ));
    }
}
