//! The `candle-meter` program: arguments in, text out.

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use candle_meter_record::{ReadError, RunReader};
use candle_meter_report::{Summary, summarize};
use clap::{Args, Parser, Subcommand, ValueEnum};

const BAD_INPUT: u8 = 2;

/// Reports on the runs that candle-meter has recorded.
#[derive(Parser)]
#[command(name = "candle-meter", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show where each step of a run went
    Report(Report),
}

#[derive(Args)]
struct Report {
    /// A run folder, or a folder of runs, meaning its newest
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// How to print it
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    format: Format,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// Tables that fit 100 columns
    Text,
    /// An object for one run, an array for several
    Json,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("{} is a run file, and would be lost: give --output another name", .0.display())]
    WouldOverwriteRun(PathBuf),
    #[error("cannot write {}: {}", .0.display(), .1)]
    Write(PathBuf, io::Error),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Report(arguments) => report(arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(BAD_INPUT)
        }
    }
}

fn report(arguments: Report) -> Result<(), Error> {
    let summaries = arguments.runs.iter().map(|run| summarize(run));
    let summaries = summaries.collect::<Result<Vec<_>, _>>()?;
    let text = match (arguments.format, &*summaries) {
        (Format::Text, all) => Vec::from_iter(all.iter().map(Summary::to_string)).join("\n"),
        (Format::Json, [one]) => serde_json::to_string_pretty(one)? + "\n",
        (Format::Json, several) => serde_json::to_string_pretty(several)? + "\n",
    };
    deliver(&text, arguments.output)
}

fn deliver(text: &str, output: Option<PathBuf>) -> Result<(), Error> {
    match output {
        Some(path) if path.is_file() && RunReader::open(&path).is_ok() => {
            Err(Error::WouldOverwriteRun(path))
        }
        Some(path) => std::fs::write(&path, text).map_err(|error| Error::Write(path, error)),
        None => match io::stdout().write_all(text.as_bytes()) {
            // A reader such as `head` has had all that it wants.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            written => written.map_err(|error| Error::Write("standard output".into(), error)),
        },
    }
}
