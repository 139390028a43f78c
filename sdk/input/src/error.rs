//! The error for input that cannot be used, with macros that build it.

use std::io;
use std::path::{Path, PathBuf};

/// Why a file, a name or a request cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum Error {
    #[error("{given:?} is not a known {what}. The nearest are {nearest}{advice}")]
    Unknown {
        what: &'static str,
        given: String,
        nearest: String,
        advice: &'static str,
    },
    /// Any other invalid input, such as an impossible shape or an incomplete request.
    #[error("{0}")]
    Invalid(String),
    #[error("{place}: {cause}")]
    At { place: String, cause: Box<Error> },
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Csv(#[from] csv::Error),
    #[error("{}{}", if .0.is_data() { "" } else { "it is not valid JSON: " }, .0)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Run(#[from] candle_meter_record::ReadError),
    #[error("{} has format version {found}, which needs a newer candle-meter", path.display())]
    Newer { path: PathBuf, found: u32 },
}

impl Error {
    /// Prefixes the error with the file, line or layer where it occurred.
    pub fn at(self, place: impl ToString) -> Self {
        Self::At {
            place: place.to_string(),
            cause: self.into(),
        }
    }
}

/// Runs `read`, and names the file in its error.
pub fn in_file<T>(path: &Path, read: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    read().map_err(|error| error.at(path.display()))
}

/// An [`Error::Invalid`] with a formatted message.
#[macro_export]
macro_rules! invalid {
    ($($message:tt)*) => {
        $crate::Error::Invalid(format!($($message)*))
    };
}

/// Returns an [`Error::Invalid`] with the message unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::invalid!($($message)*));
        }
    };
}
