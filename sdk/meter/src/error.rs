//! The one error type of the public API.

use std::fmt::{self, Debug, Display, Formatter};

use candle_meter_analysis::cell;
use candle_meter_energy::GridError;
use candle_meter_input::SettingError;

use candle_meter_analysis::Summary;
use candle_meter_record::Finding;

/// Why a meter could not start, or why its run counts as failed.
///
/// ```
/// # use candle_meter::{Detail, Error, Meter};
/// let outcome = Meter::builder("bert").detail(Detail::Every(0)).start();
/// assert!(matches!(outcome, Err(Error::Setting { setting, .. }) if setting == "detail"));
/// ```
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A builder method, a variable or a key in a file was given a value that it cannot take.
    #[error("{setting} is {value:?}, but {problem}")]
    #[non_exhaustive]
    Setting {
        /// The method, the variable or the key.
        setting: String,
        /// What it was given.
        value: String,
        /// What is wrong with that, and what it takes.
        problem: String,
    },
    /// The run has findings that were chosen with [`fail_on`](crate::MeterBuilder::fail_on).
    #[error(
        "the run has findings that are set to fail it:{}",
        list_findings(findings)
    )]
    #[non_exhaustive]
    Findings {
        /// Those findings.
        findings: Vec<Finding>,
        /// What `finish` would have returned.
        summary: Box<Summary>,
    },
}

fn list_findings(findings: &[Finding]) -> String {
    let line = |finding: &Finding| format!("\n{}", cell::printable(&finding.to_string()));
    findings.iter().map(line).collect()
}

/// Shows the message, because this is what a `main` that returns the error prints.
impl Debug for Error {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl Error {
    pub(crate) fn expected(setting: &str, value: impl Display, expected: &str) -> Self {
        SettingError::expected(setting, value, expected).into()
    }

    pub(crate) fn of_grid(GridError { setting, problem }: GridError) -> Self {
        Self::Setting {
            setting: setting.origin,
            value: setting.value,
            problem,
        }
    }
}

impl From<SettingError> for Error {
    fn from(error: SettingError) -> Self {
        Self::Setting {
            setting: error.setting,
            value: error.value,
            problem: error.problem,
        }
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::wrap(error)
    }
}
