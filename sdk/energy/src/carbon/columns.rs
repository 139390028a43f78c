//! Finds the time and intensity columns in the header of a user's CSV file, with their time zone
//! and unit.

use candle_meter_input::excerpt;
use csv::StringRecord;
use jiff::tz::Offset;

use super::file_error::FileError;

const MASSES_G: [(&[&str], f64); 4] = [
    (&["g", "gram", "grams"], 1.0),
    (&["kg"], 1e3),
    (&["t", "tonne", "tonnes"], 1e6),
    (&["lb", "lbs"], 453.592_37),
];
const ENERGIES_KWH: [(&[&str], f64); 3] = [(&["kwh"], 1.0), (&["mwh"], 1e3), (&["gwh"], 1e6)];
const OTHER_UNITS: [&str; 8] = ["mg", "kt", "mt", "ton", "tons", "wh", "mj", "gj"];
const NOT_INTENSITIES: [&str; 5] = ["percent", "percentage", "share", "price", "cost"];
const OTHER_ZONES: [&str; 13] = [
    "local", "cet", "cest", "eet", "bst", "est", "edt", "cst", "cdt", "pst", "pdt", "ist", "jst",
];

pub(super) struct Columns {
    /// One column, or a date column and a time column.
    pub(super) time: Vec<usize>,
    pub(super) zone: Zone,
    pub(super) value: usize,
    /// The factor from the column's unit to grams per kWh.
    pub(super) scale: f64,
    /// Whether the header names that unit.
    pub(super) has_unit: bool,
    /// A column with each row's unit.
    unit: Option<usize>,
    pub(super) header: StringRecord,
}

/// The time zone that the header gives for times without an offset.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Zone {
    Unstated,
    Fixed(Offset),
    /// A zone name such as `CST`, which can mean several offsets.
    Named,
}

struct ColumnName {
    index: usize,
    /// In lower case.
    text: String,
}

impl Columns {
    /// Returns `None` if the line is not the header.
    pub(super) fn find(line: &StringRecord) -> Option<Result<Self, FileError>> {
        let names = line
            .iter()
            .enumerate()
            .map(|(index, text)| ColumnName::new(index, text));
        let (units, names): (Vec<_>, Vec<_>) = names.partition(ColumnName::is_unit_column);
        let (values, others): (Vec<_>, Vec<_>) = names.iter().partition(|name| name.is_intensity());

        let times: Vec<_> = others
            .into_iter()
            .filter(|name| name.is_start_time())
            .collect();
        let times = match times[..] {
            [] => return None,
            [date, time] if date.text == "date" && time.text.starts_with("time") => times,
            _ => prefer(times, |name| name.zone() == Zone::Fixed(Offset::UTC))[..1].to_vec(),
        };
        let values = prefer(values, |name| {
            name.contains(&["intensity"]) || name.has_unit()
        });
        // Prefer life-cycle values, which match the scope of the built-in figures for countries.
        let value = match prefer(values, |name| name.contains(&["lca", "life", "actual"]))[..] {
            [] => return None,
            [value] => value,
            ref several => {
                let names = several.iter().map(|name| line[name.index].to_owned());
                return Some(Err(FileError::SeveralColumns(names.collect())));
            }
        };
        let Some(scale) = value.scale() else {
            return Some(Err(FileError::Unit(line[value.index].to_owned())));
        };
        Some(Ok(Self {
            time: times.iter().map(|name| name.index).collect(),
            zone: times.last()?.zone(),
            value: value.index,
            scale,
            has_unit: value.has_unit(),
            unit: prefer(units.iter().collect(), ColumnName::is_intensity)
                .first()
                .map(|name| name.index),
            header: line.clone(),
        }))
    }

    /// The factor from a row's value to grams per kWh, if the row names its unit.
    pub(super) fn row_scale(
        &self,
        row: &StringRecord,
        line: u64,
    ) -> Result<Option<f64>, FileError> {
        // A unit column can have any name, so without a known one every cell is checked.
        let is_a_unit =
            |cell: &&str| cell.contains(['W', 'w']) && ColumnName::new(0, cell).has_unit();
        let cell = self
            .unit
            .map_or_else(|| row.iter().find(is_a_unit), |index| row.get(index));
        let Some(cell) = cell.filter(|cell| !cell.is_empty()) else {
            return Ok(None);
        };
        let scale = scale_in(cell).filter(|&scale| !self.has_unit || scale == self.scale);
        scale
            .map(Some)
            .ok_or_else(|| FileError::RowUnit(line, excerpt(cell)))
    }
}

