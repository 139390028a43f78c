//! Reads a CSV file as a spreadsheet may have saved it: with title lines, notes, any separator, and
//! decimal commas or thousands separators. Cells are looked up by column name.

use std::path::Path;
use std::str::FromStr;

use csv::StringRecord;
use rustc_hash::FxHashMap;

use crate::{Error, excerpt, find_header, invalid, plain, read_file, require};

const MAX_MIB: u64 = 64;
const MAX_ROWS: usize = 1_000_000;
const MAX_COLUMNS: usize = 1000;
const NO_VALUE: [&str; 6] = ["", "-", "na", "n/a", "nan", "null"];

/// Decides whether a line is the header. Its argument tells whether the line has a given column.
pub type IsHeader = fn(&dyn Fn(&str) -> bool) -> bool;

/// A CSV file's header and rows.
pub struct Sheet {
    /// The names of the columns, as written.
    pub header: StringRecord,
    /// The rows, without notes and repeated headers.
    pub records: Vec<StringRecord>,
    /// The index of each column, by normalized name.
    columns: FxHashMap<String, usize>,
    /// Whether a comma can be a decimal mark, because it is not the separator.
    has_decimal_commas: bool,
    /// Each column's decimal mark, if its cells show exactly one.
    decimal_marks: Vec<Option<char>>,
    /// Whether a point may separate thousands: the file uses semicolons, and no cell has a clear
    /// decimal point.
    points_are_ambiguous: bool,
    /// The lines above its header.
    pub title: String,
}

impl Sheet {
    /// Reads a file. `columns` lists the required columns, for the error if there is no header.
    pub fn read(path: &Path, is_header: IsHeader, columns: &str) -> Result<Self, Error> {
        let sheet = Self::parse(&read_file(path, MAX_MIB)?, is_header)?;
        sheet.ok_or_else(|| invalid!("it has no header with the columns {columns}"))
    }

    /// Parses CSV text. Returns `None` if it has no header.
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
            // Real rows have more cells than this, so such a line is a note below the table.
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
        // For each column, whether any cell has a decimal point, and whether any has a decimal
        // comma.
        let mut seen = vec![(false, false); header.len()];
        for record in &records {
            for ((has_point, has_comma), cell) in seen.iter_mut().zip(record) {
                let mark = unambiguous_decimal_mark(cell);
                *has_point |= mark == Some('.');
                *has_comma |= mark == Some(',');
            }
        }
        let only_mark = |marks: &(bool, bool)| match marks {
            (true, false) => Some('.'),
            (false, true) => Some(','),
            _ => None,
        };
        let header_start = header.position().map_or(0, csv::Position::byte);
        let title = text.get(..header_start as usize).unwrap_or_default();
        Ok(Some(Self {
            title: title.to_owned(),
            points_are_ambiguous: table.separator == b';'
                && !seen.iter().any(|&(has_point, _)| has_point),
            decimal_marks: seen.iter().map(only_mark).collect(),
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

    /// Parses every row with `read`. An error names the line of the row.
    pub fn each<T>(
        &self,
        mut read: impl FnMut(&Row<'_>) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        let mut values = Vec::new();
        self.for_each_row(&mut |row| read(row).map(|value| values.push(value)))?;
        Ok(values)
    }

    fn for_each_row(
        &self,
        read: &mut dyn FnMut(&Row<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        for record in &self.records {
            let mut extra_cells = record.iter().skip(self.header.len());
            let outcome = match extra_cells.all(str::is_empty) {
                true => read(&Row {
                    sheet: self,
                    record,
                }),
                false => Err(invalid!("it has more cells than the header")),
            };
            let line = record.position().map_or(0, csv::Position::line);
            outcome.map_err(|error| error.at(format_args!("line {line}")))?;
        }
        Ok(())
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

    /// A cell parsed as a variant of a `named!` enum.
    pub fn name<T: FromStr<Err = Error>>(&self, column: &str) -> Result<Option<T>, Error> {
        self.text(column).map(str::parse).transpose()
    }

    /// A non-negative number.
    pub fn number(&self, column: &str) -> Result<Option<f64>, Error> {
        self.number_without(column, &[])
    }

    /// A non-negative number, which may be marked as US dollars.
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
            let decimal_mark = unambiguous_decimal_mark(bare).or(self.decimal_mark(column));
            let number = match decimal_mark {
                Some(',') if self.sheet.has_decimal_commas => {
                    without_groups(bare, '.').replace(',', ".")
                }
                Some('.') => without_groups(bare, ','),
                _ => bare.to_owned(),
            };
            let number = number.parse().ok();
            let number = number.filter(|number| (0.0..=1e15).contains(number));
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

    /// Whether a number's mark could be either a decimal mark or a thousands separator. `1,250` is
    /// ambiguous unless another cell of the column shows which. `1.250` is ambiguous only if the
    /// file seems to use decimal commas.
    fn is_ambiguous(&self, column: &str, number: &str) -> bool {
        let mark = self.decimal_mark(column);
        let points_are_ambiguous = mark == Some(',') || self.sheet.points_are_ambiguous;
        self.sheet.has_decimal_commas
            && ((is_one_group(number, ',') && mark.is_none())
                || (is_one_group(number, '.') && points_are_ambiguous))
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

    /// An integer, which may have thousands separators.
    pub fn size(&self, column: &str) -> Result<Option<f64>, Error> {
        let size = self.grouped(column)?;
        require!(
            size.is_none_or(|size| size.fract() == 0.0),
            "its {column} is {}, but must be whole",
            self.required(column)?
        );
        Ok(size)
    }

    /// A number that may have either decimals or thousands separators.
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

    /// Reads a mark that three digits follow as a thousands separator.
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

    /// An integer that must be present.
    pub fn required_size(&self, column: &str) -> Result<f64, Error> {
        self.size(column)?
            .ok_or_else(|| invalid!("it has no {column}"))
    }
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether an integer uses `mark` as its thousands separator.
fn has_groups(number: &str, mark: char) -> bool {
    let mut groups = number.split(mark);
    let is_first = |group: &str| is_digits(group) && group.len() <= 3 && !group.starts_with('0');
    number.contains(mark)
        && groups.next().is_some_and(is_first)
        && groups.all(|group| is_digits(group) && group.len() == 3)
}

/// Whether the number has one `mark`, which could be a thousands separator or a decimal mark.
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

/// A cell's decimal mark, if it cannot be a thousands separator.
fn unambiguous_decimal_mark(cell: &str) -> Option<char> {
    let number = cell.trim_matches(['$', ' ']);
    [('.', ','), (',', '.')]
        .into_iter()
        .find_map(|(mark, other)| {
            let (whole, decimals) = number.split_once(mark)?;
            let is_a_number = is_digits(decimals) && (is_digits(whole) || has_groups(whole, other));
            (is_a_number && !is_one_group(number, mark)).then_some(mark)
        })
}
