//! The errors of the gate, of sweeps and of `tune`. Their messages are shown to the user as they are.

use std::io;
use std::path::PathBuf;

use candle_meter_energy::ControlError;
use candle_meter_record::ReadError;

/// Why a command that runs trials has no result.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A trial's command failed, hung or recorded no usable run.
    #[error("the command `{command}` {failure}. {}", describe_output(output))]
    Command {
        /// The command, without credentials.
        command: String,
        /// What went wrong, as the rest of a sentence about the command.
        failure: String,
        /// The last lines that it printed.
        output: String,
    },
    /// A signal such as Ctrl-C arrived.
    #[error("interrupted")]
    Interrupted,
    /// A run is missing, or lacks the data that is needed.
    #[error("{0}")]
    UnusableRun(String),
    /// The base and the head ran under different conditions.
    #[error(
        "the runs cannot be compared: their {what} is {base:?} in the base, and {head:?} in the head"
    )]
    Incomparable {
        /// The condition that differs.
        what: &'static str,
        /// Its value in the base.
        base: String,
        /// Its value in the head.
        head: String,
    },
    /// A file or folder is invalid, or cannot be read or written.
    #[error("{}: {}", .0.display(), .1)]
    File(PathBuf, String),
    /// A baseline or a sweep's folder was written by a later release.
    #[error("{}: it has format version {}, which needs a newer candle-meter", .0.display(), .1)]
    NewerFormat(PathBuf, u32),
    /// A pattern in the gate's rules matches no layer.
    #[error("the rule for {0:?} matches no layer: correct its path, or remove it")]
    UnusedRule(String),
    /// A metric has a budget but no value.
    #[error("{0} has a budget, but was not measured")]
    Unmeasured(String),
    /// A sweep cannot run with the settings that it was given.
    #[error("{0}")]
    InvalidSweep(String),
    /// A GPU's power limit or clock cannot be read or set.
    #[error(transparent)]
    Control(#[from] ControlError),
    /// A GPU still has a sweep's power limit or clock lock.
    #[error(
        "the GPU's original settings were NOT restored: {cause}. Run `candle-meter sweep --restore` to try again. If the GPU no longer exists, delete {}",
        journal.display()
    )]
    NotRestored {
        /// The file that has the original settings.
        journal: PathBuf,
        /// Why they could not be restored.
        cause: Box<Error>,
    },
    /// A run file cannot be read.
    #[error(transparent)]
    Run(#[from] ReadError),
    /// Any other I/O error.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    pub(crate) fn in_file(path: impl Into<PathBuf>, problem: impl ToString) -> Self {
        Self::File(path.into(), problem.to_string())
    }

    pub(crate) fn unusable_run(problem: &str) -> Self {
        Self::UnusableRun(problem.to_owned())
    }
}

fn describe_output(output: &str) -> String {
    match output.trim_end() {
        "" => "It printed nothing.".to_owned(),
        output => format!("Its output ends:\n{output}"),
    }
}
