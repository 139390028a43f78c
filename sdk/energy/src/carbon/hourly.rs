//! Reads a user's CSV file of carbon intensities over time.

use std::path::Path;

use candle_meter_input::{excerpt, find_header, read_text};
use candle_meter_record::{Hourly, sort};
use csv::StringRecord;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};

use super::columns::{Columns, Zone, scale_in};
use super::file_error::FileError;
use super::setting::{MAX_G_PER_KWH, may_group_thousands};
use super::times::{self, DateOrder};

/// Two years of Electricity Maps' rows at five minutes are 30 MB.
const MAX_BYTES: u64 = 32 << 20;
const MAX_ROWS: usize = 500_000;
const SUMMARY_LABELS: [&str; 4] = ["total", "sum", "mean", "average"];
const NO_VALUE: [&str; 8] = ["", "-", "na", "n/a", "#n/a", "nan", "null", "none"];

/// A data row, before its time and value are parsed.
struct Row {
    line: u64,
    time: String,
    value: String,
    /// The factor from the row's own unit to grams per kWh, if it has one.
    scale: Option<f64>,
}

/// Reads the file, keeping the row that covers `started` and all later ones.
pub(super) fn read(path: &Path, started: Timestamp) -> Result<Hourly, FileError> {
    let (columns, rows) = parse_table(&read_text(path, MAX_BYTES)?.ok_or(FileError::TooLarge)?)?;
    let (times, has_offset) = match columns.zone {
        Zone::Fixed(offset) => parse_times(&rows, offset)?,
        _ => parse_times(&rows, Offset::UTC)?,
    };
    if !has_offset && columns.zone == Zone::Named {
        return Err(FileError::Zone);
    }
    let mut rows: Vec<_> = times
        .into_iter()
        .zip(parse_values(&rows, columns.scale)?)
        .collect();
    sort::by(&mut rows, |(a, _), (b, _)| a.cmp(b));
    rows.dedup();

    let gaps = rows
        .windows(2)
        .map(|pair| (pair[1].0.duration_since(pair[0].0), pair[0].0));
    let holds = match gaps.min() {
        Some((SignedDuration::ZERO, time)) => return Err(FileError::DuplicateTime(time)),
        Some((shortest, _)) => shortest.max(SignedDuration::from_hours(1)),
        None => SignedDuration::from_hours(1),
    };
    let (&(first, _), &(last, _)) = rows.first().zip(rows.last()).ok_or(FileError::Empty)?;
    let begun = rows.partition_point(|(time, _)| *time <= started);
    rows.drain(..begun.saturating_sub(1));

    let file = path.file_name().unwrap_or_default();
    let column = &columns.header[columns.value];
    let mut source = format!("{:?} in {}", excerpt(column), file.display());
    if !has_offset && columns.zone == Zone::Unstated {
        source += ", its times taken as UTC";
    }
    let hourly = Hourly {
        source,
        holds,
        rows,
    };
    match hourly.at(started) {
        Some(_) => Ok(hourly),
        None => Err(FileError::StartNotCovered {
            first,
            last,
            started,
        }),
    }
}

fn parse_table(text: &str) -> Result<(Columns, Vec<Row>), FileError> {
    let table = find_header(text, |line| Columns::find(&line)).ok_or(FileError::NoHeader)?;
    let (columns, mut rows) = (table.header?, Vec::new());
    for record in table.rows {
        let record = record?;
        if record != columns.header {
            rows.extend(columns.row(&record)?);
        }
        if rows.len() > MAX_ROWS {
            return Err(FileError::TooLarge);
        }
    }
    // A merged cell has the unit in its first row only.
    let mut scale = rows.iter().find_map(|row| row.scale);
    for row in &mut rows {
        scale = row.scale.or(scale);
        row.scale = scale;
    }
    let header_start = columns.header.position().map_or(0, csv::Position::byte);
    let above_header = text.get(..header_start as usize).unwrap_or_default();
    let mut titles = above_header.lines().filter_map(scale_in);
    if !columns.has_unit && scale.is_none() && titles.any(|scale| scale != columns.scale) {
        return Err(FileError::UnitInTitle);
    }
    Ok((columns, rows))
}

impl Columns {
    /// Returns `None` for a line without a value: a blank line, a note, or an unmeasured hour.
    fn row(&self, record: &StringRecord) -> Result<Option<Row>, FileError> {
        let line = record.position().map_or(0, csv::Position::line);
        let cell = |index: &usize| record.get(*index).unwrap_or_default();
        let value = cell(&self.value);
        let is_note =
            cell(&0).starts_with('#') || SUMMARY_LABELS.contains(&&*cell(&0).to_lowercase());
        if is_note || NO_VALUE.contains(&&*value.to_lowercase()) {
            return Ok(None);
        }
        let mut extra_cells = record.iter().skip(self.header.len());
        if extra_cells.any(|cell| !cell.is_empty()) {
            return Err(FileError::ExtraCells(line));
        }
        Ok(Some(Row {
            line,
            time: self.time.iter().map(cell).collect::<Vec<_>>().join(" "),
            value: value.to_owned(),
            scale: self.row_scale(record, line)?,
        }))
    }
}

/// Parses the times, and tells whether all of them had a UTC offset. The same order of day and
/// month must fit every row.
fn parse_times(rows: &[Row], offset: Offset) -> Result<(Vec<Timestamp>, bool), FileError> {
    let read = |order| -> Result<Vec<_>, &Row> {
        rows.iter()
            .map(|row| times::parse(&row.time, order, offset).ok_or(row))
            .collect()
    };
    let times = match (read(DateOrder::DayFirst), read(DateOrder::MonthFirst)) {
        (Ok(one), Ok(other)) => match (0..rows.len()).find(|&row| one[row] != other[row]) {
            Some(row) => {
                return Err(FileError::DayOrMonth(
                    rows[row].line,
                    excerpt(&rows[row].time),
                ));
            }
            None => one,
        },
        (Ok(times), Err(_)) | (Err(_), Ok(times)) => times,
        (Err(one), Err(other)) => {
            let row = std::cmp::max_by_key(one, other, |row| row.line);
            return Err(FileError::Time(row.line, excerpt(&row.time)));
        }
    };
    let has_offset = times.iter().all(|(_, has_offset)| *has_offset);
    Ok((
        times.into_iter().map(|(time, _)| time).collect(),
        has_offset,
    ))
}

/// Parses the values into grams per kWh. The file as a whole decides what a comma means.
fn parse_values(rows: &[Row], scale: f64) -> Result<Vec<f64>, FileError> {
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
                return Err(FileError::Comma(row.line, excerpt(&row.value)));
            }
            _ => row.value.clone(),
        };
        let scale = row.scale.unwrap_or(scale);
        match plain.parse().map(|value: f64| value * scale) {
            Ok(g_per_kwh) if (0.0..=MAX_G_PER_KWH).contains(&g_per_kwh) => Ok(g_per_kwh),
            _ => Err(FileError::Value(row.line, excerpt(&row.value))),
        }
    };
    rows.iter().map(read).collect()
}
