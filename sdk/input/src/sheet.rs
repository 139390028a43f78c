//! A CSV file as a spreadsheet may have saved it, with its cells by the names of their columns.

use std::collections::BTreeSet;
use std::path::Path;
use std::str::FromStr;

use csv::StringRecord;
use rustc_hash::FxHashMap;

use crate::{Error, excerpt, find_header, invalid, plain, read_file, require};

const MAX_MIB: u64 = 64;
const MAX_ROWS: usize = 1_000_000;
const MAX_COLUMNS: usize = 1000;
const NO_VALUE: [&str; 6] = ["", "-", "na", "n/a", "nan", "null"];

/// Tells the header from other lines, given a test for a column.
pub type IsHeader = fn(&dyn Fn(&str) -> bool) -> bool;

/// A CSV file below its header.
pub struct Sheet {
    /// The names of the columns, as written.
    pub header: StringRecord,
    /// The rows, without notes and repeated headers.
    pub records: Vec<StringRecord>,
    /// By plain name.
    columns: FxHashMap<String, usize>,
    /// Whether its separator leaves the comma free for that.
    has_decimal_commas: bool,
    /// For each column, the one mark that its cells show to be for decimals, if they do.
    decimal_marks: Vec<Option<char>>,
    /// Whether it has semicolons, and no cell that shows a decimal point.
    doubts_points: bool,
    /// The lines above its header.
    pub title: String,
}

impl Sheet {
    /// `columns` says what a header must have.
    pub fn read(path: &Path, is_header: IsHeader, columns: &str) -> Result<Self, Error> {
        let sheet = Self::parse(&read_file(path, MAX_MIB)?, is_header)?;
        sheet.ok_or_else(|| invalid!("it has no header with the columns {columns}"))
    }

    /// `None` if it has no header.
    pub fn parse(text: &str, is_header: IsHeader) -> Result<Option<Self>, Error> {
        let fits = |line: &StringRecord| {
            line.len() <= MAX_COLUMNS
                && is_header(&|name| line.iter().any(|cell| plain(cell) == plain(name)))
        };
        let Some(table) = find_header(text, |line| Some(line).filter(fits)) else {
            return Ok(None);
        };
        let (header, mut columns, mut records) = (table.header, FxHashMap::default(), Vec::new());
        for (index, name) in header.iter().enumerate() {
            require!(
                name.is_empty() || columns.insert(plain(name), index).is_none(),
                "it has two columns called {:?}",
                excerpt(name)
            );
        }
        for line in table.rows {
            let line = line?;
            // No row of any table has so few cells, but a note below it may.
            let cells = line.iter().filter(|cell| !cell.is_empty()).count();
            let is_note =
                cells <= 1 || (line.as_slice().starts_with('#') && 2 * cells < header.len());
            if !is_note && line != header {
                records.push(line);
            }
            require!(
                records.len() <= MAX_ROWS,
                "it is over the limit of a million rows"
            );
        }
        let mut shown = vec![BTreeSet::new(); header.len()];
        for record in &records {
            for (marks, cell) in shown.iter_mut().zip(record) {
                marks.extend(shown_decimal_mark(cell));
            }
        }
        let header_start = header.position().map_or(0, csv::Position::byte);
        Ok(Some(Self {
            title: text
                .get(..header_start as usize)
                .unwrap_or_default()
                .to_owned(),
            doubts_points: table.separator == b';'
                && !shown.iter().any(|marks| marks.contains(&'.')),
            decimal_marks: (shown.iter())
                .map(|marks| marks.first().copied().filter(|_| marks.len() == 1))
                .collect(),
            header,
            records,
            columns,
            has_decimal_commas: table.separator != b',',
        }))
    }

    /// Whether it has this column, in any spelling.
    pub fn has(&self, column: &str) -> bool {
        self.index(column).is_some()
    }

    /// Each cell, with the name of its column.
    pub fn cells(&self) -> impl Iterator<Item = (&str, &str)> {
        self.records
            .iter()
            .flat_map(|record| self.header.iter().zip(record))
    }

