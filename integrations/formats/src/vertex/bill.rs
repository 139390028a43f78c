//! What jobs cost.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use candle_meter_analysis::{Column, Page, Table, cell};
use candle_meter_record::PriceOrigin;
use serde::Serialize;

use super::utilization::mean;

/// The answer. It prints as text, and the manual says what each field of its JSON is.
#[derive(Default, Serialize)]
pub struct Bill {
    #[serde(flatten)]
    pub(super) whole: Line,
    pub(super) unpriced: Vec<String>,
    pub(super) prices: BTreeMap<String, Price>,
    /// Whether any of those is from a user's file.
    #[serde(skip)]
    pub uses_a_file: bool,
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

/// A job, a trial or a task.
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

#[derive(Serialize)]
pub(super) struct Tuning {
    started_trials: usize,
    finished_trials: usize,
    per_trial: Amounts,
    per_finished_trial: Amounts,
    per_trial_hour: Amounts,
}

fn sum(figures: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    figures.flatten().reduce(|a, b| a + b)
}

impl Amounts {
    /// Of what is known.
    fn of(lines: &[&Line]) -> Self {
        let all =
            |figure: fn(&Self) -> Option<f64>| sum(lines.iter().map(|line| figure(&line.amounts)));
        let (compute_usd, disk_usd) = (all(|it| it.compute_usd), all(|it| it.disk_usd));
        let total_usd = compute_usd.map(|compute| compute + disk_usd.unwrap_or(0.0));
        Self {
            compute_usd,
            disk_usd,
            total_usd,
        }
    }

    fn per(self, count: f64) -> Self {
        let [compute_usd, disk_usd, total_usd] = [self.compute_usd, self.disk_usd, self.total_usd]
            .map(|usd| Some(usd? / count).filter(|it| it.is_finite()));
        Self {
            compute_usd,
            disk_usd,
            total_usd,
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

    pub(super) fn noting(self, note: &str) -> Self {
        Self {
            note: Some(note.to_owned()),
            ..self
        }
    }

    pub(super) fn free(self, why: &str) -> Self {
        let [compute_usd, disk_usd, total_usd] = [Some(0.0); 3];
        Self {
            amounts: Amounts {
                compute_usd,
                disk_usd,
                total_usd,
            },
            ..self.noting(why)
        }
    }

    /// As the sum of these.
    pub(super) fn of(self, parts: Vec<Self>) -> Self {
        let busy = parts
            .iter()
            .filter_map(|it| it.gpu_utilization_percent.zip(it.duration_s));
        Self {
            amounts: Amounts::of(&parts.iter().collect::<Vec<_>>()),
            complete: parts.iter().all(|it| it.complete),
            duration_s: sum(parts.iter().map(|it| it.duration_s)),
            gpu_utilization_percent: mean(busy),
            idle_gpu_usd: sum(parts.iter().map(|it| it.idle_gpu_usd)),
            parts,
            ..self
        }
    }

    /// As the sum of these trials.
    pub(super) fn of_trials(self, trials: Vec<Self>) -> Self {
        let started: Vec<_> = trials.iter().filter(|it| it.duration_s.is_some()).collect();
        let finished: Vec<_> = started
            .iter()
            .copied()
            .filter(|it| it.state == "SUCCEEDED")
            .collect();
        let hours = sum(started.iter().map(|it| it.duration_s)).unwrap_or(0.0) / 3600.0;
        let tuning = Tuning {
            started_trials: started.len(),
            finished_trials: finished.len(),
            per_trial: Amounts::of(&started).per(started.len() as f64),
            per_finished_trial: Amounts::of(&finished).per(finished.len() as f64),
            per_trial_hour: Amounts::of(&started).per(hours),
        };
        Self {
            tuning: Some(tuning),
            ..self.of(trials)
        }
    }

    fn write(&self, depth: usize, table: &mut Table) {
        let Amounts {
            compute_usd,
            disk_usd,
            total_usd,
        } = self.amounts;
        let busy = self
            .gpu_utilization_percent
            .map_or("-".to_owned(), |it| format!("{it:.0}%"));
        let about = [
            self.name.clone(),
            self.state.to_lowercase(),
            self.duration_s.map_or("-".to_owned(), cell::duration),
        ];
        let row = table.row(
            about
                .into_iter()
                .chain([compute_usd, disk_usd, total_usd].map(cell::usd))
                .chain([busy]),
        );
        (row.depth, row.note) = (depth, self.note.clone().unwrap_or_default());
        self.parts
            .iter()
            .for_each(|part| part.write(depth + 1, table));
    }
}

impl Display for Bill {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (mut page, whole) = (Page::default(), &self.whole);
        let Amounts {
            compute_usd,
            disk_usd,
            total_usd,
        } = whole.amounts;
        match total_usd {
            Some(_) => page.say(format!(
                "{}{}: {} for machines and {} for disks. Billing begins before a job's start, so it may be more.",
                cell::usd(total_usd),
                if whole.complete { "" } else { ", without what could not be priced" },
                cell::usd(compute_usd),
                disk_usd.map_or("an unknown sum".to_owned(), |_| cell::usd(disk_usd)),
            )),
            None if whole.complete => page.say("There is no cost to give, as the work has not started."),
            None => page.say("The cost is unknown."),
        };
        if whole.idle_gpu_usd.is_some() {
            page.say(format!(
                "{} was paid for idle GPUs.",
                cell::usd(whole.idle_gpu_usd)
            ));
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
        whole.parts.iter().for_each(|job| job.write(0, &mut table));
        page.section("").table(table).section("");
        for (job, tuning) in whole
            .parts
            .iter()
            .filter_map(|job| Some((job, job.tuning.as_ref()?)))
        {
            let [each, finished, hour] = [
                tuning.per_trial,
                tuning.per_finished_trial,
                tuning.per_trial_hour,
            ]
            .map(|it| cell::usd(it.total_usd));
            if tuning.per_trial.total_usd.is_some() {
                page.say(format!(
                    "`{}`: {each} for each of {} trials, {finished} for each of the {} that finished, and {hour} a trial hour.",
                    job.name, tuning.started_trials, tuning.finished_trials
                ));
            }
        }
        for gap in &self.unpriced {
            page.say(format!("Not priced: {gap}."));
        }
        for (
            name,
            Price {
                usd_per_hour,
                origin,
            },
        ) in &self.prices
        {
            page.say(format!(
                "`{name}` is {} an hour, {origin}.",
                cell::usd(Some(*usd_per_hour))
            ));
        }
        page.fmt(f)
    }
}
