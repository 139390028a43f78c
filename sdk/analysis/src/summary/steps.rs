//! The parts of a summary that describe steps, their layers, and phases.

use std::collections::BTreeMap;

use candle_meter_record::{Basis, Nanos, Parts};
use candle_meter_record::{RESERVED_KIND, sort};
use serde::{Deserialize, Serialize};

use super::energy::Usage;
use super::memory::PhaseMemory;
use super::non_finite;
use super::operators::OperatorSummary;

/// Statistics of a set of steps. Times and rates exclude the warm-up steps, unless there are no
/// others.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// let steps = &summary.training;
/// if let Some(rate) = steps.samples_per_s {
///     println!("{} steps at {rate:.0} samples/s", steps.steps);
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Steps {
    /// How many steps there were, including warm-up.
    pub steps: u64,
    /// How many of them have layer detail.
    pub detailed_steps: u64,
    /// How many of them were warm-up.
    pub warmup_steps: u64,
    /// Whether `layers` is based on warm-up steps, because no later step had layer detail.
    pub detail_is_warmup: bool,
    /// The time of a step, including the wait for data before it.
    pub step_ms: Quantiles,
    /// The loss, as the program reported it.
    pub loss: Series,
    /// The other numbers that the program recorded, by name.
    pub values: BTreeMap<String, Series>,
    /// The highest of the values `learning_rate` or `lr`, which is the setting of a run that has a schedule.
    pub peak_learning_rate: Option<f64>,
    /// The total number of samples, as the program reported them.
    pub samples: Option<u64>,
    /// The total number of tokens, as the program reported them.
    pub tokens: Option<u64>,
    /// Steps per second of step time. If several threads run steps at once, the overlap counts
    /// once.
    pub steps_per_s: Option<f64>,
    /// Samples per second of step time.
    pub samples_per_s: Option<f64>,
    /// Tokens per second of step time.
    pub tokens_per_s: Option<f64>,
    /// The energy of the mean step. The layers' `self_energy_j` add up to it.
    pub joules_per_step: Option<f64>,
    /// The steps' energy divided by their samples.
    pub joules_per_sample: Option<f64>,
    /// The steps' energy divided by their tokens.
    pub joules_per_token: Option<f64>,
    /// The time of the mean step, split into parts.
    pub breakdown_ms: Breakdown,
    /// `breakdown_ms` on the host's clock, if the run uses the device's.
    pub host_breakdown_ms: Option<Breakdown>,
    /// `Measured` if the program marked its data loading, or `Apportioned` if the gap between steps
    /// was taken for it.
    pub data_basis: Basis,
    /// Each layer's mean figures per step. The time of all steps is divided among the layers in the
    /// proportions of the detailed steps, so their `self_ms` add up to `breakdown_ms`.
    pub layers: Vec<LayerSummary>,
    /// Each operator's mean figures per step, the slowest first. They add up to the forward and
    /// backward time of `breakdown_ms`. Empty if no backward pass was split by layer.
    pub operators: Vec<OperatorSummary>,
}

/// The own time of all layers of one kind, or of a reserved row.
pub(crate) struct Kind<'a> {
    pub(crate) name: &'a str,
    pub(crate) is_layer: bool,
    pub(crate) self_ms: f64,
}

impl Steps {
    /// The slowest comes first.
    pub(crate) fn kinds(&self) -> Vec<Kind<'_>> {
        let mut sums = BTreeMap::<_, f64>::new();
        for row in &self.layers {
            let is_layer = row.kind != RESERVED_KIND;
            let name = if is_layer { &*row.kind } else { &*row.path };
            *sums.entry((name, is_layer)).or_default() += row.self_ms;
        }
        let kind = |((name, is_layer), self_ms)| Kind {
            name,
            is_layer,
            self_ms,
        };
        let mut kinds: Vec<_> = sums.into_iter().map(kind).collect();
        sort::by(&mut kinds, |a, b| b.self_ms.total_cmp(&a.self_ms));
        kinds
    }

    /// The operator of this name.
    ///
    /// ```
    /// # let summary = candle_meter_analysis::Summary::default();
    /// if let Some(matmul) = summary.training.operator("matmul") {
    ///     println!("{:.1} ms per step", matmul.total_ms());
    /// }
    /// ```
    pub fn operator(&self, name: &str) -> Option<&OperatorSummary> {
        self.operators.iter().find(|operator| operator.op == name)
    }

    /// The layer with this path.
    ///
    /// ```
    /// # use candle_meter_analysis::Summary;
    /// # let summary = Summary::default();
    /// let validation = summary.phase("validation");
    /// if let Some(layer) = validation.and_then(|phase| phase.steps.layer("head")) {
    ///     println!("{:.1} ms per validation step", layer.forward_ms);
    /// }
    /// ```
    pub fn layer(&self, path: &str) -> Option<&LayerSummary> {
        self.layers.iter().find(|layer| layer.path == path)
    }
}

