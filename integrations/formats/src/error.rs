//! The error that all the writers in this crate return.

use std::io;

use candle_meter_record::ReadError;

/// Why a run could not be written in another format.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the variants' types say it")]
pub enum WriteError {
    #[error(transparent)]
    Run(#[from] ReadError),
    #[error(transparent)]
    Output(#[from] io::Error),
}

/// Keeps the kind of an I/O error, such as a closed pipe, which csv's own conversion hides.
impl From<csv::Error> for WriteError {
    fn from(error: csv::Error) -> Self {
        Self::Output(match error.kind() {
            csv::ErrorKind::Io(cause) => io::Error::new(cause.kind(), error),
            _ => error.into(),
        })
    }
}
