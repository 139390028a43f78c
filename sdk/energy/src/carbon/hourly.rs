//! A user's CSV file of intensities over time.

use std::io;
use std::path::Path;

use candle_meter_input::{excerpt, find_header, read_text};
use candle_meter_record::Hourly;
use csv::StringRecord;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};

use super::MAX_G_PER_KWH;
use super::columns::{Columns, Zone, scale_in};
use super::times::{self, Order};

/// Two years of Electricity Maps' rows at five minutes are 30 MB.
const MAX_BYTES: u64 = 32 << 20;
const MAX_ROWS: usize = 500_000;
const SUMS: [&str; 4] = ["total", "sum", "mean", "average"];
const NO_VALUE: [&str; 8] = ["", "-", "na", "n/a", "#n/a", "nan", "null", "none"];

/// Each message goes on from "the setting names this file, but".
#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("it cannot be read: {0}")]
    Io(#[from] io::Error),
    #[error("it is not valid CSV: {0}")]
    Csv(#[from] csv::Error),
    #[error("it is over the limit of 32 MiB or 500,000 rows: keep only the dates of the run")]
    TooLarge,
    #[error(
        "it has no header that names a starting time and an intensity, as `timestamp,g_co2e_per_kwh` does"
    )]
    NoHeader,
    #[error("more than one of its columns could be the intensity: keep one of {0:?}")]
    SeveralColumns(Vec<String>),
    #[error("the unit of its column {0:?} is unclear: name one such as g/kWh, kg/MWh or lb/MWh")]
    Unit(String),
    #[error(
        "line {0} has the unit {1:?}, which is unclear or not the header's: name one such as g/kWh"
    )]
    RowUnit(u64, String),
    #[error(
        "a line above its header names a unit: put it in the header, as in `intensity (lb/MWh)`"
    )]
    UnitInTitle,
    #[error(
        "its times are in a local zone: give their offset, as in `Time (UTC+1)` or 14:00+01:00"
    )]
    Zone,
    #[error("line {0} has {1:?} for a time: write it as 2026-03-01T14:00Z")]
    Time(u64, String),
    #[error("line {0} has {1:?}, whose day and month could be either way round: write 2026-03-01")]
    DayOrMonth(u64, String),
    #[error("line {0} has {1:?} for an intensity, which must be from 0 to 5000 g per kWh")]
    Value(u64, String),
    #[error("line {0} has {1:?}, whose comma could mark decimals or thousands: write a point")]
    Comma(u64, String),
    #[error("line {0} has more cells than the header: put a number with a comma in quotes")]
    Ragged(u64),
    #[error("it has two intensities for {0}: keep one zone, and give local times their offset")]
    Twice(Timestamp),
    #[error("it has no rows")]
    Empty,
    #[error("none of its rows, from {first} to {last}, covers the run's start at {started:.0}")]
    Elsewhen {
        first: Timestamp,
        last: Timestamp,
        started: Timestamp,
    },
}

struct Row {
    line: u64,
    time: String,
    value: String,
    /// From its own unit to grams per kWh.
    scale: Option<f64>,
}

/// The rows from the one that covers `started` on.
pub(super) fn read(path: &Path, started: Timestamp) -> Result<Hourly, Fault> {
    let (columns, rows) = table(&read_text(path, MAX_BYTES)?.ok_or(Fault::TooLarge)?)?;
    let (times, zoned) = match columns.zone {
        Zone::Fixed(offset) => times(&rows, offset)?,
        _ => times(&rows, Offset::UTC)?,
    };
    if !zoned && columns.zone == Zone::Named {
        return Err(Fault::Zone);
    }
    let mut rows: Vec<_> = times
        .into_iter()
        .zip(values(&rows, columns.scale)?)
        .collect();
    rows.sort_by_key(|(time, _)| *time);
    rows.dedup();

    let gaps = rows
        .windows(2)
        .map(|pair| (pair[1].0.duration_since(pair[0].0), pair[0].0));
    let holds = match gaps.min() {
        Some((SignedDuration::ZERO, time)) => return Err(Fault::Twice(time)),
        Some((shortest, _)) => shortest.max(SignedDuration::from_hours(1)),
        None => SignedDuration::from_hours(1),
    };
    let (&(first, _), &(last, _)) = rows.first().zip(rows.last()).ok_or(Fault::Empty)?;
    rows.drain(
        ..rows
            .partition_point(|(time, _)| *time <= started)
            .saturating_sub(1),
    );

    let (file, column) = (
        path.file_name().unwrap_or_default(),
        &columns.header[columns.value],
    );
    let mut source = format!("{:?} in {}", excerpt(column), file.display());
    if !zoned && columns.zone == Zone::Unstated {
        source += ", its times taken as UTC";
    }
    let hourly = Hourly {
        source,
        holds,
        rows,
    };
    match hourly.at(started) {
        Some(_) => Ok(hourly),
        None => Err(Fault::Elsewhen {
            first,
            last,
            started,
        }),
    }
}

