//! Parses the date of a price, in any of the ways that people and spreadsheets write it.

use candle_meter_input::{Error, excerpt, require};
use jiff::civil::Date;

const FORMATS: [&str; 12] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%Y%m%d",
];

/// Rewrites a day in ISO 8601. Other text, such as a month, is kept as it is.
pub(crate) fn normalize_date(text: &str) -> Result<String, Error> {
    let readings: Vec<Date> = FORMATS
        .iter()
        .filter_map(|format| Date::strptime(format, text).ok())
        .filter(|day| day.year() > 1999)
        .chain(text.parse().ok())
        .chain(from_serial_number(text))
        .collect();
    require!(
        readings.iter().all(|day| *day == readings[0]),
        "its date {text} could have the day or the month first: write it as 2026-07-30"
    );
    Ok(readings
        .first()
        .map_or_else(|| excerpt(text), Date::to_string))
}

/// Reads a spreadsheet's number for a day of this century, which a cell shows if it loses its
/// format.
fn from_serial_number(text: &str) -> Option<Date> {
    let days: i32 = text.parse().ok()?;
    let since = jiff::Span::new().try_days(days).ok()?;
    let day = jiff::civil::date(1899, 12, 30).checked_add(since).ok();
    day.filter(|_| (36_526..73_051).contains(&days))
}
