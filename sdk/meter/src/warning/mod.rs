//! The problems that the meter reports without stopping training. Each becomes a [`Finding`].
//!
//! To add one, add a variant to [`Warning`] and its code to [`Warning::code`]. Then pass it to
//! `Trace::warn` on a training thread, or to `Output::warn` on the worker.

mod logger;

use std::io;
use std::path::PathBuf;

use candle_meter_analysis::cell;
use candle_meter_codecarbon::AppendError;
use candle_meter_energy::SensorWarning;
use candle_meter_record::{Finding, FindingCode};

pub(crate) use self::logger::Logger;

/// What can go wrong without stopping training.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Warning {
    #[error(
        "No backward pass went through the meter, so backward times are unknown and count as \
         \"other\". Call `candle_meter::backward(&loss)` or `Metered::backward_step(&loss)` in \
         place of `loss.backward()`. A program that only evaluates avoids this warning with a \
         `meter.phase(..)` around its steps, and no `vars`."
    )]
    UnmeteredBackward,
    #[error(
        "Backward passes ran only outside steps, so they are not timed. Open a step before the \
         forward pass with `let _step = meter.step();`. Note that `let _ =` ends it at once."
    )]
    NoStep,
    #[error("The backward pass is timed as a whole, not by layer, because {0}.")]
    WholeBackward(String),
    #[error(
        "Operators are not timed, and only the layers that the program marks have rows, because {0}."
    )]
    NoOperators(&'static str),
    #[error(
        "These times are from the host's clock: they show when work was queued on {device}, not \
         when it ran. {advice}"
    )]
    HostClock {
        device: String,
        advice: &'static str,
    },
    #[error(
        "The loss is on {found}, but the meter times {declared}, so these times do not show when \
         that work ran. Pass the model's device to `Meter::builder(..).device(..)`."
    )]
    OtherDevice { declared: String, found: String },
    #[error("The device could not time some steps, so they are counted as dropped: {0}.")]
    DeviceClock(String),
    #[error(
        "Layers were called on a thread that has no open step or phase, so they are counted but \
         not timed. Their time is included in the layer or step that waited for that thread."
    )]
    StrayLayers,
    #[error(
        "The limit of {0} was reached. The time of any more counts towards the enclosing layer."
    )]
    Limit(&'static str),
    #[error("The limit of 1,000 different phases was reached. Further ones share `(more phases)`.")]
    PhaseLimit,
    #[error("The meter's thread is not keeping up, so some steps are counted as dropped.")]
    Overflow,
    #[error("Cannot write to {}: {}. Training goes on, and the meter keeps trying.", .0.display(), .1)]
    RunFile(PathBuf, io::Error),
    #[error(
        "The run file in {} was removed or changed during the run, so the meter wrote it again. It \
         is complete, unless it was emptied. To run without a run file, set CANDLE_METER=off.",
        .0.display()
    )]
    RunDisturbed(PathBuf),
    #[error(transparent)]
    Sensor(SensorWarning),
    #[error("Energy is unknown, because the sensors' thread could not start: {0}.")]
    NoSampler(io::Error),
    #[error(
        "No layer is of the calibrated kind {0:?}, so that calibration has no effect. The JSON \
         report gives each layer's kind."
    )]
    UnusedCalibration(String),
    #[error(
        "The run was not added to {}: {}. `candle-meter export --to codecarbon` can add it later.",
        .0.display(), .1
    )]
    EmissionsFile(PathBuf, AppendError),
    #[error("One of codecarbon's settings is not used: {0}.")]
    CodecarbonSetting(String),
    #[error(
        "candle was compiled without optimisation: a simple operation took {0:.0} times as long as \
         copying its memory, where a few times is usual. Run with `--release`, or set \
         `opt-level = 3` under `[profile.dev.package.\"*\"]` in Cargo.toml."
    )]
    DebugBuild(f64),
    #[error(
        "No span has reached `tracing_layer()`, so no layer comes from one. Set the subscriber up \
         before the model is built, and put any level filter on the logger alone, with \
         `with_filter`. A model that has no spans needs `.vars(&varmap)` or `#[instrument_layer]`."
    )]
    NoSpans,
    #[error(
        "No choice of recomputed blocks keeps a step under the memory cap of {}. Training goes on \
         with the choice that needs the least, {}. Use a smaller batch, or put more of the model \
         in `Recompute`.",
        cell::bytes(Some(*cap_bytes)), cell::bytes(Some(*smallest_bytes))
    )]
    OverCap { cap_bytes: u64, smallest_bytes: u64 },
    #[error(
        "The model has none of the blocks that the plan keeps, such as {0:?}, so every block is \
         recomputed. Make the plan from a run of this model."
    )]
    UnusedPlan(String),
    #[error(
        "The block {block:?} keeps its activations and is not recomputed, because {reason}. Other \
         such blocks are kept too, without a warning. To save memory, move that part out of the \
         `Recompute`."
    )]
    KeptBlock { block: String, reason: &'static str },
    #[error(
        "The predictor file was not updated with this run's timings: {0}. \
         `candle-meter predict RUN --save FILE` can do that later."
    )]
    PredictorFile(candle_meter_input::Error),
    #[cfg(not(feature = "otlp"))]
    #[error(
        "{0} is set, but nothing is sent: turn on candle-meter's feature `otlp`. \
         `candle-meter export --to otlp` can send the run later, and CANDLE_METER_EXPORT=off ends \
         this warning."
    )]
    NoExport(&'static str),
    #[cfg(feature = "otlp")]
    #[error("{0}.")]
    ExportSetting(String),
    #[cfg(feature = "otlp")]
    #[error(
        "The OpenTelemetry export has a problem: {0}. Training goes on, and data that does not \
         arrive is counted as dropped. The run file has all of it, and \
         `candle-meter export --to otlp` can send it later."
    )]
    Export(candle_meter_otlp::ExportError),
    #[error(
        "{0} The run file is not affected. Check that no sink hangs, and make a slow one faster, \
         for example by writing in batches."
    )]
    SlowSinks(String),
    #[error("A sink gets no events, because its thread could not start: {0}.")]
    NoSinkThread(io::Error),
    #[error(
        "{0} panicked, and is turned off for the rest of the run. Training and the run file go on."
    )]
    Panicked(&'static str),
    #[error("The meter's thread did not finish, so the last steps may be missing.")]
    Unfinished,
    #[error("Nothing is recorded, because the meter's thread could not start: {0}.")]
    NoThread(io::Error),
}

