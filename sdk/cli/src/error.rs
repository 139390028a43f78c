use std::io;
use std::path::PathBuf;

use candle_meter_codecarbon::AppendError;
use candle_meter_energy::GridError;
use candle_meter_otlp::{Mistake, Problem};
use candle_meter_record::ReadError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Setting(#[from] candle_meter_input::SettingError),
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Grid(#[from] GridError),
    #[error(
        "the run {0:?} has no energy to export: it was recorded with energy off, or cut short at once"
    )]
    NoEnergy(String),
    #[error(
        "the run {0:?} is no benchmark, or did not finish: `candle_meter::Benchmark` makes one"
    )]
    NoBenchmark(String),
    #[error("the run {0:?} has no price: give --machine, --usd-per-hour or --usd-per-kwh")]
    NoPrice(String),
    #[error("{} is a folder. --vertex takes files, and runs go before it", .0.display())]
    NotAJob(PathBuf),
    #[error("{0} does not go with that value of --to")]
    IdleFlag(&'static str),
    #[error("{0}")]
    NoCollector(&'static str),
    #[error(transparent)]
    Variable(#[from] Mistake),
    #[error("the run was not sent whole: {0}")]
    NotSent(#[from] Problem),
    #[error("cannot add to {}: {}", .0.display(), .1)]
    Append(PathBuf, AppendError),
    #[error("{} is {}, and would be lost: give the output another name", .0.display(), .1)]
    WouldOverwrite(PathBuf, &'static str),
    #[error("{} would lose what it holds: give --save a new file, or that of --predictor", .0.display())]
    WouldReplacePredictor(PathBuf),
    #[error(transparent)]
    Predict(#[from] candle_meter_input::Error),
    #[error("the processor could not be timed: {0}")]
    Calibration(#[from] candle_meter_calibrate::Error),
    #[error(transparent)]
    Trials(#[from] candle_meter_trials::Error),
    #[error("there is nothing to hold it to: give --base, --baseline, or a budget in --config")]
    NoGate,
    #[error("the sensors cannot be read: {0}")]
    Sensors(io::Error),
    #[error("signals cannot be handled: {0}")]
    Signals(#[from] ctrlc::Error),
    #[error("{} has an earlier gate's runs: give --keep another folder", .0.display())]
    Kept(PathBuf),
    #[error("{} must have at least three runs, each of a process of its own", .0.display())]
    TooFewRuns(PathBuf),
    #[error("cannot read {}: {}", .0.display(), .1)]
    Folder(PathBuf, io::Error),
    #[error("cannot write {}: {}", .0.display(), .1)]
    Write(PathBuf, io::Error),
}