fn table(text: &str) -> Result<(Columns, Vec<Row>), Fault> {
    let table = find_header(text, |line| Columns::find(&line)).ok_or(Fault::NoHeader)?;
    let (columns, mut rows) = (table.header?, Vec::new());
    for record in table.rows {
        let record = record?;
        if record != columns.header {
            rows.extend(columns.row(&record)?);
        }
        if rows.len() > MAX_ROWS {
            return Err(Fault::TooLarge);
        }
    }
    // A merged cell has the unit in its first row only.
    let mut scale = rows.iter().find_map(|row| row.scale);
    for row in &mut rows {
        scale = row.scale.or(scale);
        row.scale = scale;
    }
    let header_start = columns.header.position().map_or(0, csv::Position::byte);
    let mut titles = text
        .get(..header_start as usize)
        .unwrap_or_default()
        .lines()
        .filter_map(scale_in);
    if !columns.has_unit && scale.is_none() && titles.any(|scale| scale != columns.scale) {
        return Err(Fault::UnitInTitle);
    }
    Ok((columns, rows))
}

impl Columns {
    /// `None` for a line with no figure: a blank one, a note, or an hour that was not measured.
    fn row(&self, record: &StringRecord) -> Result<Option<Row>, Fault> {
        let line = record.position().map_or(0, csv::Position::line);
        let cell = |index: &usize| record.get(*index).unwrap_or_default();
        let value = cell(&self.value);
        let is_note = cell(&0).starts_with('#') || SUMS.contains(&&*cell(&0).to_lowercase());
        if is_note || NO_VALUE.contains(&&*value.to_lowercase()) {
            return Ok(None);
        }
        if record
            .iter()
            .skip(self.header.len())
            .any(|cell| !cell.is_empty())
        {
            return Err(Fault::Ragged(line));
        }
        Ok(Some(Row {
            line,
            time: self.time.iter().map(cell).collect::<Vec<_>>().join(" "),
            value: value.to_owned(),
            scale: self.own_scale(record, line)?,
        }))
    }
}

/// The times, and whether they all named their offset. One order of day and month must fit them all.
fn times(rows: &[Row], offset: Offset) -> Result<(Vec<Timestamp>, bool), Fault> {
    let read = |order| -> Result<Vec<_>, &Row> {
        rows.iter()
            .map(|row| times::parse(&row.time, order, offset).ok_or(row))
            .collect()
    };
    let times = match (read(Order::DayFirst), read(Order::MonthFirst)) {
        (Ok(one), Ok(other)) => match (0..rows.len()).find(|&row| one[row] != other[row]) {
            Some(row) => return Err(Fault::DayOrMonth(rows[row].line, excerpt(&rows[row].time))),
            None => one,
        },
        (Ok(times), Err(_)) | (Err(_), Ok(times)) => times,
        (Err(one), Err(other)) => {
            let row = std::cmp::max_by_key(one, other, |row| row.line);
            return Err(Fault::Time(row.line, excerpt(&row.time)));
        }
    };
    let zoned = times.iter().all(|(_, zoned)| *zoned);
    Ok((times.into_iter().map(|(time, _)| time).collect(), zoned))
}

fn values(rows: &[Row], scale: f64) -> Result<Vec<f64>, Fault> {
    let shows_decimal_comma = |row: &Row| {
        row.value.contains(',') && !row.value.contains('.') && !may_group_thousands(&row.value)
    };
    let has_decimal_commas = rows.iter().any(shows_decimal_comma);
    let has_decimal_points = rows.iter().any(|row| row.value.contains('.'));
    let read = |row: &Row| {
        let plain = match (has_decimal_commas, has_decimal_points) {
            (true, false) => row.value.replace(',', "."),
            (false, true) => row.value.replace(',', ""),
            _ if row.value.contains(',') => {
                return Err(Fault::Comma(row.line, excerpt(&row.value)));
            }
            _ => row.value.clone(),
        };
        let g_per_kwh = plain
            .parse()
            .map(|value: f64| value * row.scale.unwrap_or(scale))
            .ok();
        (g_per_kwh.filter(|value| (0.0..=MAX_G_PER_KWH).contains(value)))
            .ok_or_else(|| Fault::Value(row.line, excerpt(&row.value)))
    };
    rows.iter().map(read).collect()
}

/// Whether a number is written as 1,234 is.
pub(super) fn may_group_thousands(number: &str) -> bool {
    let parts = number.split_once(',');
    parts.is_some_and(|(whole, rest)| whole.len() == 1 && whole != "0" && rest.len() == 3)
}
