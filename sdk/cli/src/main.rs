//! The `candle-meter` program. This file parses the command line and runs one of `commands`, which
//! calls the library crates and prints through `output` and `stderr`.

#![warn(clippy::print_stderr, clippy::print_stdout)]

mod args;
mod commands;
mod error;
mod output;
mod signals;
mod stderr;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::{
    choose, completions, cost, doctor, export, gate, plan, predict, report, runs, sweep, tune,
    watch,
};
use crate::stderr::log;

/// The exit status of any error. 1 and 3 are results of some commands.
const BAD_INPUT: u8 = 2;

/// Analyse the training runs that candle-meter has recorded, and predict the time and cost of new ones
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
    /// Show a run live in the terminal
    Watch(watch::Watch),
    /// List runs in a table, with the settings that differ and the main figures
    Runs(runs::Runs),
    /// Convert a run to another tool's format, or send it to an OpenTelemetry collector
    Export(export::Export),
    /// Predict a model's step time and memory for a batch size, sequence length or GPU
    Predict(Box<predict::Predict>),
    /// Choose which layers to recompute so that a step fits in memory. Exits with 1 if no plan fits
    Plan(plan::Plan),
    /// Calculate the cost of recorded runs or of Vertex AI jobs
    Cost(cost::Cost),
    /// Rank cloud machines for a training run. Exits with 1 if none meets the limits
    Choose(Box<choose::Choose>),
    /// Find the thread and allocator settings with which a command trains fastest
    Tune(tune::Tune),
    /// Run a command under many settings, and find the best: by its energy, its loss or another value
    Sweep(Box<sweep::Sweep>),
    /// Check whether a layer has become slower or larger. Exits with 1 for a regression, and 3 if inconclusive
    Gate(Box<gate::Gate>),
    /// Check what can be measured on this machine, and explain how to fix what cannot
    Doctor(doctor::Doctor),
    /// Print a shell completion script
    Completions(completions::Completions),
}

fn main() -> ExitCode {
    let done = |()| ExitCode::SUCCESS;
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        // clap's message repeats the argument, which may contain a credential.
        Err(error) if error.use_stderr() => {
            log!("{error}");
            return ExitCode::from(BAD_INPUT);
        }
        Err(help) => help.exit(),
    };
    let outcome = match command {
        Command::Report(report) => report.run().map(done),
        Command::Watch(watch) => watch.run().map(done),
        Command::Runs(runs) => runs.run().map(done),
        Command::Export(export) => export.run().map(done),
        Command::Predict(predict) => predict.run().map(done),
        Command::Plan(plan) => plan.run(),
        Command::Cost(cost) => cost.run().map(done),
        Command::Choose(choose) => choose.run(),
        Command::Tune(tune) => tune.run().map(done),
        Command::Sweep(sweep) => sweep.run().map(done),
        Command::Gate(gate) => gate.run(),
        Command::Doctor(doctor) => doctor.run().map(done),
        Command::Completions(completions) => completions.run(Cli::command()).map(done),
    };
    outcome.unwrap_or_else(|error| {
        log!("error: {error}");
        ExitCode::from(BAD_INPUT)
    })
}
