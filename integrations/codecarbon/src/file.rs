//! Adds rows to codecarbon's `emissions.csv`, in the file's own layout and safely beside other
//! writers.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use candle_meter_input::find_header;
use candle_meter_record::files;
use csv::{ByteRecord, ReaderBuilder, StringRecord, Terminator, WriterBuilder};
use same_file::Handle;

use crate::row::{Row, normalize_column};

/// Enough for half a million runs.
const MAX_BYTES: u64 = 256 << 20;
/// How many rows are read to find the file's decimal mark.
const SAMPLED_ROWS: usize = 30;
/// An existing row that is this much shorter than its run was written before the run ended.
const MIN_DURATION_GAIN_S: f64 = 0.01;
/// A writer holds the lock for a few milliseconds, so one that takes this long has hung.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// Why a row was not added. The file is as it was.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum AppendError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Csv(#[from] csv::Error),
    #[error(
        "it is not a codecarbon file, which is UTF-8 CSV with `emissions` and `duration` in its header"
    )]
    NotCodecarbon,
    #[error("it is over the limit of 256 MiB")]
    TooLarge,
    #[error("another program has kept it locked for ten seconds")]
    Locked,
}

/// The byte range of a line, and the bytes that replace it.
type Update = (Range<usize>, Vec<u8>);

/// How a file is written, which a spreadsheet may have changed.
struct Layout {
    header: StringRecord,
    separator: u8,
    decimal_mark: &'static str,
    line_end: Terminator,
}

/// The content of a new file with these rows.
pub fn table(rows: &[Row]) -> Result<Vec<u8>, AppendError> {
    let whole = |first| Layout::fresh(first).write(true, rows.iter());
    rows.first().map_or(Ok(Vec::new()), whole)
}

/// Whether a file that starts with this text is an `emissions.csv`.
pub fn is_emissions_file(start: &str) -> bool {
    Layout::of(start).is_some()
}

/// Adds runs to the file at `path`, and returns how many were added or replaced.
///
/// The file keeps its own header, because codecarbon would rename a file with other columns.
/// codecarbon's dashboard sums the rows, so each run has only one: a row that covers more of the
/// run replaces it.
pub fn append(path: &Path, rows: &[Row]) -> Result<usize, AppendError> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut file = open_locked(path)?;
    let length = file.metadata()?.len();
    if length > MAX_BYTES {
        return Err(AppendError::TooLarge);
    }
    let mut bytes = Vec::new();
    (&file).take(length).read_to_end(&mut bytes)?;
    // Not decoded: what is appended is UTF-8, and would spoil a file in another encoding.
    let old = String::from_utf8_lossy(&bytes);

    let is_empty = old.trim_start_matches('\u{feff}').trim().is_empty();
    let layout = match (is_empty, rows.first()) {
        (_, None) => return Ok(0),
        (true, Some(row)) => Layout::fresh(row),
        (false, _) => Layout::of(&old).ok_or(AppendError::NotCodecarbon)?,
    };
    let mut seen = HashSet::new();
    let (known, new): (Vec<_>, Vec<_>) = (rows.iter())
        .filter(|row| {
            seen.insert(&row.run_id) && !row.other_ranks.iter().any(|id| old.contains(id))
        })
        .partition(|row| old.contains(&row.run_id));
    let mut lines = layout.write(is_empty, new.iter().copied())?;
    if !is_empty && !new.is_empty() && !old.ends_with(['\n', '\r']) {
        lines.insert(0, b'\n');
    }
    let updates = layout.updates(&bytes, &known)?;
    if updates.is_empty() {
        append_atomically(&mut file, &lines, length)?;
    } else {
        files::replace(path, |output| {
            let mut kept_from = 0;
            for (place, line) in &updates {
                output.write_all(&bytes[kept_from..place.start])?;
                output.write_all(line)?;
                kept_from = place.end;
            }
            output.write_all(&bytes[kept_from..])?;
            // codecarbon takes no lock, and may have added a row since.
            io::copy(&mut file, output)?;
            output.write_all(&lines)
        })?;
    }
    Ok(new.len() + updates.len())
}

/// Appends in place and in one write, which cannot interleave with a row that codecarbon is adding.
/// A partial write is undone and not retried, because a retry could kill the process before the
/// undo.
fn append_atomically(file: &mut File, lines: &[u8], old_length: u64) -> io::Result<()> {
    if file.write(lines)? < lines.len() {
        file.set_len(old_length)?;
        return Err(io::ErrorKind::StorageFull.into());
    }
    files::sync(file)
}

