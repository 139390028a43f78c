//! The columns of a table of runs, and each row's cell in them.

use std::collections::BTreeSet;

use candle_meter_analysis::cell;
use candle_meter_record::{LOSS, is_learning_rate};
use jiff::tz::TimeZone;
use serde::Serialize;

use super::row::Row;
use crate::settings::differing;

type Show = fn(Option<f64>) -> String;

/// A column, which has a name by which users sort and filter.
#[derive(Clone, Copy)]
pub(crate) enum Column<'a> {
    Text(&'static str, fn(&Row) -> Option<String>),
    Started,
    Setting(&'a str),
    Value(&'a str),
    Figure(&'static str, fn(&Row) -> Option<f64>, Show),
}

/// A row's entry in a column.
#[derive(Serialize)]
pub(crate) struct Cell {
    pub(super) text: String,
    /// It is sorted by this, if it has one.
    pub(super) number: Option<f64>,
}

const RUN: Column<'_> = Column::Text("run", |row| Some(row.run.clone()));
const STATUS: Column<'_> = Column::Text("status", |row| Some(row.status.to_string()));
const NAME: Column<'_> = Column::Text("name", |row| row.name.clone());
const VERDICT: Column<'_> = Column::Text("verdict", |row| Some(row.verdict.clone()));
const STEPS: Column<'_> = Column::Figure("steps", |row| Some(row.steps? as f64), cell::value);
const STEP_MS: Column<'_> = Column::Figure("step_ms", |row| row.step_ms.median, cell::millis);
const SAMPLES: Column<'_> = Column::Figure("samples_per_s", |row| row.samples_per_s, cell::count);
const TOKENS: Column<'_> = Column::Figure("tokens_per_s", |row| row.tokens_per_s, cell::count);
const ENERGY: Column<'_> = Column::Figure(
    "energy_j",
    |row| row.energy_j,
    |joules| cell::metric(joules, "J"),
);
const COST: Column<'_> = Column::Figure("cost_usd", |row| row.cost_usd, cell::usd);
const DURATION: Column<'_> = Column::Figure(
    "duration_s",
    |row| row.duration_s,
    |seconds| seconds.map(cell::duration).unwrap_or_default(),
);
const CARBON: Column<'_> = Column::Figure("kg_co2e", |row| row.kg_co2e, cell::carbon);

impl<'a> Column<'a> {
    /// Every column that some row has.
    pub(super) fn all(rows: &'a [Row]) -> Vec<Self> {
        let settings: BTreeSet<_> = rows.iter().flat_map(|row| row.settings.keys()).collect();
        let own = [
            RUN,
            Self::Started,
            STATUS,
            NAME,
            STEPS,
            STEP_MS,
            Self::Value(LOSS),
            SAMPLES,
            TOKENS,
            ENERGY,
            COST,
            DURATION,
            CARBON,
        ];
        (own.into_iter())
            .chain(value_names(rows).into_iter().map(Self::Value))
            .chain(settings.into_iter().map(|name| Self::Setting(name)))
            .chain([VERDICT])
            .collect()
    }

    /// Those that a table shows, with at most so many `settings` and `values`.
    pub(crate) fn shown(rows: &'a [Row], [settings, values]: [usize; 2]) -> Vec<Self> {
        let readable = rows.iter().filter(|row| row.name.is_some());
        let differing = differing(readable.map(|row| &row.settings));
        // Its last value is where its schedule ended. The setting `lr` is its peak.
        let names = value_names(rows)
            .into_iter()
            .filter(|name| !is_learning_rate(name));
        let has_sequences = rows.iter().any(|row| row.tokens_per_s > row.samples_per_s);
        ([RUN, Self::Started, STATUS].into_iter())
            .chain(differing.into_iter().take(settings).map(Self::Setting))
            .chain([STEPS, STEP_MS, Self::Value(LOSS)])
            .chain(names.take(values).map(Self::Value))
            .chain([if has_sequences { TOKENS } else { SAMPLES }, ENERGY, COST])
            .filter(|column| rows.iter().any(|row| column.cell(row).is_some()))
            .collect()
    }

    pub(crate) fn name(self) -> &'a str {
        match self {
            Self::Text(name, _) | Self::Figure(name, ..) => name,
            Self::Started => "started",
            Self::Setting(name) | Self::Value(name) => name,
        }
    }

    /// Its name for a reader, who sees the unit in each cell.
    pub(crate) fn title(self) -> &'a str {
        match self {
            Self::Figure("step_ms", ..) => "step ms",
            Self::Figure("samples_per_s", ..) => "samples/s",
            Self::Figure("tokens_per_s", ..) => "tokens/s",
            Self::Figure("energy_j", ..) => "energy",
            Self::Figure("cost_usd", ..) => "cost",
            Self::Figure("duration_s", ..) => "duration",
            Self::Figure("kg_co2e", ..) => "emissions",
            _ => self.name(),
        }
    }

    pub(crate) fn is_text(self) -> bool {
        !matches!(self, Self::Value(_) | Self::Figure(..))
    }

    pub(super) fn is_status(self) -> bool {
        matches!(self, Self::Text("status", _))
    }

    pub(crate) fn cell(self, row: &Row) -> Option<Cell> {
        let figure = |number: Option<f64>, show: Show| number.map(|_| (show(number), number));
        let (text, number) = match self {
            Self::Text(_, text) => (text(row)?, None),
            Self::Started => {
                let local = TimeZone::system().to_datetime(row.started?);
                (
                    local.strftime("%F %R").to_string(),
                    Some(row.started?.as_duration().as_secs_f64()),
                )
            }
            Self::Setting(name) => row
                .settings
                .get(name)
                .map(|text| (text.clone(), parse_number(text)))?,
            Self::Value(LOSS) => figure(row.loss.last, cell::value)?,
            Self::Value(name) => figure(row.values.get(name)?.last, cell::value)?,
            Self::Figure(_, number, show) => figure(number(row), show)?,
        };
        Some(Cell { text, number })
    }
}

/// The losses of phases come first.
fn value_names(rows: &[Row]) -> Vec<&str> {
    let names = rows.iter().flat_map(|row| row.values.keys());
    let names: BTreeSet<_> = names
        .map(|name| (!name.ends_with("/loss"), name.as_str()))
        .collect();
    names.into_iter().map(|(_, name)| name).collect()
}

/// It may end in k, M or G, as a count in a table does.
pub(super) fn parse_number(text: &str) -> Option<f64> {
    let mut units = [("", 1.0), ("k", 1e3), ("M", 1e6), ("G", 1e9)].into_iter();
    units.find_map(|(suffix, size)| {
        Some(size * text.trim().strip_suffix(suffix)?.parse::<f64>().ok()?)
    })
}
