//! The `candle-meter` program: arguments in, text out.

#![warn(clippy::print_stderr, clippy::print_stdout)]

mod choose;
mod completions;
mod cost;
mod doctor;
mod error;
mod export;
mod gate;
mod lessons;
mod output;
mod plan;
mod predict;
mod report;
mod runs;
mod sweep;
mod tell;
mod values;
mod work;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::tell::tell;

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
    /// Choose the layers to recompute so that a step fits in memory. Status 1 is that nothing fits
    Plan(plan::Plan),
    /// Price stored runs, or Vertex AI's jobs
    Cost(cost::Cost),
    /// Rank the machines that could be rented for a run. Status 1 is that none will do
    Choose(Box<choose::Choose>),
    /// Run a command under many settings, and find the one that takes the fewest joules
    Sweep(Box<sweep::Sweep>),
    /// Fail if a layer has become slower or larger. Status 1 is a regression, and 3 inconclusive
    Gate(Box<gate::Gate>),
    /// Say what can be measured on this machine, and how to fix what cannot
    Doctor(doctor::Doctor),
    /// Print a script that completes these commands in a shell
    Completions(completions::Completions),
}

fn main() -> ExitCode {
    let done = |()| ExitCode::SUCCESS;
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        // It repeats the argument, which may hold a credential.
        Err(error) if error.use_stderr() => {
            tell!("{error}");
            return ExitCode::from(BAD_INPUT);
        }
        Err(help) => help.exit(),
    };
    let outcome = match command {
        Command::Report(report) => report.run().map(done),
        Command::Export(export) => export.run().map(done),
        Command::Predict(predict) => predict.run().map(done),
        Command::Plan(plan) => plan.run(),
        Command::Cost(cost) => cost.run().map(done),
        Command::Choose(choose) => choose.run(),
        Command::Sweep(sweep) => sweep.run().map(done),
        Command::Gate(gate) => gate.run(),
        Command::Doctor(doctor) => doctor.run().map(done),
        Command::Completions(completions) => completions.run(Cli::command()).map(done),
    };
    match outcome {
        Ok(status) => status,
        Err(error) => {
            tell!("error: {error}");
            ExitCode::from(BAD_INPUT)
        }
    }
}
