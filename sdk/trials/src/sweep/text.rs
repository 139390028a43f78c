//! A sweep's results in words and tables: the conclusion, what could make it misleading, and each
//! setting's numbers. The HTML page shows the same parts.

use std::fmt::{self, Display, Formatter};

use candle_meter_analysis::{Column, Page, Table, cell};
use candle_meter_record::Basis;

use super::estimate::Estimate;
use super::results::{Row, SweepResults, WorkUnit};
use crate::statistics::median;

/// A trial's idle power has shifted if it differs from the median by this fraction, and by at least
/// [`IDLE_SHIFT_W`].
const IDLE_SHIFT: f64 = 0.15;
const IDLE_SHIFT_W: f64 = 2.0;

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
    /// Names the best setting, and compares it with the fastest.
    pub(super) fn conclusion(&self) -> String {
        let Some((best, fastest)) = self.best.zip(self.fastest) else {
            return "No setting has a result.".to_owned();
        };
        let (best, fastest) = (&self.rows[best], &self.rows[fastest]);
        let limit = match self.max_slowdown {
            Some(slowdown) => format!(" at a slowdown of at most {}", cell::share(slowdown, 1.0)),
            None => String::new(),
        };
        let ratio = |get: fn(&Row) -> Option<Estimate>| Some(get(best)?.mean / get(fastest)?.mean);
        let comparison = match ratio(|row| row.energy_j).zip(ratio(|row| row.time_s)) {
            Some((energy, time)) if self.best != self.fastest => format!(
                "That is {} less than the fastest, `{}`, for {} more time.",
                cell::share(1.0 - energy, 1.0),
                fastest.setting,
                cell::share(time - 1.0, 1.0)
            ),
            _ => "It is also the fastest.".to_owned(),
        };
        let (setting, unit) = (&best.setting, self.unit);
        let energy = cell::metric(mean(best.energy_j), "J");
        format!("`{setting}` uses the least energy{limit}: {energy} per {unit}. {comparison}")
    }

    /// How far the conclusion can be trusted.
    pub(super) fn caveats(&self) -> Vec<String> {
        let mut caveats: Vec<_> = self.significance().into_iter().collect();
        let (unit, rows) = (self.unit, &self.rows);
        if unit != WorkUnit::Run {
            caveats.push(format!("The settings do different amounts of work, so they are compared per {unit}. The model may not learn as much per {unit} in each."));
        }
        if rows.iter().any(|row| row.basis() == Some(Basis::Modelled)) {
            caveats.push("Energy is only modelled from processor time, because no sensor could be read. It does not reflect changes in power draw.".to_owned());
        }
        if rows.iter().any(|row| self.shifted_idle_w(row).is_some()) {
            let median = cell::metric(self.median_idle_w(), "W");
            caveats.push(format!("Idle power shifted from its median of {median} in some trials, so the machine was not in a steady state."));
        }
        caveats
    }

    /// Whether the other settings' energy differs significantly from the best's.
    fn significance(&self) -> Option<String> {
        let others: Vec<_> = (self.rows.iter().enumerate())
            .filter(|(index, row)| Some(*index) != self.best && row.energy_j.is_some())
            .map(|(_, row)| row.is_within_noise)
            .collect();
        let close = others.iter().flatten().filter(|&&within| within).count();
        Some(match (close, others.len()) {
            (_, 0) => return None,
            _ if others.contains(&None) => {
                "A setting ran only once, so its noise is unknown. Raise --repeats.".to_owned()
            }
            (0, _) => "Every other setting's energy differs from it by more than noise.".to_owned(),
            (_, total) => format!(
                "The difference is within noise for {close} of the {total} other settings. More repeats may settle it."
            ),
        })
    }

    /// The caveats about one setting, joined by semicolons. It is empty if there are none.
    pub(super) fn notes(&self, row: &Row) -> String {
        let (failed, total) = (row.failures, row.failures + row.trials.len());
        let peak = cell::metric(row.gpu_peak_w(), "W");
        let shifted_idle =
            |watts| format!("idle power shifted to {}", cell::metric(Some(watts), "W"));
        let is_too_short = row.metrics(None).any(|metrics| metrics.too_short);
        let notes = [
            (failed > 0).then(|| format!("{failed} of {total} trials failed")),
            (row.is_within_noise == Some(true)).then(|| "within noise of the best".to_owned()),
            (row.reached_cap() == Some(false))
                .then(|| format!("the power cap was never reached: the GPU peaked at {peak}")),
            self.shifted_idle_w(row).map(shifted_idle),
            is_too_short.then(|| "too short for the sensors".to_owned()),
        ];
        notes.into_iter().flatten().collect::<Vec<_>>().join("; ")
    }

    fn median_idle_w(&self) -> Option<f64> {
        let trials = self.rows.iter().flat_map(|row| &row.trials);
        median(trials.filter_map(|trial| trial.idle_w))
    }

    /// The idle power of the first trial of `row` in which it was far from the median.
    fn shifted_idle_w(&self, row: &Row) -> Option<f64> {
        let median_w = self.median_idle_w()?;
        let mut idle_w = row.trials.iter().filter_map(|trial| trial.idle_w);
        idle_w.find(|watts| (watts - median_w).abs() > (IDLE_SHIFT * median_w).max(IDLE_SHIFT_W))
    }

    /// Adds the table of settings with their notes, and then a table for each phase.
    pub(super) fn add_tables(&self, page: &mut Page) {
        page.section("Settings").table(self.settings_table());
        for row in &self.rows {
            let notes = self.notes(row);
            if !notes.is_empty() {
                page.paragraph(format!("`{}`: {notes}.", row.setting));
            }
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
        let title = format!("Per {}, with 95% intervals", self.unit);
        let columns = [("trials", 6), ("time", 15), ("energy", 14), ("of best", 8)];
        let mut table = Table::new(Column::names(title, 36), columns);
        let best_j = self.best.and_then(|index| mean(self.rows[index].energy_j));
        for (index, row) in self.rows.iter().enumerate() {
            let of_best = match mean(row.energy_j).zip(best_j) {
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
