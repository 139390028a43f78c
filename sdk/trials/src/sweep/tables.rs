//! A sweep's results as tables, and the text report that has them.

use std::fmt::{self, Display, Formatter};

use candle_meter_analysis::{Column, Page, Table, cell};

use super::estimate::Estimate;
use super::results::SweepResults;

/// So many recorded values fit in a table.
const MAX_VALUES: usize = 3;

impl Display for SweepResults {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut page = Page::default();
        page.paragraph(self.conclusion());
        for caveat in self.caveats() {
            page.paragraph(caveat);
        }
        self.add_tables(&mut page);
        page.fmt(f)
    }
}

impl SweepResults {
    /// Adds the table of settings with their notes, and then a table for each phase.
    pub(super) fn add_tables(&self, page: &mut Page) {
        page.section("Settings").table(self.settings_table());
        for row in &self.rows {
            let notes = self.notes(row);
            if !notes.is_empty() {
                page.paragraph(format!("`{}`: {notes}.", row.setting));
            }
        }
        for (index, names) in self.values.chunks(MAX_VALUES).enumerate() {
            page.section(if index == 0 { "Recorded values" } else { "" })
                .table(self.values_table(names));
        }
        page.section("Phases");
        for phase in &self.phases {
            page.table(self.phase_table(phase));
            let mut trials = self.rows.iter().flat_map(|row| row.metrics(Some(phase)));
            if trials.any(|metrics| metrics.too_short) {
                page.paragraph("This phase is too short for the sensors, so its energy is apportioned from the time around it.");
            }
            page.section("");
        }
    }

    fn settings_table(&self) -> Table {
        let title = format!(
            "{}, with 95% intervals",
            self.objective
                .target_loss()
                .map_or(format!("Per {}", self.unit), |_| "To the target".to_owned())
        );
        let columns = [
            ("trials", 6),
            ("time", 15),
            ("energy", 14),
            (
                if self.objective.value().is_some() {
                    "value"
                } else {
                    "of best"
                },
                8,
            ),
        ];
        let mut table = Table::new(Column::names(title, 36), columns);
        let best_j = self.best.and_then(|index| mean(self.rows[index].energy_j));
        for (index, row) in self.rows.iter().enumerate() {
            let of_best = match mean(row.energy_j).zip(best_j) {
                _ if self.objective.value().is_some() => cell::value(mean(self.score(row))),
                Some((energy_j, best_j)) => format!("{:.2}×", energy_j / best_j),
                None => String::new(),
            };
            let cells = [
                row.setting.to_string(),
                row.trials.len().to_string(),
                with_margin(row.time_s, cell::duration),
                with_margin(row.energy_j, joules),
                of_best,
            ];
            table.row(cells).note = match row.is_on_front {
                _ if self.best == Some(index) => "best".to_owned(),
                true => "Pareto-optimal".to_owned(),
                false => String::new(),
            };
        }
        table
    }

    fn values_table(&self, names: &[String]) -> Table {
        let titles: Vec<_> = names
            .iter()
            .map(|name| cell::name(name, 20).trim_end().to_owned())
            .collect();
        let mut table = Table::new(
            Column::names("Last values", 36),
            titles.iter().map(|title| (&**title, 20)),
        );
        for row in &self.rows {
            let cells = names
                .iter()
                .map(|name| with_margin(row.value(name), |value| cell::value(Some(value))));
            table.row([row.setting.to_string()].into_iter().chain(cells));
        }
        table
    }

    fn phase_table(&self, phase: &str) -> Table {
        let columns = [
            ("time", 14),
            ("energy", 13),
            ("mean", 7),
            ("peak", 7),
            ("samples/s", 11),
            ("emissions", 12),
        ];
        let mut table = Table::new(Column::names(phase, 30), columns);
        for row in &self.rows {
            let [time_s, energy_j, mean_w, peak_w, samples_per_s, _, kg_co2e] =
                row.estimates(Some(phase)).map(|(_, estimate)| estimate);
            table.row([
                row.setting.to_string(),
                with_margin(time_s, cell::duration),
                with_margin(energy_j, joules),
                cell::metric(mean(mean_w), "W"),
                cell::metric(mean(peak_w), "W"),
                with_margin(samples_per_s, |rate| cell::count(Some(rate))),
                cell::carbon(mean(kg_co2e)),
            ]);
        }
        table
    }
}

fn mean(estimate: Option<Estimate>) -> Option<f64> {
    estimate.map(|estimate| estimate.mean)
}

fn joules(joules: f64) -> String {
    cell::metric(Some(joules), "J")
}

/// The mean and its relative margin, such as `7.65 J ±4%`.
fn with_margin(estimate: Option<Estimate>, show: impl Fn(f64) -> String) -> String {
    match estimate.map(|estimate| (estimate.mean, estimate.margin())) {
        Some((mean, Some(margin))) if mean > 0.0 => {
            format!("{} ±{:.0}%", show(mean), (100.0 * margin / mean).ceil())
        }
        Some((mean, _)) => show(mean),
        None => "-".to_owned(),
    }
}
