use std::collections::BTreeMap;

use candle_meter_record::{Basis, Clock, Finding, Gradients};
use serde::Serialize;

use crate::{
    Cost, Emissions, Energy, ForecastSummary, InferenceSummary, JobSummary, MemorySummary, Usage,
};

/// Where a run's time and energy went. It prints as the text report and serialises as the JSON one.
///
/// `None` means unknown, never zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The run file's format version.
    pub format_version: u32,
    /// One line on the gravest finding or, if there is none, on where the time goes.
    pub verdict: String,
    /// The run's name.
    pub name: String,
    /// The name of its folder, which also labels its traces and metrics.
    pub run: String,
    /// When it started, in RFC 3339.
    pub started: String,
    /// Whether it ended in order. False while it is running, and after a kill or a panic.
    pub complete: bool,
    /// Whether the program also called `finish`, which one that returned an error has not.
    pub finished: bool,
    /// `cpu`, `cuda:N` or `metal:N`.
    pub device: String,
    /// The product name of the GPU, or of the processor in a CPU run.
    pub device_name: Option<String>,
    /// Whose clock the times are on.
    pub clock: Clock,
    /// The user's labels.
    pub tags: BTreeMap<String, String>,
    /// The number of the first step, above 0 in a resumed run.
    pub first_step: u64,
    /// The planned length of the run.
    pub total_steps: Option<u64>,
    /// From the start to the end, or to the last record of an incomplete run.
    pub duration_s: f64,
    /// Steps that ran and are missing from the run file.
    pub dropped: u64,
    /// Spans that did not reach the collector.
    pub dropped_spans: u64,
    /// Points of metrics that did not reach it.
    pub dropped_metric_points: u64,
    /// Layer calls that were not timed, because they ran on other threads.
    pub stray_layer_calls: u64,
    /// Its processes.
    pub job: JobSummary,
    /// The training steps of all phases. If there are none, the steps of the phase `train`.
    #[serde(flatten)]
    pub training: Steps,
    /// Which parameters train, if the meter knew the model's variables.
    pub gradients: Option<Gradients>,
    /// Where the memory of a training step goes.
    pub memory: Option<MemorySummary>,
    /// What a benchmark measured.
    pub inference: Option<InferenceSummary>,
    /// The energy of the whole run.
    pub energy: Energy,
    /// The carbon of that energy.
    pub emissions: Emissions,
    /// What it cost, if it was given a price.
    pub cost: Option<Cost>,
    /// What was predicted, and how well.
    pub forecast: ForecastSummary,
    /// Each phase, in order of appearance.
    pub phases: Vec<PhaseSummary>,
    /// What the user should know about the run or its figures.
    pub findings: Vec<Finding>,
}

impl Summary {
    /// The row of the training steps that has this path.
    pub fn layer(&self, path: &str) -> Option<&LayerSummary> {
        self.training.layer(path)
    }

    /// The phase that has this path, such as `validation` or `epoch/validation`.
    pub fn phase(&self, path: &str) -> Option<&PhaseSummary> {
        self.phases.iter().find(|phase| phase.path == path)
    }

    /// With the steps of its longest phase in place of the training steps, if those have no layers.
    #[doc(hidden)]
    pub fn with_main_steps(mut self) -> (Self, Option<String>) {
        let detailed = self.phases.iter().filter(|it| !it.steps.layers.is_empty());
        let longest = detailed.max_by(|a, b| a.duration_s.total_cmp(&b.duration_s));
        let phase = longest.filter(|_| self.training.layers.is_empty()).cloned();
        let path = phase.map(|phase| {
            self.training = phase.steps;
            phase.path
        });
        (self, path)
    }

    /// The first finding that has this code, given as a `FindingCode` or as text such as `gradient-cut`.
    pub fn finding(&self, code: impl AsRef<str>) -> Option<&Finding> {
        self.findings
            .iter()
            .find(|finding| finding.code == code.as_ref())
    }
}

/// Figures over a set of steps. Times and rates leave out the warm-up steps.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Steps {
    /// How many steps, warm-up included.
    pub steps: u64,
    /// How many of them have layer detail.
    pub detailed_steps: u64,
    /// How many of them were warm-up.
    pub warmup_steps: u64,
    /// Whether the layers' shares come from warm-up steps, for want of any other.
    pub detail_is_warmup: bool,
    /// The time of a step, with the wait before it.
    pub step_ms: Quantiles,
    /// The loss that the program gave.
    pub loss: Series,
    /// The other numbers that it gave, by name.
    pub values: BTreeMap<String, Series>,
    /// Samples in all the steps.
    pub samples: Option<u64>,
    /// Tokens in all the steps.
    pub tokens: Option<u64>,
    /// Steps per second of step time. Where threads share the meter, their overlap counts once.
    pub steps_per_s: Option<f64>,
    /// Samples per second of step time.
    pub samples_per_s: Option<f64>,
    /// Tokens per second of step time.
    pub tokens_per_s: Option<f64>,
    /// The energy of the mean step. The layers' `self_energy_j` add up to it.
    pub joules_per_step: Option<f64>,
    /// The steps' energy over their samples.
    pub joules_per_sample: Option<f64>,
    /// The steps' energy over their tokens.
    pub joules_per_token: Option<f64>,
    /// The mean step, in parts.
    pub breakdown_ms: Breakdown,
    /// The same on the host's clock, if the run's is the device's.
    pub host_breakdown_ms: Option<Breakdown>,
    /// How the data wait is known. The other times are all measured.
    pub data_basis: Basis,
    /// Means per step, shared out as in the detailed steps. Their `self_ms` add up to the breakdown.
    pub layers: Vec<LayerSummary>,
}

