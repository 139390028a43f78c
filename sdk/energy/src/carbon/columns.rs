//! Finds the time and the intensity in a header, with their zone and unit.

use candle_meter_input::excerpt;
use csv::StringRecord;
use jiff::tz::Offset;

use super::hourly::Fault;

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
    /// One column, or a date's and a time's.
    pub(super) time: Vec<usize>,
    pub(super) zone: Zone,
    pub(super) value: usize,
    /// What turns the column's unit into grams per kWh.
    pub(super) scale: f64,
    /// Whether the header names that unit.
    pub(super) has_unit: bool,
    /// A column with each row's unit.
    unit: Option<usize>,
    pub(super) header: StringRecord,
}

/// What the header says of times that name no offset.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Zone {
    Unstated,
    Fixed(Offset),
    /// A name, which may stand for several offsets.
    Named,
}

struct Name {
    index: usize,
    /// In lower case.
    text: String,
}

impl Columns {
    /// `None` if the line is not the header.
    pub(super) fn find(line: &StringRecord) -> Option<Result<Self, Fault>> {
        let names = line
            .iter()
            .enumerate()
            .map(|(index, text)| Name::new(index, text));
        let (units, names): (Vec<_>, Vec<_>) = names.partition(Name::is_of_units);
        let (values, others): (Vec<_>, Vec<_>) = names.iter().partition(|name| name.is_intensity());

        let times: Vec<_> = others.into_iter().filter(|name| name.is_start()).collect();
        let times = match times[..] {
            [] => return None,
            [date, time] if date.text == "date" && time.text.starts_with("time") => times,
            _ => narrow(times, |name| name.zone() == Zone::Fixed(Offset::UTC))[..1].to_vec(),
        };
        let values = narrow(values, |name| {
            name.contains(&["intensity"]) || name.has_unit()
        });
        // The life cycle's is the scope of the built-in figures for countries.
        let value = match narrow(values, |name| name.contains(&["lca", "life", "actual"]))[..] {
            [] => return None,
            [value] => value,
            ref several => {
                let names = several.iter().map(|name| line[name.index].to_owned());
                return Some(Err(Fault::SeveralColumns(names.collect())));
            }
        };
        let Some(scale) = value.scale() else {
            return Some(Err(Fault::Unit(line[value.index].to_owned())));
        };
        Some(Ok(Self {
            time: times.iter().map(|name| name.index).collect(),
            zone: times.last()?.zone(),
            value: value.index,
            scale,
            has_unit: value.has_unit(),
            unit: narrow(units.iter().collect(), Name::is_intensity)
                .first()
                .map(|name| name.index),
            header: line.clone(),
        }))
    }

    /// What turns a row's figure into grams per kWh, if the row names its unit.
    pub(super) fn own_scale(&self, row: &StringRecord, line: u64) -> Result<Option<f64>, Fault> {
        // A column of units may go by any name.
        let is_a_unit = |cell: &&str| cell.contains(['W', 'w']) && Name::new(0, cell).has_unit();
        let cell = self
            .unit
            .map_or_else(|| row.iter().find(is_a_unit), |index| row.get(index));
        let Some(cell) = cell.filter(|cell| !cell.is_empty()) else {
            return Ok(None);
        };
        let scale = scale_in(cell).filter(|&scale| !self.has_unit || scale == self.scale);
        scale
            .map(Some)
            .ok_or_else(|| Fault::RowUnit(line, excerpt(cell)))
    }
}

/// What turns the unit that `text` names into grams per kWh.
pub(super) fn scale_in(text: &str) -> Option<f64> {
    Some(Name::new(0, text)).filter(Name::has_unit)?.scale()
}

/// Those that `fit`, or all if none does.
fn narrow(names: Vec<&Name>, fit: impl Fn(&Name) -> bool) -> Vec<&Name> {
    let fitting: Vec<_> = names.iter().copied().filter(|name| fit(name)).collect();
    if fitting.is_empty() { names } else { fitting }
}

impl Name {
    fn new(index: usize, text: &str) -> Self {
        let text = text.to_lowercase().replace('₂', "2");
        Self { index, text }
    }

    fn is_of_units(&self) -> bool {
        let ends_so = ["unit", "units", "uom", "unit of measure"]
            .iter()
            .any(|word| self.text.ends_with(word));
        ends_so && !self.has_unit()
    }

    fn contains(&self, parts: &[&str]) -> bool {
        parts.iter().any(|part| self.text.contains(part))
    }

    /// Units are often run together, as in `gCO2eqPerkWh`.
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
        let says_so = self.contains(&["intensity", "co2", "moer", "emission"])
            || ["carbon", "value"].contains(&&*self.text);
        (says_so || self.has_unit()) && !self.has_word(&NOT_INTENSITIES) && !self.contains(&["%"])
    }

    fn is_start(&self) -> bool {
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
