//! Reads a run file back as records. The file may still be growing, or be truncated or damaged.

mod line;
mod migrate;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::Deserialize;

use self::line::Line;
use self::migrate::Migration;
use crate::{FORMAT_VERSION, Finding, FindingCode, Grid, Record, RecordSink, Run};

/// Twice the longest line that the meter can write.
const MAX_LINE_BYTES: u64 = 64 << 20;

/// Why a run could not be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ReadError {
    #[error("cannot read {}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("{} holds no runs: give a run folder, or the folder that holds them", path.display())]
    NoRuns { path: PathBuf },
    #[error("{} is empty: its run ended before anything was written", path.display())]
    Empty { path: PathBuf },
    #[error(
        "{} is not a run file, which is UTF-8 JSON Lines with a \"run\" record first: {source}",
        path.display()
    )]
    NotARun {
        path: PathBuf,
        source: serde_json::Error,
    },
    #[error(
        "{} has format version {found}, and this program reads up to version {FORMAT_VERSION}: \
         upgrade candle-meter",
        path.display()
    )]
    Newer { path: PathBuf, found: u32 },
    #[error("line {line} of {} is longer than the limit of 64 MiB", path.display())]
    LongLine { path: PathBuf, line: u64 },
    #[error("line {line} of {} starts a second run: keep each run in its own file", path.display())]
    SecondRun { path: PathBuf, line: u64 },
    #[error(
        "{} and {} are not two ranks of one job: keep each run in its own folder",
        one.display(), other.display()
    )]
    Mixed { one: PathBuf, other: PathBuf },
}

impl ReadError {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Io {
            path: path.to_owned(),
            source,
        }
    }
}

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
}

// `open` and `replay` are generic, so the record parsers are compiled only into the crates that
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
        Ok(Self { run, lines })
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
        sink.record(&Record::Run(self.run.into()));
        let (mut damaged, mut first_damage) = (0_u64, None);
        let mut migration = Migration::default();
        while let Some(line) = self.lines.next()? {
            match serde_json::from_slice(line).map(|Line(record)| record) {
                Ok(Some(Record::Run(_))) => {
                    return Err(ReadError::SecondRun {
                        path: self.lines.path,
                        line: self.lines.number,
                    });
                }
                Ok(Some(mut record)) => {
                    migration.apply(&mut record);
                    sink.record(&record);
                }
                Ok(None) => {}
                // The writer is in the middle of this line, or was killed there.
                Err(error) if error.is_eof() && !line.ends_with(b"\n") => break,
                Err(error) => {
                    damaged += 1;
                    first_damage.get_or_insert((self.lines.number, error));
                }
            }
        }
        if let Some((line, error)) = first_damage {
            let column = error.column();
            let message = format!(
                "Skipped {damaged} damaged line(s) of the run file. The first is line {line}, \
                 at column {column}."
            );
            let finding = Finding::new(FindingCode::DamagedFile, message);
            sink.record(&Record::Finding(finding));
        }
        Ok(())
    }
}

/// A file's lines that are not blank, with their line ends.
struct Lines {
    path: PathBuf,
    file: BufReader<File>,
    line: Vec<u8>,
    number: u64,
}

impl Lines {
    fn open(path: &Path) -> Result<Self, ReadError> {
        let file = crate::files::open(path).map_err(ReadError::io(path))?;
        Ok(Self {
            path: path.to_owned(),
            file: BufReader::with_capacity(1 << 16, file),
            line: Vec::new(),
            number: 0,
        })
    }

    fn next(&mut self) -> Result<Option<&[u8]>, ReadError> {
        loop {
            self.line.clear();
            self.number += 1;
            let mut file = self.file.by_ref().take(MAX_LINE_BYTES);
            let read = file.read_until(b'\n', &mut self.line);
            match read.map_err(ReadError::io(&self.path))? as u64 {
                0 => return Ok(None),
                MAX_LINE_BYTES => {
                    return Err(ReadError::LongLine {
                        path: self.path.clone(),
                        line: self.number,
                    });
                }
                _ if self.line.trim_ascii().is_empty() => {}
                _ => {
                    let byte_order_mark = "\u{feff}".as_bytes();
                    return Ok(self.line.strip_prefix(byte_order_mark).or(Some(&self.line)));
                }
            }
        }
    }
}
