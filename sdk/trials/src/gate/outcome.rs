//! The result of a gate: a verdict and the changes behind it. These types are its JSON output.

use serde::Serialize;
use strum::Display;

/// The fewest pairs from which the noise can be estimated.
pub const MIN_PAIRS: usize = 3;

/// The `layer` of a metric that covers the whole step.
pub(super) const STEP_PATH: &str = "(step)";

/// Whether the head passes the gate.
#[derive(Clone, Copy, Debug, Default, Display, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    /// Nothing is over its threshold or budget.
    #[default]
    Pass,
    /// The pairs or the time ran out before the result was clear.
    Inconclusive,
    /// At least one metric is over its threshold or budget.
    Regression,
}

/// The quantity that a metric measures.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Measure {
    /// The time of a typical step.
    Step,
    /// The mean time of a step, which also shows work that only some steps do.
    MeanStep,
    /// The time of a layer's forward pass.
    Forward,
    /// The time of a layer's backward pass.
    Backward,
    /// The time of the optimizer's update.
    Optimizer,
    /// The time spent waiting for data.
    Data,
    /// The energy of a step.
    Energy,
    /// The bytes of activations that are kept for the backward pass.
    ActivationBytes,
    /// The most bytes that are allocated at once.
    PeakBytes,
    /// The number of graph nodes.
    Nodes,
    /// The number of parameters that get a gradient.
    Parameters,
}

impl Measure {
    /// The index of this time in `[forward, backward]`. Any time but backward is stored first.
    pub(super) fn direction(self) -> usize {
        usize::from(self == Self::Backward)
    }
}

/// One metric, in the base and in the head. Changes are relative to the base: 0.1 is 10% more.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Change {
    /// A layer's path, or a reserved row such as `(step)`.
    pub layer: String,
    /// The quantity that is compared.
    pub measure: Measure,
    /// Whether the layer's children are left out.
    pub own: bool,
    /// Whether `base` is a budget and not a measurement.
    pub budget: bool,
    /// The base's value: milliseconds, joules, bytes or a count.
    pub base: f64,
    /// The head's value, in the same unit.
    pub head: f64,
    /// The relative change, which is 1 for a rise from zero. For a layer's time, it is corrected
    /// for drift in the machine's speed.
    pub change: f64,
    /// The lower end of the 98% confidence interval, if the metric has noise.
    pub low: Option<f64>,
    /// The upper end of the 98% confidence interval, if the metric has noise.
    pub high: Option<f64>,
    /// The smallest change that would have been detected nine times in ten.
    pub detectable: Option<f64>,
    /// The operators that account for a regression, if any stand out.
    pub operators: Vec<OperatorChange>,
}

/// One operator's part in a [`Change`].
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct OperatorChange {
    /// candle's name for it, a custom operation's own, or `(untracked)`.
    pub op: String,
    /// Which sides have it.
    pub status: OperatorStatus,
    /// Its part of the metric in the base, in the metric's unit.
    pub base: f64,
    /// The same in the head. A time is corrected for drift as [`Change::change`] is.
    pub head: f64,
}

/// Which sides have an operator, within the layers that a metric covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum OperatorStatus {
    /// Both have it.
    Changed,
    /// Only the head has it.
    New,
    /// Only the base has it.
    Vanished,
}

impl Change {
    /// A change that has no confidence interval.
    pub(super) fn exact(layer: &str, measure: Measure, base: f64, head: f64) -> Self {
        let change = if base > 0.0 {
            head / base - 1.0
        } else {
            f64::from(head > 0.0)
        };
        Self {
            layer: layer.to_owned(),
            measure,
            own: false,
            budget: false,
            base,
            head,
            change,
            low: None,
            high: None,
            detectable: None,
            operators: Vec::new(),
        }
    }

    /// The absolute increase, in the metric's unit.
    pub(super) fn increase(&self) -> f64 {
        match self.low {
            Some(_) => self.base * self.change,
            None => self.head - self.base,
        }
    }
}

/// A layer whose path has changed.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Renamed {
    /// Its path in the base.
    pub from: String,
    /// Its path in the head.
    pub to: String,
}

/// A layer that only one side has, with its own cost on that side.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Unmatched {
    /// The layer's path.
    pub layer: String,
    /// Its median time, forward plus backward. A baseline has no times.
    pub ms: Option<f64>,
    /// The bytes of activations that it keeps for the backward pass.
    pub activation_bytes: u64,
    /// The number of its parameters that get a gradient.
    pub parameters: u64,
}

/// A verdict and the evidence for it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Outcome {
    /// Whether the head passes.
    pub verdict: Verdict,
    /// The number of pairs that were compared. It is 0 for a check of one trial.
    pub pairs: usize,
    /// How long the pairs took.
    pub seconds: Option<f64>,
    /// About how many more pairs an inconclusive comparison needs.
    pub more_pairs: Option<usize>,
    /// The change in step time.
    pub step: Option<Change>,
    /// The median of [`Change::detectable`] over the layers.
    pub detectable_in_layers: Option<f64>,
    /// The metrics that fail the gate.
    pub regressions: Vec<Change>,
    /// The layers that are slower, but pass because the whole step is much faster.
    pub offset: Vec<Change>,
    /// The metrics that are significantly better.
    pub improvements: Vec<Change>,
    /// The metrics that are too noisy to pass or fail.
    pub unsettled: Vec<Change>,
    /// The layers that only the head has.
    pub added: Vec<Unmatched>,
    /// The layers that only the base has.
    pub removed: Vec<Unmatched>,
    /// The layers whose path has changed.
    pub renamed: Vec<Renamed>,
    /// The paths that `--accept` matched.
    pub accepted: Vec<String>,
    /// Caveats for the reader.
    pub notes: Vec<String>,
    /// Every metric that was tested.
    pub measurements: Vec<Change>,
}

impl Outcome {
    /// Adds the result of a baseline check to that of a comparison, which has its own budgets.
    pub fn merge(mut self, mut check: Self) -> Self {
        check.regressions.retain(|change| !change.budget);
        check.measurements.retain(|change| !change.budget);
        self.regressions.extend(check.regressions);
        self.improvements.extend(check.improvements);
        self.measurements.extend(check.measurements);
        check.notes.retain(|note| !self.notes.contains(note));
        self.notes.extend(check.notes);
        self.with_final_verdict()
    }

    /// Sets the verdict to `Regression` if any regression is listed.
    pub(super) fn with_final_verdict(mut self) -> Self {
        if !self.regressions.is_empty() {
            (self.verdict, self.more_pairs) = (Verdict::Regression, None);
        }
        self
    }

    /// Adds a note to a regression that could not be traced to an inferred layer.
    pub(super) fn note_merged_layers(&mut self) {
        if !self.regressions.is_empty() {
            self.notes.push("Inferred layers count as part of the marked layer around them, because the two sides have different marks, or one has no operators.".into());
        }
    }

    /// Adds a note if the sides differ in the `[samples, tokens]` of a step.
    pub(super) fn note_step_sizes(&mut self, base: [Option<u64>; 2], head: [Option<u64>; 2]) {
        let mut sizes = ["samples", "tokens"].into_iter().zip(base).zip(head);
        self.notes.extend(sizes.find_map(|((unit, base), head)| {
            let (base, head) = base.zip(head).filter(|(base, head)| base != head)?;
            Some(format!("The base and the head do different amounts of work: a step has {base} {unit} in the base, and {head} in the head."))
        }));
    }
}