/// The lock ends when the file is closed.
fn open_locked(path: &Path) -> Result<File, AppendError> {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        let mut options = File::options();
        let file = options.read(true).append(true).create(true).open(path)?;
        // Any other failure is a file system with no locks, where the single write has to do.
        let is_free = !matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        // Whoever held the lock may have replaced the file.
        if is_free && Handle::from_file(file.try_clone()?)? == Handle::from_path(path)? {
            return Ok(file);
        }
        if Instant::now() > deadline {
            return Err(AppendError::Locked);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

impl Layout {
    fn fresh(row: &Row) -> Self {
        Self {
            header: row.cells.iter().map(|(name, _)| name).collect(),
            separator: b',',
            decimal_mark: ".",
            line_end: Terminator::Any(b'\n'),
        }
    }

    fn of(text: &str) -> Option<Self> {
        let table = find_header(text, |line| {
            let column = |name| line.iter().position(|cell| cell.eq_ignore_ascii_case(name));
            let emissions = column("duration").and(column("emissions"))?;
            Some((line, emissions))
        })?;
        let (header, emissions) = table.header;
        let is_comma =
            |line: StringRecord| line.get(emissions).is_some_and(|cell| cell.contains(','));
        let has_commas = table.rows.flatten().take(SAMPLED_ROWS).any(is_comma);
        Some(Self {
            header,
            separator: table.separator,
            decimal_mark: if has_commas { "," } else { "." },
            line_end: match (text.contains('\r'), text.contains('\n')) {
                (true, true) => Terminator::CRLF,
                (true, false) => Terminator::Any(b'\r'),
                _ => Terminator::Any(b'\n'),
            },
        })
    }

    /// Finds the lines of `file` that cover only the start of one of these runs, and builds their
    /// replacements. Cells in the user's own columns are kept.
    fn updates(&self, file: &[u8], rows: &[&Row]) -> Result<Vec<Update>, AppendError> {
        let column = |name| {
            self.header
                .iter()
                .position(|cell| normalize_column(cell) == name)
        };
        let (Some(id), Some(duration), false) =
            (column("run_id"), column("duration"), rows.is_empty())
        else {
            return Ok(Vec::new());
        };
        let rows: HashMap<_, _> = rows.iter().map(|row| (&*row.run_id, *row)).collect();
        let mut reader = ReaderBuilder::new();
        reader.delimiter(self.separator);
        reader.has_headers(false).flexible(true);
        let (mut reader, mut line, mut updates) =
            (reader.from_reader(file), ByteRecord::new(), Vec::new());
        while reader.read_byte_record(&mut line)? {
            let cell = |index| String::from_utf8_lossy(line.get(index).unwrap_or_default());
            let is_longer = |row: &&&Row| {
                let seconds = cell(duration).trim().replace(',', ".").parse();
                seconds.is_ok_and(|seconds: f64| seconds + MIN_DURATION_GAIN_S < row.duration_s)
            };
            let Some(row) = rows.get(cell(id).trim()).filter(is_longer) else {
                continue;
            };
            let mut writer = self.writer();
            writer.write_record(self.header.iter().enumerate().map(|(index, column)| {
                match row.has_column(column) {
                    true => row.cell(column, self.decimal_mark).into_bytes(),
                    false => line.get(index).unwrap_or_default().to_vec(),
                }
            }))?;
            let new = writer.into_inner().map_err(|error| error.into_error())?;
            // The reader's positions may fall between a CR and its LF, so the line ends stay out.
            let start = line.position().map_or(0, csv::Position::byte) as usize;
            let place = without_line_ends(file, start..reader.position().byte() as usize);
            updates.push((place, new[without_line_ends(&new, 0..new.len())].to_vec()));
        }
        Ok(updates)
    }

    fn writer(&self) -> csv::Writer<Vec<u8>> {
        let mut writer = WriterBuilder::new();
        writer.delimiter(self.separator).terminator(self.line_end);
        writer.from_writer(Vec::new())
    }

    fn write<'a>(
        &self,
        with_header: bool,
        rows: impl Iterator<Item = &'a Row>,
    ) -> Result<Vec<u8>, AppendError> {
        let mut writer = self.writer();
        if with_header {
            writer.write_record(&self.header)?;
        }
        for row in rows {
            let cell = |column| row.cell(column, self.decimal_mark);
            writer.write_record(self.header.iter().map(cell))?;
        }
        Ok(writer.into_inner().map_err(|error| error.into_error())?)
    }
}

fn without_line_ends(text: &[u8], range: Range<usize>) -> Range<usize> {
    let line = text[range.clone()].iter();
    let is_end = |byte: &&u8| matches!(byte, b'\r' | b'\n');
    range.start + line.clone().take_while(is_end).count()
        ..range.end - line.rev().take_while(is_end).count()
}
