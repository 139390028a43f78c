//! The report of `candle-meter cost`: the cost of one or several stored runs.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use candle_meter_analysis::{Column, Cost, Page, Summary, Table, cell, text};
use candle_meter_record::Tariff;
use serde::Serialize;

use crate::{StoredRun, job};

/// Runs with their costs. Its totals are unknown if any run's is.
#[derive(Default, Serialize)]
pub struct CostReport {
    total_usd: Option<f64>,
    idle_gpu_usd: Option<f64>,
    duration_s: f64,
    runs: Vec<Entry>,
    #[serde(skip)]
    counted: BTreeSet<(String, String)>,
}

#[derive(Serialize)]
struct Entry {
    run: String,
    duration_s: f64,
    complete: bool,
    #[serde(flatten)]
    cost: Cost,
    #[serde(skip)]
    summary: Summary,
}

impl CostReport {
    /// Adds a run at these prices. A run that is added twice counts once.
    pub fn add(&mut self, run: &StoredRun, tariff: &Tariff) {
        let summary = run.summary();
        let key = (run.first().run.id.clone(), summary.run.clone());
        if !self.counted.insert(key) {
            return;
        }
        let cost = job::cost(run.ranks(), tariff, &summary);
        let add = |so_far: Option<f64>, more: Option<f64>| {
            Some(if self.runs.is_empty() { 0.0 } else { so_far? } + more?)
        };
        (self.total_usd, self.idle_gpu_usd) = (
            add(self.total_usd, cost.total_usd),
            add(self.idle_gpu_usd, cost.idle_gpu_usd),
        );
        self.duration_s += summary.duration_s;
        self.runs.push(Entry {
            run: summary.run.clone(),
            duration_s: summary.duration_s,
            complete: summary.complete,
            cost,
            summary,
        });
    }
}

impl Display for CostReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut page = Page::default();
        if let [only] = &self.runs[..] {
            page.paragraph(text::title(&only.summary));
            text::cost::write(&mut page, &only.cost, &only.summary);
            return page.fmt(f);
        }
        let columns = [
            ("time", 9),
            ("an hour", 9),
            ("cost", 10),
            ("idle GPU", 10),
            ("M tokens", 10),
        ];
        let mut table = Table::new(Column::names("Runs", 38), columns);
        let mut prices = BTreeSet::new();
        for entry in &self.runs {
            let (cost, tariff) = (&entry.cost, &entry.cost.tariff);
            let figures = [
                tariff.usd_per_hour,
                cost.total_usd,
                cost.idle_gpu_usd,
                cost.usd_per_million_tokens,
            ];
            let first_cells = [entry.run.clone(), cell::duration(entry.duration_s)];
            let row = table.row(first_cells.into_iter().chain(figures.map(cell::usd)));
            row.note = if entry.complete { "" } else { "so far" }.to_owned();
            if let (Some(name), Some(origin)) = (&tariff.machine, &tariff.price_origin) {
                prices.insert(format!("The price of `{name}` is {origin}."));
            }
            if let Some(reason) = &tariff.unpriced {
                prices.insert(format!("The total is unknown, as {reason}."));
            }
        }
        let totals = [
            cell::duration(self.duration_s),
            String::new(),
            cell::usd(self.total_usd),
            cell::usd(self.idle_gpu_usd),
        ];
        table.row(["total".to_owned()].into_iter().chain(totals));
        page.table(table);
        for price in prices {
            page.paragraph(price);
        }
        page.fmt(f)
    }
}
