use std::io;
use std::path::PathBuf;

use candle_meter_energy::ControlError;
use candle_meter_record::ReadError;

/// Why there is no verdict.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("the command `{command}` {fault}. {}", shown(output))]
    Command {
        command: String,
        fault: String,
        output: String,
    },
    #[error("interrupted")]
    Interrupted,
    #[error("{0}")]
    NothingToJudge(String),
    #[error(
        "the two cannot be compared: their {what} is {base} in the base, and {head} in the head"
    )]
    Incomparable {
        what: &'static str,
        base: String,
        head: String,
    },
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error("the rule for {0:?} matches no layer, and so would check nothing")]
    IdleRule(String),
    #[error("{0} has a budget, but was not measured")]
    Unmeasured(String),
    #[error("{0}")]
    Design(String),
    #[error(transparent)]
    Control(#[from] ControlError),
    #[error(
        "the GPU is NOT back as it was: {cause}. `candle-meter sweep --restore` tries again, from {}. Delete that file if the GPU is gone",
        journal.display()
    )]
    NotRestored { journal: PathBuf, cause: Box<Error> },
    #[error(transparent)]
    Run(#[from] ReadError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    pub(crate) fn in_file(path: impl Into<PathBuf>, problem: impl ToString) -> Self {
        Self::File {
            path: path.into(),
            problem: problem.to_string(),
        }
    }
}

fn shown(output: &str) -> String {
    match output.trim_end() {
        "" => "It printed nothing.".to_owned(),
        output => format!("Its output ends:\n{output}"),
    }
}