/// A distribution of times. The quantiles are accurate to 0.1%.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// let step_ms = summary.training.step_ms;
/// if let Some((median, p95)) = step_ms.median.zip(step_ms.p95) {
///     println!("one step in 20 takes {:.1} times the median or more", p95 / median);
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Quantiles {
    /// The median.
    pub median: Option<f64>,
    /// The 95th percentile.
    pub p95: Option<f64>,
    /// The mean.
    pub mean: Option<f64>,
}

/// The first and last values of a number that the program reported with its steps. A value that is
/// not finite is null in JSON.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// let loss = summary.training.loss;
/// if let Some((first, last)) = loss.first.zip(loss.last) {
///     assert!(last < first, "the loss did not fall");
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Series {
    /// The first value.
    pub first: Option<f64>,
    /// The last value.
    pub last: Option<f64>,
}

impl Series {
    pub(crate) fn add(&mut self, value: f64) {
        self.first.get_or_insert(value);
        self.last = Some(value);
    }
}

/// The time of a step, split into parts that add up to the whole.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// let step = summary.training.breakdown_ms;
/// if let Some(data_ms) = step.data {
///     println!("{:.0}% of a step is the wait for data", 100.0 * data_ms / step.total());
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Breakdown {
    /// Waiting for data.
    pub data: Option<f64>,
    /// The forward pass: time in layers, or leading up to a backward pass.
    pub forward: Option<f64>,
    /// Backward passes that ran through the meter.
    pub backward: Option<f64>,
    /// Optimizers that ran through the meter.
    pub optimizer: Option<f64>,
    /// Everything else, the meter's own work included.
    pub other: Option<f64>,
}

impl Breakdown {
    /// The mean of `steps` steps, whose times add up to `parts`.
    #[doc(hidden)]
    pub fn mean(parts: &Parts, steps: u64) -> Self {
        let mean = |sum: Nanos| sum.as_millis() / steps as f64;
        Self {
            data: Some(mean(parts.data_ns)),
            forward: parts.forward_ns.map(mean),
            backward: parts.backward_ns.map(mean),
            optimizer: parts.optimizer_ns.map(mean),
            other: Some(mean(parts.other_ns + parts.meter_ns)),
        }
    }

