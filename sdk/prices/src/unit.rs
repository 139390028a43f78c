//! Parses the unit of a price in a CSV file, such as `month` or `per GPU-hour`.

use candle_meter_input::{Error, excerpt, invalid, require};

/// The words for each period, and its hours. A month is a twelfth of a year, as in the clouds'
/// calculators.
const PERIODS: [(&[&str], f64); 7] = [
    (&["s", "sec", "second", "seconds"], 1.0 / 3600.0),
    (&["min", "minute", "minutes"], 1.0 / 60.0),
    (&["h", "hr", "hrs", "hour", "hours", "hourly"], 1.0),
    (&["d", "day", "days", "daily"], 24.0),
    (&["wk", "week", "weeks", "weekly"], 168.0),
    (&["mo", "month", "months", "monthly"], 730.0),
    (
        &["yr", "year", "years", "yearly", "annual", "annually"],
        8760.0,
    ),
];
/// Words of a unit that do not change the price.
#[rustfmt::skip]
const IGNORED: [&str; 17] = [
    "1", "a", "an", "core", "dollar", "dollars", "gb", "gib", "giby", "instance", "machine", "node", "per",
    "us", "usd", "vcpu", "vm",
];

/// Whether `text` mentions a period other than an hour, as `monthly` and `USD per day` do.
pub(crate) fn names_another_period(text: &str) -> bool {
    let others = PERIODS.iter().filter(|(_, hours)| *hours != 1.0);
    let is_period =
        |word: &str| word.len() > 2 && others.clone().any(|(words, _)| words.contains(&word));
    text.to_lowercase()
        .split([' ', '/', '(', ')', ',', ';', '\t', '\r', '\n'])
        .any(is_period)
}

/// What a price pays for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Unit {
    /// `None` if no period is given.
    pub(crate) hours: Option<f64>,
    pub(crate) is_per_gpu: bool,
}

impl Unit {
    /// Reads cells such as `month`, `USD/h` and `per GPU-hour`.
    pub(crate) fn parse<'a>(cells: impl Iterator<Item = &'a str>) -> Result<Self, Error> {
        let mut unit = Self::default();
        for cell in cells {
            let unclear = || {
                invalid!(
                    "its unit {:?} is unclear: write one such as hour, GPU-hour or month",
                    excerpt(cell)
                )
            };
            let lower = cell.to_lowercase();
            let words = lower.split([' ', '/', '-', '_', '.', '$', '(', ')']);
            for word in words.filter(|word| !word.is_empty() && !IGNORED.contains(word)) {
                if word == "gpu" {
                    unit.is_per_gpu = true;
                    continue;
                }
                let (_, hours) = PERIODS
                    .iter()
                    .find(|(words, _)| words.contains(&word))
                    .ok_or_else(unclear)?;
                require!(
                    *unit.hours.get_or_insert(*hours) == *hours,
                    "it has two different units"
                );
            }
        }
        Ok(unit)
    }
}
