use std::io::{self, Write};
use std::path::PathBuf;

use candle_meter_analysis::cell;
use candle_meter_codecarbon::AppendError;
use candle_meter_energy::Notice;
use candle_meter_record::{Finding, FindingCode};

use crate::spans::Log;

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
        "These times are the host's: they show when work was queued on {device}, not when it ran. \
         {advice}"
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
    #[error("Steps that the device could not time are left out and counted: {0}.")]
    DeviceClock(String),
    #[error(
        "Layers were called on a thread with no step or phase, and are counted but not timed. \
         Their time belongs to whatever waited for them."
    )]
    StrayLayers,
    #[error("The limit of {0} was reached. What is beyond it counts towards the enclosing row.")]
    Limit(&'static str),
    #[error("The limit of 1,000 different phases was reached. Further ones share `(more phases)`.")]
    PhaseLimit,
    #[error("The meter's thread is not keeping up, so some steps are left out and counted.")]
    Overflow,
    #[error("Cannot write to {}: {}. Training goes on, and the meter keeps trying.", .0.display(), .1)]
    RunFile(PathBuf, io::Error),
    #[error(
        "The run file in {} was removed or changed, and has been written there again: in full, unless \
         it was emptied. CANDLE_METER=off is the way to have none.",
        .0.display()
    )]
    RunDisturbed(PathBuf),
    #[error(transparent)]
    Sensor(Notice),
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
        "No span has reached `tracing_layer()`, so there are no layers. Set the subscriber up before \
         the model is built, and put any level filter on the logger alone, with `with_filter`. A \
         model that has no spans needs `#[instrument_layer]` or `Instrumented`."
    )]
    NoSpans,
    #[error(
        "No choice of blocks keeps a step under the cap of {}. Training goes on with the one that \
         needs least, which is {}. Use a smaller batch, or put more of the model in `Recompute`.",
        cell::bytes(Some(*cap_bytes)), cell::bytes(Some(*smallest_bytes))
    )]
    OverCap { cap_bytes: u64, smallest_bytes: u64 },
    #[error(
        "The model has none of the blocks that the plan keeps, such as {0:?}, so every block is \
         recomputed. Make the plan from a run of this model."
    )]
    UnusedPlan(String),
    #[error(
        "The block {block:?} keeps its activations and is not recomputed, because {reason}. So does \
         any other such block. To save that memory, put only the rest of it in `Recompute`."
    )]
    KeptBlock { block: String, reason: &'static str },
    #[error(
        "What this run has learnt was not saved: {0}. `candle-meter predict RUN --save FILE` can save it later."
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
        "The export is in trouble: {0}. Training goes on, and what does not arrive is counted. The \
         run file has all of it, and `candle-meter export --to otlp` can send it later."
    )]
    Export(candle_meter_otlp::Problem),
    #[error("{0} panicked, and is left out from here on. Training and the run file go on.")]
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
            Self::HostClock { .. } => FindingCode::HostClock,
            Self::OtherDevice { .. } => FindingCode::OtherDevice,
            Self::DeviceClock(_) => FindingCode::DeviceClock,
            Self::StrayLayers => FindingCode::StrayLayers,
            Self::Limit(_) | Self::PhaseLimit => FindingCode::Limit,
            Self::Overflow => FindingCode::Overflow,
            Self::RunFile(..) | Self::RunDisturbed(_) => FindingCode::RunFile,
            Self::Sensor(notice) => notice.code(),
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
            Self::Panicked(_) | Self::Unfinished | Self::NoThread(_) | Self::NoSampler(_) => {
                FindingCode::MeterThread
            }
        }
    }

    /// A run gives one warning for each key.
    pub(crate) fn key(&self) -> (FindingCode, &'static str) {
        let cause = match self {
            Self::Limit(what) | Self::Panicked(what) => what,
            Self::RunDisturbed(_) => "run-disturbed",
            _ => "",
        };
        (self.code(), cause)
    }

    pub(crate) fn finding(&self) -> Finding {
        Finding::new(self.code(), self.to_string())
    }
}

/// Tells the user of a finding: through the program's subscriber or, if that does not want it, on
/// standard error.
pub(crate) struct Announcer {
    pub(crate) log: Log,
    quiet: bool,
}

impl Announcer {
    pub(crate) fn new(quiet: bool) -> Self {
        let log = Log::of_this_thread();
        Self { log, quiet }
    }

    pub(crate) fn announce(&self, finding: &Finding) {
        if !self.log.take(finding) {
            self.print(finding);
        }
    }

    pub(crate) fn print(&self, finding: &Finding) {
        if !self.quiet {
            // `eprintln!` would panic on a closed pipe.
            let text = cell::printable(&finding.to_string());
            let _ = writeln!(io::stderr(), "candle-meter: {text}");
        }
    }
}
