//! The `candle-meter` program: arguments in, text out.

mod error;
mod export;
mod output;
mod predict;
mod report;
mod runs;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

const BAD_INPUT: u8 = 2;

/// Reports on the runs that candle-meter has recorded, and predicts others.
#[derive(Parser)]
#[command(name = "candle-meter", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show where the time and energy of a run went
    Report(report::Report),
    /// Write a run in another tool's format, or send it to a collector
    Export(export::Export),
    /// Predict the time and memory of a model, for any batch, sequence or GPU
    Predict(Box<predict::Predict>),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Report(report) => report.run(),
        Command::Export(export) => export.run(),
        Command::Predict(predict) => predict.run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(BAD_INPUT)
        }
    }
}
