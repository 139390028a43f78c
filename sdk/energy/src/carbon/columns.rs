//! Finds the time and the intensity in a header, with their zone and unit.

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
    /// What turns the file's unit into grams per kWh.
    pub(super) scale: f64,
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
        let name = |(index, text): (usize, &str)| Name {
            index,
            text: text.to_lowercase().replace('₂', "2"),
        };
        let names = Vec::from_iter(line.iter().enumerate().map(name));
        let (values, others): (Vec<_>, Vec<_>) = names.iter().partition(|name| name.is_intensity());

        let times = Vec::from_iter(others.into_iter().filter(|name| name.is_start()));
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
            header: line.clone(),
        }))
    }
}

/// Those that `fit`, or all if none does.
fn narrow(names: Vec<&Name>, fit: impl Fn(&Name) -> bool) -> Vec<&Name> {
    let fitting = Vec::from_iter(names.iter().copied().filter(|name| fit(name)));
    if fitting.is_empty() { names } else { fitting }
}

impl Name {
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
