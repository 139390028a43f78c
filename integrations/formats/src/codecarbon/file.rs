use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use candle_meter_record::find_header;
use csv::{StringRecord, Terminator, WriterBuilder};

use super::Row;

/// Half a million runs.
const MAX_BYTES: u64 = 256 << 20;
/// So many rows show which decimal mark a file has.
const SAMPLED_ROWS: usize = 30;
/// A writer holds the lock for a few milliseconds, so one that takes this long has hung.
const PATIENCE: Duration = Duration::from_secs(10);

/// Why a row was not added. The file is as it was.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum AppendError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Csv(#[from] csv::Error),
    #[error(
        "it is not a codecarbon file, which is UTF-8 CSV with `emissions` and `duration` in its header"
    )]
    Foreign,
    #[error("it is over the limit of 256 MiB")]
    TooLarge,
    #[error("another program has kept it locked for ten seconds")]
    Locked,
}

/// How a file is written, which a spreadsheet may have changed.
struct Layout {
    header: StringRecord,
    separator: u8,
    decimal_mark: &'static str,
    line_end: Terminator,
}

/// A whole file with these rows.
pub fn table(rows: &[Row]) -> Result<Vec<u8>, AppendError> {
    let whole = |first| Layout::fresh(first).write(true, rows.iter());
    rows.first().map_or(Ok(Vec::new()), whole)
}

/// Adds the runs that the file at `path` does not have yet, under its own header, and returns how
/// many those were. codecarbon would rename a file with other columns, and its dashboard sums rows.
pub fn append(path: &Path, rows: &[Row]) -> Result<usize, AppendError> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut file = File::options()
        .read(true)
        .append(true)
        .create(true)
        .open(path)?;
    lock(&file)?;
    let length = file.metadata()?.len();
    if length > MAX_BYTES {
        return Err(AppendError::TooLarge);
    }
    let mut old = Vec::new();
    (&file).take(length).read_to_end(&mut old)?;
    // Not decoded: what is appended is UTF-8, and would spoil a file in another encoding.
    let old = String::from_utf8_lossy(&old);

    let is_empty = old.trim_start_matches('\u{feff}').trim().is_empty();
    let layout = match (is_empty, rows.first()) {
        (_, None) => return Ok(0),
        (true, Some(row)) => Layout::fresh(row),
        (false, _) => Layout::of(&old).ok_or(AppendError::Foreign)?,
    };
    let mut seen = HashSet::new();
    let is_new = |row: &&Row| !old.contains(&row.run_id) && seen.insert(row.run_id.clone());
    let rows = Vec::from_iter(rows.iter().filter(is_new));
    let mut lines = layout.write(is_empty, rows.iter().copied())?;
    if !is_empty && !rows.is_empty() && !old.ends_with(['\n', '\r']) {
        lines.insert(0, b'\n');
    }
    // codecarbon takes no lock, but one write to the end of a file is not torn by another.
    if let Err(error) = file.write_all(&lines) {
        let _ = file.set_len(length);
        return Err(error.into());
    }
    Ok(rows.len())
}

/// The lock ends when the file is closed.
fn lock(file: &File) -> Result<(), AppendError> {
    let deadline = Instant::now() + PATIENCE;
    // Any other failure is a file system with no locks, where the single write has to do.
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        if Instant::now() > deadline {
            return Err(AppendError::Locked);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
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
        let is_comma = |line: StringRecord| line.get(emissions).is_some_and(|it| it.contains(','));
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

    fn write<'a>(
        &self,
        with_header: bool,
        rows: impl Iterator<Item = &'a Row>,
    ) -> Result<Vec<u8>, AppendError> {
        let mut writer = WriterBuilder::new();
        let mut writer = writer
            .delimiter(self.separator)
            .terminator(self.line_end)
            .from_writer(Vec::new());
        if with_header {
            writer.write_record(&self.header)?;
        }
        for row in rows {
            writer.write_record(
                self.header
                    .iter()
                    .map(|column| row.cell(column, self.decimal_mark)),
            )?;
        }
        Ok(writer.into_inner().map_err(|error| error.into_error())?)
    }
}