/// The factor from the unit that `text` names to grams per kWh.
pub(super) fn scale_in(text: &str) -> Option<f64> {
    Some(ColumnName::new(0, text))
        .filter(ColumnName::has_unit)?
        .scale()
}

/// The preferred names, or all of them if none is preferred.
fn prefer(names: Vec<&ColumnName>, is_preferred: impl Fn(&ColumnName) -> bool) -> Vec<&ColumnName> {
    let preferred: Vec<_> = names
        .iter()
        .copied()
        .filter(|name| is_preferred(name))
        .collect();
    if preferred.is_empty() {
        names
    } else {
        preferred
    }
}

impl ColumnName {
    fn new(index: usize, text: &str) -> Self {
        let text = text.to_lowercase().replace('₂', "2");
        Self { index, text }
    }

    fn is_unit_column(&self) -> bool {
        let endings = ["unit", "units", "uom", "unit of measure"];
        endings.iter().any(|word| self.text.ends_with(word)) && !self.has_unit()
    }

    fn contains(&self, parts: &[&str]) -> bool {
        parts.iter().any(|part| self.text.contains(part))
    }

    /// Whether the name contains one of `words`, even in a compound such as `gCO2eqPerkWh`.
    fn has_word(&self, words: &[&str]) -> bool {
        let runs = self.text.split(|c: char| !c.is_alphanumeric());
        let mut parts =
            runs.flat_map(|run| run.split("co2"))
                .flat_map(|part| match part.ends_with("wh") {
                    true => part.split_once("per").map_or([part, ""], Into::into),
                    false => [part, ""],
                });
        parts.any(|part| words.contains(&part))
    }

    fn unit(&self, units: &[(&[&str], f64)]) -> Option<f64> {
        let named = units.iter().find(|(words, _)| self.has_word(words));
        named.map(|(_, size)| *size)
    }

    fn has_unit(&self) -> bool {
        self.unit(&MASSES_G).and(self.unit(&ENERGIES_KWH)).is_some()
    }

    fn is_intensity(&self) -> bool {
        let has_keyword = self.contains(&["intensity", "co2", "moer", "emission"])
            || ["carbon", "value"].contains(&&*self.text);
        (has_keyword || self.has_unit())
            && !self.has_word(&NOT_INTENSITIES)
            && !self.contains(&["%"])
    }

    fn is_start_time(&self) -> bool {
        self.contains(&["time", "date", "hour", "from", "start", "utc"])
            && !self.has_word(&[
                "end", "ending", "endtime", "until", "to", "timezone", "zone",
            ])
    }

    fn scale(&self) -> Option<f64> {
        match (self.unit(&MASSES_G), self.unit(&ENERGIES_KWH)) {
            _ if self.has_word(&OTHER_UNITS) => None,
            (Some(grams), Some(kwh)) => Some(grams / kwh),
            // WattTime's marginal rate, which is in pounds per MWh.
            (None, None) if self.contains(&["moer"]) => Some(MASSES_G[3].1 / 1e3),
            (None | Some(1.0), None | Some(1.0)) => Some(1.0),
            _ => None,
        }
    }

    fn zone(&self) -> Zone {
        let after = ["utc", "gmt"]
            .iter()
            .find_map(|word| self.text.split_once(word));
        let Some(rest) = after.map(|(_, rest)| rest.replace(' ', "").replace('−', "-")) else {
            return if self.has_word(&OTHER_ZONES) {
                Zone::Named
            } else {
                Zone::Unstated
            };
        };
        let offset = |sign: i32| {
            let clock = rest[1..].trim_end_matches([')', ']']);
            let (hours, minutes) = clock.split_once(':').unwrap_or((clock, "0"));
            let [hours, minutes] =
                [hours, minutes].map(|part| part.parse::<u8>().ok().map(i32::from));
            Offset::from_seconds(sign * 60 * (60 * hours? + minutes?)).ok()
        };
        match rest.chars().next() {
            Some('+') => offset(1).map_or(Zone::Named, Zone::Fixed),
            Some('-') => offset(-1).map_or(Zone::Named, Zone::Fixed),
            _ => Zone::Fixed(Offset::UTC),
        }
    }
}
