//! Every error of the program. `main` prints it after `error: `, and exits with status 2.

use std::io;
use std::path::PathBuf;

use candle_meter_codecarbon::AppendError;
use candle_meter_energy::GridError;
use candle_meter_otlp::{ExportError, VariableError};
use candle_meter_record::ReadError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Setting(#[from] candle_meter_input::SettingError),
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Query(#[from] candle_meter_report::listing::QueryError),
    #[error("the terminal cannot be used: {0}")]
    Terminal(io::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Grid(#[from] GridError),
    #[error(
        "the run {0:?} has no energy to export: it was recorded with energy off, or ended before the first reading"
    )]
    NoEnergy(String),
    #[error(
        "the run {0:?} is not a benchmark, or did not finish: record one with `candle_meter::Benchmark`"
    )]
    NoBenchmark(String),
    #[error("the run {0:?} has no price: give --machine, --usd-per-hour or --usd-per-kwh")]
    NoPrice(String),
    #[error(
        "the run trained on a GPU, and {0} has none, so the run's times do not apply to it: name a machine with a GPU"
    )]
    NoGpu(String),
    #[error("{} is a folder. --vertex takes JSON files: put run folders before it", .0.display())]
    VertexFolder(PathBuf),
    #[error("{0} does not go with this --to format")]
    UnusedFlag(&'static str),
    #[error("{0}")]
    NoCollector(&'static str),
    #[error(transparent)]
    Variable(#[from] VariableError),
    #[error("the run was not sent completely: {0}")]
    NotSent(#[from] ExportError),
    #[error("cannot append to {}: {}", .0.display(), .1)]
    Append(PathBuf, AppendError),
    #[error("{} is {}, and would be lost: give the output another name", .0.display(), .1)]
    WouldOverwrite(PathBuf, &'static str),
    #[error("{} already exists, and would lose what it holds: give --save a new file, or the same file as --predictor", .0.display())]
    WouldReplacePredictor(PathBuf),
    #[error(transparent)]
    Predict(#[from] candle_meter_input::Error),
    #[error("candle's operators could not be timed on this processor: {0}")]
    Calibration(#[from] candle_meter_calibrate::Error),
    #[error(transparent)]
    Trials(#[from] candle_meter_trials::Error),
    #[error(
        "there is nothing to check the run against: give --base, --baseline, or a budget in --config"
    )]
    NothingToCheck,
    #[error("the sensors cannot be read: {0}")]
    Sensors(io::Error),
    #[error("cannot install the signal handler: {0}")]
    Signals(#[from] ctrlc::Error),
    #[error("{} already contains an earlier gate's runs: give --keep another folder", .0.display())]
    KeepFolderExists(PathBuf),
    #[error("{} must contain at least three runs, each from a separate process", .0.display())]
    TooFewRuns(PathBuf),
    #[error("cannot read {}: {}", .0.display(), .1)]
    ReadFolder(PathBuf, io::Error),
    #[error("cannot write {}: {}", .0.display(), .1)]
    Write(PathBuf, io::Error),
}
