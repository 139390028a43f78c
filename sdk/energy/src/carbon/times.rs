//! Parses the times in a user's CSV file, in the formats that data services and spreadsheets write.

use jiff::Timestamp;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::Offset;

/// Which comes first in a date such as 01/02/2026.
#[derive(Clone, Copy)]
pub(super) enum DateOrder {
    DayFirst,
    MonthFirst,
}

const DATES: [&str; 7] = [
    "%Y-%m-%d", "%Y%m%d", "%d-%b-%y", "%d-%b-%Y", "%b-%d-%Y", "%d-%B-%Y", "%B-%d-%Y",
];
const TIMES: [&str; 4] = ["%H:%M", "%H:%M:%S%.f", "%I:%M %p", "%I:%M:%S %p"];
/// Seconds since 1970 have had ten digits since 2001.
const EPOCH_DIGITS: usize = 10;

/// Parses a time, and tells whether it had a UTC offset. One without is assumed to be at `offset`.
pub(super) fn parse(text: &str, order: DateOrder, offset: Offset) -> Option<(Timestamp, bool)> {
    let text = text.to_uppercase();
    let has_offset = match text.parse::<i64>() {
        Ok(seconds) if text.len() == EPOCH_DIGITS => Timestamp::from_second(seconds).ok(),
        Ok(millis) if text.len() == EPOCH_DIGITS + 3 => Timestamp::from_millisecond(millis).ok(),
        _ => text.parse().ok(),
    };
    if let Some(time) = has_offset {
        return Some((time, true));
    }
    let bare = text.trim_end_matches("UTC").trim_end();
    let civil = bare
        .parse()
        .ok()
        .or_else(|| parse_without_offset(bare, order))?;
    let offset = if bare == text { offset } else { Offset::UTC };
    Some((offset.to_timestamp(civil).ok()?, bare != text))
}

fn parse_without_offset(text: &str, order: DateOrder) -> Option<DateTime> {
    // A spreadsheet may leave out the time at midnight.
    let (date, time) = match text.find(':') {
        Some(colon) => {
            let (date, time) = text.split_at(text[..colon].rfind(' ')?);
            let read = |format| Time::strptime(format, time.trim()).ok();
            (date, TIMES.into_iter().find_map(read)?)
        }
        None => (text, Time::midnight()),
    };
    let short = match order {
        DateOrder::MonthFirst if !date.contains('.') => ["%m-%d-%y", "%m-%d-%Y"],
        _ => ["%d-%m-%y", "%d-%m-%Y"],
    };
    let parts = date
        .split(['-', '/', '.', ' ', ','])
        .filter(|part| !part.is_empty());
    let date = parts.collect::<Vec<_>>().join("-");
    let formats = short.into_iter().chain(DATES);
    let mut dates = formats.filter_map(|format| Date::strptime(format, &date).ok());
    Some(dates.find(|date| date.year() >= 1970)?.to_datetime(time))
}
