//! Reads a run file back as records. The file may still be growing, or be truncated or damaged.

mod error;
mod line;
mod lines;
mod migrate;

use std::fs::TryLockError;
use std::path::Path;

use jiff::Timestamp;
use serde::Deserialize;

pub use self::error::ReadError;
use self::line::Line;
use self::lines::Lines;
use self::migrate::Migration;
use crate::{FORMAT_VERSION, Finding, FindingCode, Grid, Record, RecordSink, Run};

/// The first line of a run file, or the part of it that `T` describes.
#[derive(Deserialize)]
struct Header<T> {
    run: T,
}

/// The start time in a run file's header, if this release can read it.
pub(crate) fn start_time(path: &Path) -> Option<Timestamp> {
    #[derive(Deserialize)]
    struct Start {
        format_version: u32,
        started: Timestamp,
    }

    let mut lines = Lines::open(path).ok()?;
    let Header::<Start> { run } = serde_json::from_slice(lines.next().ok()??).ok()?;
    (run.format_version <= FORMAT_VERSION).then_some(run.started)
}

/// Streams the records of a run file.
pub struct RunReader {
    run: Run,
    lines: Lines,
    migration: Migration,
    damaged_lines: u64,
    /// Its line and column.
    first_damage: Option<(u64, usize)>,
}

// `open` is generic and `next_record` is inline, so the record parsers are compiled only into the crates that
// call them. A training program does not.
impl RunReader {
    /// Opens a run file and checks its header.
    pub fn open(path: &(impl AsRef<Path> + ?Sized)) -> Result<Self, ReadError> {
        #[derive(Deserialize)]
        struct Version {
            format_version: u32,
        }

        let path = path.as_ref();
        let mut lines = Lines::open(path)?;
        let path = || path.to_owned();
        let not_a_run = |source| ReadError::NotARun {
            path: path(),
            source,
        };
        let line = lines.next()?.ok_or(ReadError::Empty { path: path() })?;
        // Read the version first, because the rest of a newer header may not fit our types.
        let Header::<Version> { run } = serde_json::from_slice(line).map_err(not_a_run)?;
        if run.format_version > FORMAT_VERSION {
            return Err(ReadError::Newer {
                path: path(),
                found: run.format_version,
            });
        }
        let Header { run } = serde_json::from_slice(line).map_err(not_a_run)?;
        Ok(Self {
            run,
            lines,
            migration: Migration::default(),
            damaged_lines: 0,
            first_damage: None,
        })
    }

    /// The header.
    pub fn run(&self) -> &Run {
        &self.run
    }

    /// Replaces the run's grid, so that it replays with another carbon intensity.
    pub fn set_grid(&mut self, grid: Grid) {
        self.run.grid = Some(grid);
    }

    /// Gives `sink` every record, the header first. Damaged lines are skipped, and reported in a
    /// finding at the end.
    pub fn replay(mut self, sink: &mut impl RecordSink) -> Result<(), ReadError> {
        sink.record(&Record::Run(self.run.clone().into()));
        while let Some(record) = self.next_record()? {
            sink.record(&record);
        }
        if let Some(finding) = self.damage() {
            sink.record(&Record::Finding(finding));
        }
        Ok(())
    }

    /// The next record after the header. `None` means that the file has no more for now.
    #[inline]
    pub fn next_record(&mut self) -> Result<Option<Record>, ReadError> {
        while let Some(line) = self.lines.next()? {
            // Checking the whole line for UTF-8 is faster than checking each of its strings.
            let parsed = str::from_utf8(line)
                .map_or_else(|_| serde_json::from_slice(line), serde_json::from_str);
            match parsed.map(|Line(record)| record) {
                Ok(Some(Record::Run(_))) => {
                    return Err(ReadError::SecondRun {
                        path: self.lines.path.clone(),
                        line: self.lines.number,
                    });
                }
                Ok(Some(mut record)) => {
                    self.migration.apply(&mut record);
                    return Ok(Some(record));
                }
                Ok(None) => {}
                // The writer is in the middle of this line, or was killed there.
                Err(error) if error.is_eof() && !line.ends_with(b"\n") => {
                    self.lines.keep();
                    break;
                }
                Err(error) => {
                    self.damaged_lines += 1;
                    self.first_damage
                        .get_or_insert((self.lines.number, error.column()));
                }
            }
        }
        Ok(None)
    }

    /// The finding about the lines that were skipped so far.
    pub fn damage(&self) -> Option<Finding> {
        let (count, (line, column)) = (self.damaged_lines, self.first_damage?);
        let message = format!(
            "Skipped {count} damaged line(s) of the run file. The first is line {line}, \
             at column {column}."
        );
        Some(Finding::new(FindingCode::DamagedFile, message))
    }

    /// How much of the file has not been read.
    pub fn unread_bytes(&self) -> u64 {
        self.lines.unread_bytes()
    }

    /// Whether the file has been emptied, or another has taken its place.
    pub fn is_replaced(&self) -> bool {
        self.lines.is_replaced()
    }

    /// Whether a process has the file open for writing. `None` if the file's lock cannot tell: a lock
    /// of another machine may not be seen here.
    pub fn has_writer(&self) -> Option<bool> {
        let file = self.lines.file();
        match self.run.locks_file.then(|| file.try_lock_shared())? {
            Ok(()) => file
                .unlock()
                .ok()
                .and(self.run.host.is_here().then_some(false)),
            Err(TryLockError::WouldBlock) => Some(true),
            Err(TryLockError::Error(_)) => None,
        }
    }
}