    /// The sum of the known parts: the time of the whole step.
    ///
    /// ```
    /// # use candle_meter_analysis::Breakdown;
    /// let step: Breakdown = serde_json::from_str(r#"{"data": 2.0, "forward": 6.0}"#)?;
    /// assert_eq!(step.total(), 8.0);
    /// # Ok::<(), serde_json::Error>(())
    /// ```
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

/// One row of the layer table: a layer instance, summed over its calls, or a reserved row such as
/// `(data)` for time that belongs to no layer.
///
/// The `self_*` figures exclude the layers inside it. The others include them.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// let layers = summary.training.layers.iter();
/// for layer in layers.filter(|layer| layer.parent.is_none()) {
///     println!("{}: {:.1} ms per step", layer.path, layer.total_ms);
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct LayerSummary {
    /// The layer's dot-separated name. A reserved row's name is in parentheses.
    pub path: String,
    /// The path of the layer that calls it.
    pub parent: Option<String>,
    /// The kind of layer, or `reserved` for a row that is not a layer.
    pub kind: String,
    /// Whether the meter found it from the graph and the variables' names. Its forward time is then
    /// apportioned, as that of an operator is.
    pub inferred: bool,
    /// How many times it was called.
    #[serde(deserialize_with = "non_finite::float")]
    pub calls: f64,
    /// Forward and backward time together. For a reserved row, all of its time.
    #[serde(deserialize_with = "non_finite::float")]
    pub total_ms: f64,
    /// `total_ms` without the layers inside it.
    #[serde(deserialize_with = "non_finite::float")]
    pub self_ms: f64,
    /// Time in the forward pass.
    #[serde(deserialize_with = "non_finite::float")]
    pub forward_ms: f64,
    /// Time in the backward pass.
    pub backward_ms: Option<f64>,
    /// The part of `backward_ms` spent recomputing the forward pass, if the layer is recomputed.
    pub recompute_ms: Option<f64>,
    /// `forward_ms` without the layers inside it.
    #[serde(deserialize_with = "non_finite::float")]
    pub self_forward_ms: f64,
    /// `backward_ms` without the layers inside it.
    pub self_backward_ms: Option<f64>,
    /// `forward_ms` on the host's clock, if the run uses the device's.
    pub host_forward_ms: Option<f64>,
    /// `backward_ms` on the host's clock, if the run uses the device's.
    pub host_backward_ms: Option<f64>,
    /// The number of elements in its parameters that get a gradient. A shared parameter counts
    /// where it is first used.
    pub parameters: Option<u64>,
    /// Bytes that the graph keeps alive for the backward pass.
    pub activation_bytes: Option<u64>,
    /// Tensor operations in the graph.
    pub nodes: Option<u64>,
    /// The floating-point operations in its matrix products and convolutions, forward and backward.
    pub flops: Option<f64>,
    /// `flops` divided by `total_ms`, per second.
    pub flops_per_s: Option<f64>,
    /// The L2 norm of its variables' gradient, as a mean over sampled updates. Only the run's own
    /// `layers` have this and the next two, and not those of a phase.
    pub gradient_norm: Option<f64>,
    /// The L2 norm of its variables.
    pub weight_norm: Option<f64>,
    /// The L2 norm of their change in one update, divided by `weight_norm`.
    pub update_ratio: Option<f64>,
    /// Its share of the energy.
    pub energy_j: Option<f64>,
    /// `energy_j` without the layers inside it.
    pub self_energy_j: Option<f64>,
    /// `Apportioned` whenever the energy is known, because no sensor is fast enough to measure a
    /// layer.
    pub energy_basis: Option<Basis>,
    /// The operators of its own nodes, the slowest first. They add up to `self_ms`.
    pub operators: Vec<OperatorSummary>,
}

/// One phase, such as `validation`, summed over all visits to it.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// for phase in &summary.phases {
///     let percent = 100.0 * phase.duration_s / summary.duration_s;
///     println!("{}: {percent:.0}% of the run", phase.path);
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PhaseSummary {
    /// The names of the enclosing phases and its own, joined by `/`.
    pub path: String,
    /// How many times it was entered and left. It is 0 for `train`, unless the program opens that
    /// phase itself.
    pub visits: u64,
    /// The time in it, including inner phases. For `train`, the time of its steps.
    #[serde(deserialize_with = "non_finite::float")]
    pub duration_s: f64,
    /// The energy used in that time. In JSON, these fields are those of the phase itself.
    #[serde(flatten)]
    pub usage: Usage,
    /// Its training steps or, if it has none, its other steps. In JSON, these fields are those of
    /// the phase itself.
    #[serde(flatten)]
    pub steps: Steps,
    /// The loss, as `loss`, and each other value of its steps that do not train. Each value is the mean of one
    /// visit, weighted by the steps' samples. So the validation loss is the `last` of `loss`.
    pub visit_means: BTreeMap<String, Series>,
    /// How many steps are excluded from `steps` because they had no backward pass.
    pub other_steps: u64,
    /// Its memory, where that can be measured or has an account.
    pub memory: Option<PhaseMemory>,
    /// Layers that were called in the phase but outside its steps. These figures are totals, not
    /// means.
    pub layers_outside_steps: Vec<LayerSummary>,
}