impl Steps {
    /// The row that has this path.
    pub fn layer(&self, path: &str) -> Option<&LayerSummary> {
        self.layers.iter().find(|layer| layer.path == path)
    }
}

/// A distribution of times. Its quantiles are exact to 0.1%.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Quantiles {
    /// Half took no longer.
    pub median: Option<f64>,
    /// 95% took no longer.
    pub p95: Option<f64>,
    /// The mean.
    pub mean: Option<f64>,
}

/// A number that the program gave step after step. One that is not finite is null in JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Series {
    /// Its earliest value.
    pub first: Option<f64>,
    /// Its latest value.
    pub last: Option<f64>,
}

/// A step's parts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Breakdown {
    /// Waiting for data.
    pub data: Option<f64>,
    /// In layers, or leading up to a backward pass.
    pub forward: Option<f64>,
    /// In metered backward passes.
    pub backward: Option<f64>,
    /// In metered optimizers.
    pub optimizer: Option<f64>,
    /// Everything else, the meter's own work included.
    pub other: Option<f64>,
}

impl Breakdown {
    /// The whole step.
    pub fn total(&self) -> f64 {
        self.named().iter().filter_map(|(_, part)| *part).sum()
    }

    pub(crate) fn named(&self) -> [(&'static str, Option<f64>); 5] {
        [
            ("data", self.data),
            ("forward", self.forward),
            ("backward", self.backward),
            ("optimizer", self.optimizer),
            ("other", self.other),
        ]
    }
}

/// One layer instance, summed over its calls, or one of the rows for what no layer owns.
///
/// A `self_*` figure leaves out the layers inside it; the others include them.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LayerSummary {
    /// Its dot-separated name. The rows that are not layers have theirs in parentheses.
    pub path: String,
    /// The path of the layer that calls it.
    pub parent: Option<String>,
    /// What sort of layer it is; `reserved` for the rows that are not layers.
    pub kind: String,
    /// How often it was called.
    pub calls: f64,
    /// Forward and backward time together. For a reserved row, all of its time.
    pub total_ms: f64,
    /// The same, less the layers inside it.
    pub self_ms: f64,
    /// Time in the forward pass.
    pub forward_ms: f64,
    /// Time in the backward pass.
    pub backward_ms: Option<f64>,
    /// The part of that in which it ran forward again, if it was recomputed.
    pub recompute_ms: Option<f64>,
    /// Its own time in the forward pass.
    pub self_forward_ms: f64,
    /// Its own time in the backward pass.
    pub self_backward_ms: Option<f64>,
    /// `forward_ms` on the host's clock, if the run's is the device's.
    pub host_forward_ms: Option<f64>,
    /// `backward_ms` on the host's clock, if the run's is the device's.
    pub host_backward_ms: Option<f64>,
    /// Elements in the parameters that get a gradient. A shared one counts where it is first used.
    pub parameters: Option<u64>,
    /// Bytes that the graph keeps alive for the backward pass.
    pub activation_bytes: Option<u64>,
    /// Tensor operations in the graph.
    pub nodes: Option<u64>,
    /// Operations in the products with its weights, forward and backward, as counted from shapes.
    pub flops: Option<f64>,
    /// Those over `total_ms`.
    pub flops_per_s: Option<f64>,
    /// Its part of the energy.
    pub energy_j: Option<f64>,
    /// The same, less the layers inside it.
    pub self_energy_j: Option<f64>,
    /// `Apportioned` if those are known, as no sensor is fast enough to measure a layer.
    pub energy_basis: Option<Basis>,
}

/// One phase, over all the stays in it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PhaseSummary {
    /// Its name after those of the enclosing phases, joined by `/`.
    pub path: String,
    /// How often it was entered and left. 0 for `train`, unless the program opens it.
    pub visits: u64,
    /// Time in it, inner phases included. For `train`, the time of its steps.
    pub duration_s: f64,
    /// The energy in that time.
    #[serde(flatten)]
    pub usage: Usage,
    /// Its training steps or, if it has none, its other steps.
    #[serde(flatten)]
    pub steps: Steps,
    /// Steps that are left out of those figures because they did not train.
    pub other_steps: u64,
    /// Layer calls outside its steps: totals, not means.
    pub layers_outside_steps: Vec<LayerSummary>,
}
