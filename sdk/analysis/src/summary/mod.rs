//! [`Summary`] and its parts: plain data, which `candle-meter` re-exports to users. `summarizer`
//! computes them and `text` renders them. Their field names are those of the JSON report.

mod advice;
mod cost;
mod energy;
mod forecast;
mod inference;
mod job;
mod memory;
mod non_finite;
mod operators;
mod steps;

use std::collections::BTreeMap;

use candle_meter_record::{Checks, Clock, DeviceLimits, Finding, Gradients};
use serde::{Deserialize, Serialize};

pub use self::advice::{Advice, RuntimeSummary};
pub use self::cost::{Cost, CostPart};
pub use self::energy::{Component, Emissions, Energy, GpuSummary, Usage};
pub use self::forecast::{ForecastCheck, ForecastSummary};
pub use self::inference::{InferencePart, InferenceSummary, Latency};
pub use self::job::{JobSummary, RankSummary};
pub use self::memory::{MemorySummary, PhaseMemory, TensorSummary};
pub use self::operators::{OperatorSummary, ShapeSummary};
pub(crate) use self::steps::Kind;
pub use self::steps::{Breakdown, LayerSummary, PhaseSummary, Quantiles, Series, Steps};

/// Where a run's time, memory, energy and money went.
///
/// `Display` prints the text report, and `Serialize` writes the JSON report. Here and in all its
/// parts, `None` means unknown, never zero.
///
/// ```no_run
/// # use candle_meter_analysis::Summary;
/// let summary: Summary = serde_json::from_str(&std::fs::read_to_string("summary.json")?)?;
/// if let Some(median) = summary.training.step_ms.median {
///     println!("{}: {median:.1} ms per step", summary.name);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Reading JSON back
///
/// `Deserialize` reads a serialized summary, or the output of `candle-meter report --format json`
/// from this release or an earlier one. Any other file is an error, because a report's top-level
/// fields, such as `format_version` and `name`, are required. A later release's new fields are
/// ignored, but a new variant of an enum, such as a new kind of hardware, is an error.
///
/// JSON has no NaN or infinity, so those are written as `null`. That reads back as `None` in an
/// optional field, and as NaN in a plain `f64`.
// No `serde(default)` here, or any JSON object would be a summary. A new field needs its own, unless
// it is an `Option`, so that earlier reports can still be read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// The format version of the run file.
    pub format_version: u32,
    /// One line that names the most serious finding or, if there is none, the largest saving and where the time goes.
    pub verdict: String,
    /// The name that the program gave the run.
    pub name: String,
    /// The name of the run's folder, which also labels its traces and metrics.
    pub run: String,
    /// When the run started, in RFC 3339.
    pub started: String,
    /// Whether the meter shut down normally. False during the run, and after a kill or a panic.
    pub complete: bool,
    /// Whether the program also called `finish`. One that returned early with an error has not.
    pub finished: bool,
    /// `cpu`, `cuda:N` or `metal:N`.
    pub device: String,
    /// The product name of the GPU, or of the processor in a CPU run.
    pub device_name: Option<String>,
    /// The rates that the device can reach. Known once a run with operators has ended.
    pub device_limits: Option<DeviceLimits>,
    /// The clock that the times were measured with: the host's or the device's.
    pub clock: Clock,
    /// The tags that the user set.
    pub tags: BTreeMap<String, String>,
    /// The number of the first step. It is above 0 in a resumed run.
    pub first_step: u64,
    /// The planned number of steps.
    pub total_steps: Option<u64>,
    /// The time from the start to the end, or to the last record of an incomplete run.
    #[serde(deserialize_with = "non_finite::float")]
    pub duration_s: f64,
    /// How many steps ran but are missing from the run file.
    pub dropped: u64,
    /// How many spans did not reach the OpenTelemetry collector.
    pub dropped_spans: u64,
    /// How many metric points did not reach the OpenTelemetry collector.
    pub dropped_metric_points: u64,
    /// How many layer calls were not timed, because they ran on other threads.
    pub stray_layer_calls: u64,
    /// The run's processes.
    pub job: JobSummary,
    /// The training steps of all phases or, if there are none, the steps of the phase `train`. In
    /// JSON, these fields are at the top level.
    #[serde(flatten)]
    pub training: Steps,
    /// Which parameters got a gradient, if the meter knew the model's variables.
    pub gradients: Option<Gradients>,
    /// The kinds of fault that were looked for in the training steps, and those that could not be.
    pub checks: Option<Checks>,
    /// Where the memory of a training step goes.
    pub memory: Option<MemorySummary>,
    /// The results of an inference benchmark, if the run had one.
    pub inference: Option<InferenceSummary>,
    /// The energy of the whole run.
    pub energy: Energy,
    /// The carbon emissions of that energy.
    pub emissions: Emissions,
    /// What the run cost, if it was given a machine or a price.
    pub cost: Option<Cost>,
    /// What was predicted during the run, and how accurately.
    pub forecast: ForecastSummary,
    /// Each phase, in order of first appearance.
    pub phases: Vec<PhaseSummary>,
    /// Warnings about the training, or about these figures.
    pub findings: Vec<Finding>,
    /// The threads, candle's features, the allocator, and the kernel's work.
    #[serde(default)]
    pub runtime: RuntimeSummary,
    /// What would make the step faster, the largest saving first.
    #[serde(default)]
    pub advice: Vec<Advice>,
}

impl Summary {
    /// The layer with this path, such as `encoder.0.attention`, as measured in the training steps.
    ///
    /// ```
    /// # use candle_meter_analysis::Summary;
    /// # let summary = Summary::default();
    /// if let Some(layer) = summary.layer("encoder.0.attention") {
    ///     println!("{:.1} ms per step", layer.total_ms);
    /// }
    /// ```
    pub fn layer(&self, path: &str) -> Option<&LayerSummary> {
        self.training.layer(path)
    }

    /// The phase with this path, such as `validation` or `epoch/validation`.
    ///
    /// ```
    /// # use candle_meter_analysis::Summary;
    /// # let summary = Summary::default();
    /// if let Some(phase) = summary.phase("validation") {
    ///     println!("{} visits took {:.1} s", phase.visits, phase.duration_s);
    /// }
    /// ```
    pub fn phase(&self, path: &str) -> Option<&PhaseSummary> {
        self.phases.iter().find(|phase| phase.path == path)
    }

    /// The first finding with this code, given as a `FindingCode` or as text such as
    /// `gradient-cut`.
    ///
    /// ```
    /// # use candle_meter_analysis::Summary;
    /// # use candle_meter_record::FindingCode;
    /// # let summary = Summary::default();
    /// if let Some(finding) = summary.finding(FindingCode::GradientCut) {
    ///     eprintln!("{}", finding.message);
    /// }
    /// ```
    pub fn finding(&self, code: impl AsRef<str>) -> Option<&Finding> {
        self.findings
            .iter()
            .find(|finding| finding.code == code.as_ref())
    }
}

#[cfg(test)]
mod tests;
