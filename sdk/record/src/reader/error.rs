//! [`ReadError`].

use std::io;
use std::path::{Path, PathBuf};

use crate::FORMAT_VERSION;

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
