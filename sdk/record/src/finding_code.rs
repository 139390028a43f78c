//! The codes of findings. Files and reports store them as text, so that later releases can add
//! more.
//!
//! To add a finding, start with a variant here. `candle-meter-analysis` describes the other steps
//! in `findings/mod.rs`.

use strum::{AsRefStr, Display, EnumString, VariantArray};

/// What a finding is about. Its text form is in kebab case, such as `gradient-cut`.
///
/// ```
/// # use candle_meter_record::FindingCode;
/// assert_eq!(FindingCode::GradientCut.as_ref(), "gradient-cut");
/// assert_eq!("input-bound".parse(), Ok(FindingCode::InputBound));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, AsRefStr, Display, EnumString, VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum FindingCode {
    /// A GPU, the allocator or the kernel had no more memory for the process.
    OutOfMemory,
    /// A backward pass or an update made NaN or an infinity, while the loss was still finite.
    NonFiniteGradient,
    /// The loss is NaN or infinite.
    NonFiniteLoss,
    /// The updates leave the weights, or some of them, as they are.
    NotTraining,
    /// An operation with no backward pass cuts off all or a part of some gradients.
    GradientCut,
    /// The graph has an operator whose backward pass candle gets wrong.
    WrongGradient,
    /// The loss has risen and stayed up.
    Diverging,
    /// Memory or the graph grows with every step.
    GraphGrowth,
    /// Results that were kept from before the step hold their whole graphs.
    CachedGraphs,
    /// The peak of memory is a graph that no backward pass uses, as in evaluation.
    UnusedGraph,
    /// The peak of memory is outside training steps, for another or an unknown reason.
    MemoryOutsideTraining,
    /// No choice of recomputed blocks keeps a step under its memory cap.
    OverCap,
    /// candle was compiled without optimisation.
    DebugBuild,
    /// Training waits for data.
    InputBound,
    /// The GPU waits for the host to launch kernels.
    LaunchBound,
    /// The GPU's clocks are throttled by power or heat.
    Throttled,
    /// Steps have become slower and stayed so.
    Slowdown,
    /// The loop calls `loss.backward()` itself, so backward times are unknown.
    UnmeteredBackward,
    /// One rank slows the others down. Only a report on the stored run can find this.
    Straggler,
    /// None of an optimizer's variables gets a gradient, while others train.
    NoGradient,
    /// Backward passes ran only outside steps.
    NoStep,
    /// `tracing_layer()` is set up, but no span has reached it.
    NoSpans,
    /// The backward pass could not be split by layer.
    WholeBackward,
    /// Operators cannot be read or timed, so there are only the layers that the program marks.
    NoOperators,
    /// The device cannot be timed, so the times are the host's.
    HostClock,
    /// The loss is on a GPU that the meter was not given.
    OtherDevice,
    /// The driver failed to time some steps.
    DeviceClock,
    /// Layers ran on a thread with no step or phase.
    StrayLayers,
    /// A limit was reached, such as the number of layers.
    Limit,
    /// Steps came faster than they could be stored.
    Overflow,
    /// The run file cannot be written, or was removed or changed.
    RunFile,
    /// A GPU's energy is missing from the total.
    NoGpuEnergy,
    /// A sensor gave no readings for a while.
    EnergyGap,
    /// A GPU's energy counter was reset or stood still.
    EnergyCounter,
    /// A GPU's energy counter disagrees with its power readings.
    EnergyMismatch,
    /// A GPU's energy includes that of other processes.
    SharedGpu,
    /// No layer is of a calibrated kind.
    UnusedCalibration,
    /// The blocks that a memory plan exempts from recomputation are not in the model.
    UnusedPlan,
    /// A `Recompute` block changes state, so it keeps its activations.
    BlockKept,
    /// The row could not be added to `emissions.csv`.
    EmissionsFile,
    /// One of codecarbon's settings was skipped.
    CodecarbonSetting,
    /// The predictor could not be saved.
    PredictorFile,
    /// An endpoint is set, but the build lacks the feature `otlp`.
    NoExport,
    /// An `OTEL_*` variable cannot be used.
    ExportSetting,
    /// The collector cannot be reached, refuses data or does not keep up.
    Export,
    /// The program's own sink did not keep up, or did not finish.
    Sink,
    /// One of the meter's threads did not start or finish, or a callback panicked on it.
    MeterThread,
    /// A rank has no file. Only a report on the stored run can find this.
    MissingRanks,
    /// The ranks' files seem to be from different launches. Only a report on the stored run can
    /// find this.
    RanksApart,
    /// Some lines of a stored run could not be read.
    DamagedFile,
}

impl FindingCode {
    /// The codes that a live run can give.
    #[doc(hidden)]
    pub fn live() -> impl Iterator<Item = Self> {
        let stored_only = [
            Self::Straggler,
            Self::MissingRanks,
            Self::RanksApart,
            Self::DamagedFile,
        ];
        let all = Self::VARIANTS.iter().copied();
        all.filter(move |code| !stored_only.contains(code))
    }
}

impl PartialEq<FindingCode> for String {
    fn eq(&self, code: &FindingCode) -> bool {
        self == code.as_ref()
    }
}
