//! A sweep's results as text, JSON, CSV and HTML.

use std::fmt::{self, Display, Formatter};

use candle_meter_analysis::{Column, Page, Table, cell};
use candle_meter_report::document;
use serde_json::{Number, Value, json};

use super::Study;
use super::analysis::Row;
use super::sample::Sample;
use crate::Error;

const FIELDS: [&str; 16] = [
    "power_cap",
    "clock_lock_gpu",
    "ramp_enabled",
    "ramp_start_w",
    "ramp_end_w",
    "trials",
    "failed_trials",
    "energy_basis",
    "compared_per",
    "unit_time_s",
    "unit_energy_j",
    "is_best",
    "on_front",
    "within_noise_of_best",
    "cap_bound",
    "notes",
];
const ENDINGS: [&str; 9] = [
    "duration_s",
    "energy_j",
    "_avg_w",
    "_peak_w",
    "_per_s",
    "kg_co2e",
    "_low",
    "_high",
    "time_s",
];

/// Whether a varied name could be that of a field.
pub(super) fn is_reserved(name: &str) -> bool {
    FIELDS.contains(&name) || ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// A row's fields, which are the same for every row and in the same order.
fn fields(study: &Study, index: usize) -> Vec<(String, Value)> {
    let (row, setting) = (&study.rows[index], &study.rows[index].setting);
    // A value is a number only if it is written as JSON would write it, so `007` stays as it is.
    let typed = |text: &String| match text.parse::<Number>() {
        Ok(number) if text.len() <= 15 => Value::Number(number),
        _ => json!(text),
    };
    let mut fields: Vec<_> = setting
        .values
        .iter()
        .map(|(name, value)| (name.clone(), typed(value)))
        .collect();
    let values = [
        json!(setting.power_cap),
        json!(setting.clock_lock),
        json!(setting.ramp.is_some()),
        json!(setting.ramp.map(|it| it.0[0])),
        json!(setting.ramp.map(|it| it.0[1])),
        json!(row.trials.len()),
        json!(row.failures),
        json!(row.basis()),
        json!(study.unit),
        json!(row.time_s.map(|it| it.mean)),
        json!(row.energy_j.map(|it| it.mean)),
        json!(study.best == Some(index)),
        json!(row.is_on_front),
        json!(row.is_within_noise),
        json!(row.cap_bound()),
        json!(study.notes(row).join("; ")),
    ];
    fields.extend(FIELDS.map(String::from).into_iter().zip(values));
    let mut prefixes = Vec::new();
    for phase in std::iter::once(None).chain(study.phases.iter().map(|it| Some(&**it))) {
        let mut prefix = phase.map_or(String::new(), |it| {
            it.replace(|c: char| !c.is_alphanumeric(), "_") + "_"
        });
        while prefixes.contains(&prefix) || prefix == "unit_" {
            prefix.push('_');
        }
        for (name, sample) in row.figures(phase) {
            for (ending, side) in [("", 0.0), ("_low", -1.0), ("_high", 1.0)] {
                let figure = sample.and_then(|it| {
                    Some(
                        it.mean
                            + if side == 0.0 {
                                0.0
                            } else {
                                side * it.margin()?
                            },
                    )
                });
                fields.push((
                    format!("{prefix}{name}{ending}"),
                    json!(figure.map(|it| it.max(0.0))),
                ));
            }
        }
        prefixes.push(prefix);
    }
    fields
}

/// An array with an object for each setting.
pub fn json(study: &Study) -> Value {
    (0..study.rows.len())
        .map(|index| Value::from_iter(fields(study, index)))
        .collect()
}

/// The same fields as columns.
pub fn csv(study: &Study) -> Result<String, Error> {
    let mut table = csv::Writer::from_writer(Vec::new());
    let written = (0..study.rows.len()).try_for_each(|index| {
        let fields = fields(study, index);
        if index == 0 {
            table.write_record(fields.iter().map(|(name, _)| name))?;
        }
        table.write_record(fields.iter().map(|(_, value)| match value {
            Value::Null => String::new(),
            Value::String(text) => cell::spreadsheet(text),
            other => other.to_string(),
        }))
    });
    written.map_err(std::io::Error::from)?;
    Ok(String::from_utf8_lossy(&table.into_inner().map_err(|it| it.into_error())?).into_owned())
}

/// One file, with a chart of energy against time.
pub fn html(study: &Study) -> String {
    let point = |row: &Row| {
        let (time, energy) = row.time_s.zip(row.energy_j)?;
        Some(
            json!({"label": row.setting.to_string(), "time": time.mean, "energy": energy.mean, "margin": energy.margin(), "front": row.is_on_front}),
        )
    };
    let (points, mut tables) = (
        study.rows.iter().filter_map(point).collect::<Vec<_>>(),
        Page::default(),
    );
    study.tables(&mut tables);
    let data = json!({"verdict": study.verdict(), "remarks": study.remarks(), "unit": study.unit, "points": points, "tables": tables});
    document(include_str!("sweep.js"), &data)
}

impl Display for Study {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut page = Page::default();
        page.say(self.verdict());
        for remark in self.remarks() {
            page.say(remark);
        }
        self.tables(&mut page);
        page.fmt(f)
    }
}