    /// The position of a column, in any spelling.
    pub fn index(&self, column: &str) -> Option<usize> {
        self.columns.get(&plain(column)).copied()
    }

    /// Reads every row, and names the line of the first that is wrong.
    pub fn each<T>(
        &self,
        mut read: impl FnMut(&Row<'_>) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        let read_line = |record: &StringRecord| {
            let is_ragged = record
                .iter()
                .skip(self.header.len())
                .any(|cell| !cell.is_empty());
            let outcome = match is_ragged {
                true => Err(invalid!("it has more cells than the header")),
                false => read(&Row {
                    sheet: self,
                    record,
                }),
            };
            let line = record.position().map_or(0, csv::Position::line);
            outcome.map_err(|error| error.at(format_args!("line {line}")))
        };
        self.records.iter().map(read_line).collect()
    }
}

/// One row of a [`Sheet`], read by the names of its columns.
pub struct Row<'a> {
    sheet: &'a Sheet,
    record: &'a StringRecord,
}

impl Row<'_> {
    /// A cell, unless it is empty or says that it has no value.
    pub fn text(&self, column: &str) -> Option<&str> {
        let cell = self.record.get(self.sheet.index(column)?)?;
        Some(cell).filter(|cell| !NO_VALUE.iter().any(|none| cell.eq_ignore_ascii_case(none)))
    }

    /// A cell that must have a value.
    pub fn required(&self, column: &str) -> Result<&str, Error> {
        self.text(column)
            .ok_or_else(|| invalid!("it has no {column}"))
    }

    /// A cell as one of an enum's names.
    pub fn name<T: FromStr<Err = Error>>(&self, column: &str) -> Result<Option<T>, Error> {
        self.text(column).map(str::parse).transpose()
    }

    /// A number from 0 up.
    pub fn number(&self, column: &str) -> Result<Option<f64>, Error> {
        self.number_without(column, &[])
    }

    /// The same, which may be marked as US dollars.
    pub fn dollars(&self, column: &str) -> Result<Option<f64>, Error> {
        self.number_without(column, &["US$", "USD", "$"])
    }

    /// Whether a cell is `1`, `true` or `yes`.
    pub fn is_yes(&self, column: &str) -> bool {
        let text = self.text(column).map(str::to_lowercase);
        matches!(text.as_deref(), Some("1" | "1.0" | "true" | "yes"))
    }

    fn number_without(&self, column: &str, units: &[&str]) -> Result<Option<f64>, Error> {
        let read = |text: &str| {
            let bare = units.iter().fold(text, |text, unit| {
                text.trim_start_matches(unit).trim_end_matches(unit).trim()
            });
            require!(
                !self.is_ambiguous(column, bare),
                "its {column} is {bare}, which could mark thousands or decimals: write it with no mark \
                 for thousands, and a point for decimals"
            );
            let decimal_mark = shown_decimal_mark(bare).or(self.decimal_mark(column));
            let number = match decimal_mark {
                Some(',') if self.sheet.has_decimal_commas => {
                    without_groups(bare, '.').replace(',', ".")
                }
                Some('.') => without_groups(bare, ','),
                _ => bare.to_owned(),
            };
            let number = number
                .parse()
                .ok()
                .filter(|number| (0.0..=1e15).contains(number));
            number.ok_or_else(|| {
                invalid!(
                    "its {column} is {:?}, which is not a plain number from 0 up",
                    excerpt(text)
                )
            })
        };
        self.text(column).map(read).transpose()
    }

    fn decimal_mark(&self, column: &str) -> Option<char> {
        *self.sheet.decimal_marks.get(self.sheet.index(column)?)?
    }

    /// `1,250` needs another cell of its column to show what the comma is. `1.250` is in doubt only
    /// where commas seem to mark decimals.
    fn is_ambiguous(&self, column: &str, number: &str) -> bool {
        let mark = self.decimal_mark(column);
        let doubts_points = mark == Some(',') || self.sheet.doubts_points;
        self.sheet.has_decimal_commas
            && ((is_one_group(number, ',') && mark.is_none())
                || (is_one_group(number, '.') && doubts_points))
    }

    /// A number above 0.
    pub fn positive(&self, column: &str) -> Result<Option<f64>, Error> {
        let number = self.number(column)?;
        require!(
            number.is_none_or(|number| number >= 1e-9),
            "its {column} must be above 0"
        );
        Ok(number)
    }

    /// A whole number, whose thousands may be marked.
    pub fn size(&self, column: &str) -> Result<Option<f64>, Error> {
        let size = self.grouped(column)?;
        require!(
            size.is_none_or(|size| size.fract() == 0.0),
            "its {column} is {}, but must be whole",
            self.required(column)?
        );
        Ok(size)
    }

    /// A number that may have decimals, or else have its thousands marked.
    pub fn measure(&self, column: &str) -> Result<Option<f64>, Error> {
        let text = self.text(column).unwrap_or_default();
        require!(
            !self.sheet.has_decimal_commas
                || self.decimal_mark(column).is_some()
                || !is_one_group(text, '.'),
            "its {column} is {text}, which could mark thousands or decimals"
        );
        match self.number(column) {
            Err(_) if !self.is_ambiguous(column, text) => self.grouped(column),
            number => number,
        }
    }

    /// Takes a mark before its last three digits to be for thousands.
    fn grouped(&self, column: &str) -> Result<Option<f64>, Error> {
        let Some(text) = self.text(column) else {
            return Ok(None);
        };
        let groups: Vec<_> = text
            .split(|c: char| ",.'_".contains(c) || c.is_whitespace())
            .collect();
        if let [first, rest @ ..] = &*groups
            && !rest.is_empty()
            && first.len() <= 3
            && !first.starts_with('0')
            && rest.iter().all(|group| group.len() == 3)
            && let Ok(size @ ..=1_000_000_000_000_000) = groups.concat().parse::<u64>()
        {
            let may_be_decimals = rest == ["000"]
                && (text.contains('.') || (text.contains(',') && self.sheet.has_decimal_commas));
            require!(
                !may_be_decimals,
                "its {column} is {text}, which could mark thousands or decimals"
            );
            return Ok(Some(size as f64));
        }
        self.number(column)
    }

    /// A whole number that must be there.
    pub fn required_size(&self, column: &str) -> Result<f64, Error> {
        self.size(column)?
            .ok_or_else(|| invalid!("it has no {column}"))
    }
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether a whole number has its thousands marked so.
fn has_groups(number: &str, mark: char) -> bool {
    let mut groups = number.split(mark);
    let is_first = |group: &str| is_digits(group) && group.len() <= 3 && !group.starts_with('0');
    number.contains(mark)
        && groups.next().is_some_and(is_first)
        && groups.all(|group| is_digits(group) && group.len() == 3)
}

/// Whether its one mark could be for thousands as well as for decimals.
fn is_one_group(number: &str, mark: char) -> bool {
    has_groups(number, mark) && number.matches(mark).count() == 1
}

fn without_groups(number: &str, mark: char) -> String {
    let whole = number
        .split(|other| other != mark && ",.".contains(other))
        .next();
    match whole.is_some_and(|whole| has_groups(whole, mark)) {
        true => number.replace(mark, ""),
        false => number.to_owned(),
    }
}

/// The mark in a cell that can only be for decimals.
fn shown_decimal_mark(cell: &str) -> Option<char> {
    let number = cell.trim_matches(['$', ' ']);
    [('.', ','), (',', '.')]
        .into_iter()
        .find_map(|(mark, other)| {
            let (whole, decimals) = number.split_once(mark)?;
            let is_a_number = is_digits(decimals) && (is_digits(whole) || has_groups(whole, other));
            (is_a_number && !is_one_group(number, mark)).then_some(mark)
        })
}
