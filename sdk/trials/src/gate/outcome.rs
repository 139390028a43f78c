//! What a gate has found.

use serde::Serialize;

/// The layer of a figure that is the whole step's.
pub(super) const STEP_PATH: &str = "(step)";

/// What a check comes to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "the names say it")]
pub enum Verdict {
    #[default]
    Pass,
    Inconclusive,
    Regression,
}

/// What a figure is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "the names say it")]
pub enum Measure {
    Step,
    MeanStep,
    Forward,
    Backward,
    Optimizer,
    Data,
    Energy,
    ActivationBytes,
    Nodes,
    Parameters,
}

/// One figure, in the base and in the head. Changes are parts of the base: 0.1 is 10% more.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Change {
    /// A layer's path, or a row such as `(step)`.
    pub layer: String,
    /// What it is of.
    pub measure: Measure,
    /// Whether it leaves out the layers inside.
    pub own: bool,
    /// Whether `base` is a budget.
    pub budget: bool,
    /// In milliseconds, joules or bytes, or a count.
    pub base: f64,
    /// The same.
    pub head: f64,
    /// For a layer's time, with the machine's drift taken out. A rise from nothing counts as 1.
    pub change: f64,
    /// The ends of its 98% interval, if it has noise.
    pub low: Option<f64>,
    /// See `low`.
    pub high: Option<f64>,
    /// The smallest change that would have been found nine times in ten.
    pub detectable: Option<f64>,
}

impl Change {
    /// How much more it is, in its own unit.
    pub(super) fn rise(&self) -> f64 {
        match self.low {
            Some(_) => self.base * self.change,
            None => self.head - self.base,
        }
    }

    /// Of a figure that has no noise.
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
        }
    }
}

/// A layer whose path has changed.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Renamed {
    pub from: String,
    pub to: String,
}

/// A layer that only one side has, with its own cost there.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Unmatched {
    pub layer: String,
    pub ms: Option<f64>,
    pub activation_bytes: u64,
    pub parameters: u64,
}

/// A verdict and its grounds.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[allow(missing_docs, reason = "the manual says what each field is")]
pub struct Outcome {
    pub verdict: Verdict,
    pub pairs: usize,
    pub seconds: Option<f64>,
    pub more_pairs: Option<usize>,
    pub step: Option<Change>,
    pub detectable_in_layers: Option<f64>,
    pub regressions: Vec<Change>,
    pub offset: Vec<Change>,
    pub improvements: Vec<Change>,
    pub unsettled: Vec<Change>,
    pub added: Vec<Unmatched>,
    pub removed: Vec<Unmatched>,
    pub renamed: Vec<Renamed>,
    pub accepted: Vec<String>,
    pub notes: Vec<String>,
    pub measurements: Vec<Change>,
}

impl Outcome {
    /// With what a check of one of its trials has found.
    pub fn with(mut self, check: Self) -> Self {
        let is_new = |change: &Change| !change.budget;
        self.regressions
            .extend(check.regressions.into_iter().filter(is_new));
        self.improvements.extend(check.improvements);
        self.measurements
            .extend(check.measurements.into_iter().filter(is_new));
        self.notes.extend(check.notes);
        self.settled()
    }

    /// With the verdict that its regressions call for.
    pub(super) fn settled(mut self) -> Self {
        if !self.regressions.is_empty() {
            (self.verdict, self.more_pairs) = (Verdict::Regression, None);
        }
        self
    }
}
