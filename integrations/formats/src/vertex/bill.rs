//! [`Bill`], the result of `cost --vertex`: a tree of jobs, trials and tasks with their costs, as
//! JSON and as text.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use candle_meter_analysis::{Column, Page, Table, cell};
use candle_meter_record::PriceOrigin;
use serde::Serialize;

use super::utilization::weighted_mean;

/// The cost of a set of jobs. The manual describes the fields of its JSON.
#[derive(Default, Serialize)]
pub struct Bill {
    #[serde(flatten)]
    pub(super) total: Line,
    /// What could not be priced, each with the reason.
    pub(super) unpriced: Vec<String>,
    /// The prices that were used, by the name of the machine or disk.
    pub(super) prices: BTreeMap<String, Price>,
    /// Whether any price that was used is from a user's file.
    #[serde(skip)]
    pub uses_price_file: bool,
}

#[derive(Serialize)]
pub(super) struct Price {
    pub(super) usd_per_hour: f64,
    #[serde(flatten)]
    pub(super) origin: PriceOrigin,
}

#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Amounts {
    pub(super) compute_usd: Option<f64>,
    pub(super) disk_usd: Option<f64>,
    pub(super) total_usd: Option<f64>,
}

/// The cost of a job, a trial or a task, with those of its parts.
#[derive(Default, Serialize)]
pub(super) struct Line {
    #[serde(skip_serializing_if = "str::is_empty")]
    pub(super) kind: &'static str,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub(super) name: String,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub(super) state: String,
    #[serde(flatten)]
    pub(super) amounts: Amounts,
    pub(super) complete: bool,
    pub(super) duration_s: Option<f64>,
    pub(super) compute_usd_per_hour: Option<f64>,
    pub(super) gpu_utilization_percent: Option<f64>,
    pub(super) idle_gpu_usd: Option<f64>,
    pub(super) note: Option<String>,
    #[serde(flatten)]
    pub(super) tuning: Option<Tuning>,
    pub(super) parts: Vec<Line>,
}

/// The averages over the trials of a tuning job.
#[derive(Serialize)]
pub(super) struct Tuning {
    started_trials: usize,
    finished_trials: usize,
    per_trial: Amounts,
    per_finished_trial: Amounts,
    per_trial_hour: Amounts,
}

/// The sum of the known figures, or `None` if none is known.
fn sum(figures: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    figures.flatten().reduce(|a, b| a + b)
}

impl Amounts {
    /// Adds up the known amounts of `lines`.
    fn total<'a>(lines: impl Iterator<Item = &'a Line> + Clone) -> Self {
        let compute_usd = sum(lines.clone().map(|line| line.amounts.compute_usd));
        let disk_usd = sum(lines.map(|line| line.amounts.disk_usd));
        Self {
            compute_usd,
            disk_usd,
            total_usd: compute_usd.map(|compute| compute + disk_usd.unwrap_or(0.0)),
        }
    }

    fn per(self, count: f64) -> Self {
        let divide = |usd: Option<f64>| Some(usd? / count).filter(|usd| usd.is_finite());
        Self {
            compute_usd: divide(self.compute_usd),
            disk_usd: divide(self.disk_usd),
            total_usd: divide(self.total_usd),
        }
    }
}

impl Line {
    pub(super) fn new(kind: &'static str, name: &str, state: String) -> Self {
        Self {
            kind,
            name: name.to_owned(),
            state,
            complete: true,
            ..Self::default()
        }
    }

    pub(super) fn with_note(mut self, note: &str) -> Self {
        self.note = Some(note.to_owned());
        self
    }

    /// Sets its cost to zero, with the reason as its note.
    pub(super) fn free(mut self, reason: &str) -> Self {
        self.amounts = Amounts {
            compute_usd: Some(0.0),
            disk_usd: Some(0.0),
            total_usd: Some(0.0),
        };
        self.with_note(reason)
    }