impl Warning {
    pub(crate) fn code(&self) -> FindingCode {
        match self {
            Self::UnmeteredBackward => FindingCode::UnmeteredBackward,
            Self::NoStep => FindingCode::NoStep,
            Self::WholeBackward(_) => FindingCode::WholeBackward,
            Self::NoOperators(_) => FindingCode::NoOperators,
            Self::HostClock { .. } => FindingCode::HostClock,
            Self::OtherDevice { .. } => FindingCode::OtherDevice,
            Self::DeviceClock(_) => FindingCode::DeviceClock,
            Self::StrayLayers => FindingCode::StrayLayers,
            Self::Limit(_) | Self::PhaseLimit => FindingCode::Limit,
            Self::Overflow => FindingCode::Overflow,
            Self::RunFile(..) | Self::RunDisturbed(_) => FindingCode::RunFile,
            Self::Sensor(warning) => warning.code(),
            Self::UnusedCalibration(_) => FindingCode::UnusedCalibration,
            Self::EmissionsFile(..) => FindingCode::EmissionsFile,
            Self::CodecarbonSetting(_) => FindingCode::CodecarbonSetting,
            Self::DebugBuild(_) => FindingCode::DebugBuild,
            Self::OverCap { .. } => FindingCode::OverCap,
            Self::UnusedPlan(_) => FindingCode::UnusedPlan,
            Self::KeptBlock { .. } => FindingCode::BlockKept,
            Self::NoSpans => FindingCode::NoSpans,
            Self::PredictorFile(_) => FindingCode::PredictorFile,
            #[cfg(not(feature = "otlp"))]
            Self::NoExport(_) => FindingCode::NoExport,
            #[cfg(feature = "otlp")]
            Self::ExportSetting(_) => FindingCode::ExportSetting,
            #[cfg(feature = "otlp")]
            Self::Export(_) => FindingCode::Export,
            Self::SlowSinks(_) => FindingCode::Sink,
            Self::Panicked(_)
            | Self::Unfinished
            | Self::NoSinkThread(_)
            | Self::NoThread(_)
            | Self::NoSampler(_) => FindingCode::MeterThread,
        }
    }

    /// A run gives only one warning for each key.
    pub(crate) fn key(&self) -> (FindingCode, &'static str) {
        let cause = match self {
            Self::Limit(what) | Self::Panicked(what) => what,
            Self::RunDisturbed(_) => "run-disturbed",
            Self::NoSinkThread(_) => "sink-thread",
            _ => "",
        };
        (self.code(), cause)
    }

    pub(crate) fn finding(&self) -> Finding {
        Finding::new(self.code(), self.to_string())
    }
}