fn with_margin(sample: Option<Sample>, show: impl Fn(f64) -> String) -> String {
    let Some(sample) = sample else {
        return "-".to_owned();
    };
    match sample.margin() {
        Some(margin) if sample.mean > 0.0 => format!(
            "{} ±{:.0}%",
            show(sample.mean),
            (100.0 * margin / sample.mean).ceil()
        ),
        _ => show(sample.mean),
    }
}

impl Study {
    fn tables(&self, page: &mut Page) {
        let joules = |joules| cell::metric(Some(joules), "J");
        let columns = [("trials", 6), ("time", 15), ("energy", 14), ("of best", 8)];
        let mut table = Table::new(
            Column::names(format!("Per {}, with 95% intervals", self.unit), 36),
            columns,
        );
        let best_j = self.best.and_then(|index| self.rows[index].energy_j);
        for (index, row) in self.rows.iter().enumerate() {
            let share = row
                .energy_j
                .zip(best_j)
                .map(|(own, best)| format!("{:.2}×", own.mean / best.mean));
            let cells = [
                row.setting.to_string(),
                row.trials.len().to_string(),
                with_margin(row.time_s, cell::duration),
                with_margin(row.energy_j, joules),
                share.unwrap_or_default(),
            ];
            table.row(cells).note = match row.is_on_front {
                _ if self.best == Some(index) => "best".to_owned(),
                true => "on the front".to_owned(),
                false => String::new(),
            };
        }
        page.section("Settings").table(table);
        for (row, notes) in self
            .rows
            .iter()
            .map(|row| (row, self.notes(row)))
            .filter(|it| !it.1.is_empty())
        {
            page.say(format!("`{}`: {}.", row.setting, notes.join("; ")));
        }

        page.section("Phases");
        for phase in &self.phases {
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
                let [time, energy, mean_w, peak_w, samples, _, kg] =
                    row.figures(Some(phase)).map(|it| it.1);
                let [mean_w, peak_w] =
                    [mean_w, peak_w].map(|it| cell::metric(it.map(|it| it.mean), "W"));
                let (samples, kg) = (
                    with_margin(samples, |it| cell::count(Some(it))),
                    cell::carbon(kg.map(|it| it.mean)),
                );
                table.row([
                    row.setting.to_string(),
                    with_margin(time, cell::duration),
                    with_margin(energy, joules),
                    mean_w,
                    peak_w,
                    samples,
                    kg,
                ]);
            }
            page.table(table);
            if self
                .rows
                .iter()
                .any(|row| row.in_phase(Some(phase)).any(|it| it.too_short))
            {
                page.say(
                    "It is too short for the sensors, so its energy is a share of that around it.",
                );
            }
            page.section("");
        }
    }
}
