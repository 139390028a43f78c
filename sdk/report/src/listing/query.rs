//! Sorts and filters the rows of runs by a column.

use std::cmp::Ordering;
use std::str::FromStr;

use candle_meter_analysis::find_name;
use strum::VariantNames;

use super::columns::{Cell, Column, parse_number};
use super::row::{Row, Status};

/// An error lists no more columns than this.
const MAX_LISTED: usize = 40;
/// The longer operators come first, as they contain the shorter ones.
const OPERATORS: [(&str, &[Ordering]); 7] = [
    ("!=", &[Ordering::Less, Ordering::Greater]),
    ("<=", &[Ordering::Less, Ordering::Equal]),
    (">=", &[Ordering::Greater, Ordering::Equal]),
    ("==", &[Ordering::Equal]),
    ("=", &[Ordering::Equal]),
    ("<", &[Ordering::Less]),
    (">", &[Ordering::Greater]),
];

/// Why rows cannot be sorted or filtered.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum QueryError {
    #[error("no run has a column {typed:?}. The columns are {known}")]
    UnknownColumn { typed: String, known: String },
    #[error("{column} is a number, so it cannot be compared with {value:?}")]
    NotANumber { column: String, value: String },
    #[error("there is no status {0:?}. The statuses are {known}", known = Status::VARIANTS.join(", "))]
    UnknownStatus(String),
    #[error("it must be a column, one of = != < <= > >=, and a value, as in batch=32 or loss<2")]
    NoComparison,
}

/// A condition on a column, such as `loss<2`.
#[derive(Clone, Debug)]
pub struct Filter {
    column: String,
    accepted: &'static [Ordering],
    value: String,
}

impl FromStr for Filter {
    type Err = QueryError;

    fn from_str(text: &str) -> Result<Self, QueryError> {
        let (column, rest) = text.split_at(text.find(['=', '!', '<', '>']).unwrap_or(0));
        let parse = |(operator, accepted): (&str, _)| {
            let value = rest.strip_prefix(operator)?.trim().to_owned();
            Some(Self {
                column: column.trim().to_owned(),
                accepted,
                value,
            })
        };
        OPERATORS
            .into_iter()
            .find_map(parse)
            .ok_or(QueryError::NoComparison)
    }
}

impl Filter {
    /// Whether each row passes. One that has no such cell, or NaN, passes only `!=`.
    pub(super) fn apply(&self, rows: &[Row]) -> Result<Vec<bool>, QueryError> {
        let (column, number) = (find(rows, &self.column)?, parse_number(&self.value));
        if !column.is_text() && number.is_none() {
            return Err(QueryError::NotANumber {
                column: column.name().to_owned(),
                value: self.value.clone(),
            });
        }
        if column.is_status() && self.value.parse::<Status>().is_err() {
            return Err(QueryError::UnknownStatus(self.value.clone()));
        }
        let compare = |cell: Cell| match (column, cell.number.zip(number)) {
            // A day stands for all its times.
            (Column::Started, _) => Some(
                cell.text
                    .get(..self.value.len())
                    .unwrap_or(&cell.text)
                    .cmp(&self.value.replace('T', " ")),
            ),
            (_, Some((own, wanted))) => own.partial_cmp(&wanted),
            _ => Some(cell.text.to_lowercase().cmp(&self.value.to_lowercase())),
        };
        let passes = |row| match column.cell(row).and_then(compare) {
            Some(order) => self.accepted.contains(&order),
            None => self.accepted == OPERATORS[0].1,
        };
        Ok(rows.iter().map(passes).collect())
    }
}

/// The indices of the rows in order of a column: numbers, then text. NaN and missing cells are last either way.
pub(super) fn order(
    rows: &[Row],
    column: &str,
    is_reversed: bool,
) -> Result<Vec<usize>, QueryError> {
    let column = find(rows, column)?;
    let is_ordered = |cell: &Cell| cell.number.is_none_or(|number| !number.is_nan());
    let mut cells: Vec<_> = rows
        .iter()
        .map(|row| column.cell(row).filter(is_ordered))
        .enumerate()
        .collect();
    cells.sort_by(|(_, a), (_, b)| {
        let (Some(a), Some(b)) = (a, b) else {
            return a.is_none().cmp(&b.is_none());
        };
        let order = match (a.number, b.number) {
            (Some(a), Some(b)) => a.total_cmp(&b),
            _ => (a.number.is_none(), &a.text).cmp(&(b.number.is_none(), &b.text)),
        };
        if is_reversed { order.reverse() } else { order }
    });
    Ok(cells.into_iter().map(|(index, _)| index).collect())
}

/// The column with this name or title.
pub(super) fn find<'a>(rows: &'a [Row], typed: &str) -> Result<Column<'a>, QueryError> {
    let all = Column::all(rows);
    let by = |label: fn(Column<'a>) -> &'a str| {
        let found = find_name(all.iter().map(|&column| label(column)), typed)?;
        all.iter().copied().find(|&column| label(column) == found)
    };
    by(Column::name)
        .or_else(|| by(Column::title))
        .ok_or_else(|| QueryError::UnknownColumn {
            typed: typed.to_owned(),
            known: all
                .iter()
                .take(MAX_LISTED)
                .map(|column| column.name())
                .collect::<Vec<_>>()
                .join(", "),
        })
}