    /// Makes it the sum of `parts`.
    pub(super) fn with_parts(self, parts: Vec<Self>) -> Self {
        let utilization = |part: &Self| part.gpu_utilization_percent.zip(part.duration_s);
        Self {
            amounts: Amounts::total(parts.iter()),
            complete: parts.iter().all(|part| part.complete),
            duration_s: sum(parts.iter().map(|part| part.duration_s)),
            gpu_utilization_percent: weighted_mean(parts.iter().filter_map(utilization)),
            idle_gpu_usd: sum(parts.iter().map(|part| part.idle_gpu_usd)),
            parts,
            ..self
        }
    }

    /// Makes it the sum of `trials`, with their averages.
    pub(super) fn with_trials(mut self, trials: Vec<Self>) -> Self {
        let started = trials.iter().filter(|trial| trial.duration_s.is_some());
        let finished = started.clone().filter(|trial| trial.state == "SUCCEEDED");
        let (started_trials, finished_trials) = (started.clone().count(), finished.clone().count());
        let hours = sum(trials.iter().map(|trial| trial.duration_s)).unwrap_or(0.0) / 3600.0;
        let started_usd = Amounts::total(started);
        self.tuning = Some(Tuning {
            started_trials,
            finished_trials,
            per_trial: started_usd.per(started_trials as f64),
            per_finished_trial: Amounts::total(finished).per(finished_trials as f64),
            per_trial_hour: started_usd.per(hours),
        });
        self.with_parts(trials)
    }

    fn add_rows(&self, depth: usize, table: &mut Table) {
        let utilization = self.gpu_utilization_percent;
        let row = table.row([
            self.name.clone(),
            self.state.to_lowercase(),
            self.duration_s.map_or("-".to_owned(), cell::duration),
            cell::usd(self.amounts.compute_usd),
            cell::usd(self.amounts.disk_usd),
            cell::usd(self.amounts.total_usd),
            utilization.map_or("-".to_owned(), |percent| format!("{percent:.0}%")),
        ]);
        (row.depth, row.note) = (depth, self.note.clone().unwrap_or_default());
        for part in &self.parts {
            part.add_rows(depth + 1, table);
        }
    }
}

impl Display for Bill {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (mut page, total) = (Page::default(), &self.total);
        let amounts = total.amounts;
        page.paragraph(match amounts.total_usd {
            Some(_) => format!(
                "{}{}: {} for machines and {} for disks. Billing begins before a job's start, so the real cost may be higher.",
                cell::usd(amounts.total_usd),
                if total.complete { "" } else { ", without what could not be priced" },
                cell::usd(amounts.compute_usd),
                amounts.disk_usd.map_or("an unknown amount".to_owned(), |usd| cell::usd(Some(usd))),
            ),
            None if total.complete => "There is no cost yet, as the work has not started.".to_owned(),
            None => "The cost is unknown.".to_owned(),
        });
        if total.idle_gpu_usd.is_some() {
            let idle = cell::usd(total.idle_gpu_usd);
            page.paragraph(format!("{idle} was paid for idle GPUs."));
        }

        let columns = [
            ("state", 10),
            ("time", 8),
            ("compute", 8),
            ("disk", 9),
            ("total", 8),
            ("GPU", 4),
        ];
        let mut table = Table::new(Column::names("Jobs", 28), columns);
        for job in &total.parts {
            job.add_rows(0, &mut table);
        }
        page.section("").table(table).section("");
        for job in &total.parts {
            if let Some(tuning) = &job.tuning
                && tuning.per_trial.total_usd.is_some()
            {
                page.paragraph(format!(
                    "`{}`: {} for each of {} trials, {} for each of the {} that finished, and {} a trial hour.",
                    job.name,
                    cell::usd(tuning.per_trial.total_usd),
                    tuning.started_trials,
                    cell::usd(tuning.per_finished_trial.total_usd),
                    tuning.finished_trials,
                    cell::usd(tuning.per_trial_hour.total_usd),
                ));
            }
        }
        for entry in &self.unpriced {
            page.paragraph(format!("Not priced: {entry}."));
        }
        for (name, price) in &self.prices {
            let usd = cell::usd(Some(price.usd_per_hour));
            page.paragraph(format!("`{name}` is {usd} an hour, {}.", price.origin));
        }
        page.fmt(f)
    }
}
