//! The record of one step, with its time split into parts and the values that the program attached.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Basis, Call, Interval, Nanos, Number, Part, Segment, StepOperators};

/// The phase of the steps that are outside every named phase.
pub const DEFAULT_PHASE: &str = "train";
/// The name of the loss among the recorded values.
pub const LOSS: &str = "loss";
/// The value in which the meter records the optimizer's learning rate, at each step that changes it.
pub const LEARNING_RATE: &str = "learning_rate";

/// Whether a recorded value is the learning rate, under the meter's name or the usual short one.
pub fn is_learning_rate(name: &str) -> bool {
    matches!(name, LEARNING_RATE | "lr")
}

/// One step. It lasts from the end of the previous step to its own end, minus any phases in
/// between.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// Its number: in the run for a training step, otherwise in its phase.
    pub index: u64,
    /// The names of the enclosing phases, joined by `/`.
    pub phase: Arc<str>,
    /// When it began on the host, from the start of the run.
    pub start_ns: Nanos,
    /// The intervals in which its work ran. Empty if there is just one, from `start_ns` and as long
    /// as the step, as on a CPU when no phase interrupts it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ran: Vec<Interval>,
    /// Whether it had a backward pass, metered or not.
    pub training: bool,
    /// Whether it is one of the first steps, which pay for start-up.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub warmup: bool,
    /// Whether it took much longer than the steps of its phase before it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub slow: bool,
    /// Its time, on the run's clock.
    pub parts: Parts,
    /// The same on the host's clock, if the run's is the device's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<Parts>,
    /// `Measured` if the program marked its loading, else `Apportioned`.
    pub data_basis: Basis,
    /// The numbers that the program attached to it.
    #[serde(default, skip_serializing_if = "Values::is_empty")]
    pub values: Values,
    /// Its layer calls. The first entry holds the work outside every layer. Empty if the step has
    /// no layer detail.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub calls: Vec<Call>,
    /// Its segments in order, from the start of its first interval. Empty unless the step is
    /// detailed or slow.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub timeline: Vec<Segment>,
    /// Its operators, if it is detailed and all its backward passes were split by layer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub operators: Option<Arc<StepOperators>>,
    /// The estimated host time spent on capturing its detail.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail_cost_ns: Option<Nanos>,
    /// How many steps its detail represents in a mean, if not 1. It is 0 for a step that was
    /// detailed only because of the step before it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail_weight: Option<u64>,
    /// The W3C `traceparent` of the program's OpenTelemetry span in which the step began. It is
    /// kept only for steps that can be exported as a trace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<Box<str>>,
}

impl Step {
    /// The intervals in which its work ran, in order.
    pub fn intervals(&self) -> impl Iterator<Item = Interval> {
        let unbroken = || Interval::lasting(self.start_ns, self.parts.total());
        (self.ran.iter().copied()).chain(self.ran.is_empty().then(unbroken))
    }

    /// The interval from the start of its work to the end, including any phase inside it.
    pub fn extent(&self) -> Interval {
        let join = |first: Interval, last: Interval| Interval {
            end_ns: last.end_ns,
            ..first
        };
        self.intervals().reduce(join).unwrap_or_default()
    }

    /// How its data wait is known. A wait of zero is always `Measured`.
    pub fn data_wait_basis(&self) -> Basis {
        match self.parts.data_ns {
            Nanos::ZERO => Basis::Measured,
            _ => self.data_basis,
        }
    }

    /// The group that it is summarized with.
    pub fn group(&self) -> StepGroup {
        StepGroup {
            phase: self.phase.clone(),
            training: self.training,
            warmup: self.warmup,
        }
    }
}

/// Steps of one group are summarized together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StepGroup {
    /// The path of the steps' phase.
    pub phase: Arc<str>,
    /// Whether they had a backward pass.
    pub training: bool,
    /// Whether they were warm-up steps.
    pub warmup: bool,
}

impl StepGroup {
    /// `training`, `warmup`, or `other` for steps with no backward pass.
    pub fn kind(&self) -> &'static str {
        match (self.training, self.warmup) {
            (true, false) => "training",
            (true, true) => "warmup",
            (false, _) => "other",
        }
    }
}

/// Where a step's time went. Every instant is in exactly one part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parts {
    /// Waiting for data.
    pub data_ns: Nanos,
    /// In layers, or leading up to a backward pass. Unknown in a step that showed neither.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forward_ns: Option<Nanos>,
    /// In metered backward passes. Unknown in a step that had none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backward_ns: Option<Nanos>,
    /// In metered optimizers. Unknown in a step that called none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub optimizer_ns: Option<Nanos>,
    /// In the meter, setting up and removing its backward probes.
    pub meter_ns: Nanos,
    /// Everything else.
    pub other_ns: Nanos,
}

impl Parts {
    /// The whole step.
    pub fn total(&self) -> Nanos {
        let known = [self.forward_ns, self.backward_ns, self.optimizer_ns];
        self.data_ns + self.meter_ns + self.other_ns + known.into_iter().flatten().sum()
    }

    /// Each part with its time, if that is known.
    pub fn each(&self) -> [(Part, Option<Nanos>); 6] {
        [
            (Part::Data, Some(self.data_ns)),
            (Part::Forward, self.forward_ns),
            (Part::Backward, self.backward_ns),
            (Part::Optimizer, self.optimizer_ns),
            (Part::Meter, Some(self.meter_ns)),
            (Part::Other, Some(self.other_ns)),
        ]
    }

    /// Counts `time` towards `part`.
    pub fn add(&mut self, part: Part, time: Nanos) {
        *match part {
            Part::Data => &mut self.data_ns,
            Part::Forward => self.forward_ns.get_or_insert_default(),
            Part::Backward => self.backward_ns.get_or_insert_default(),
            Part::Optimizer => self.optimizer_ns.get_or_insert_default(),
            Part::Meter => &mut self.meter_ns,
            Part::Other => &mut self.other_ns,
            Part::Away => return,
        } += time;
    }
}

impl std::ops::Mul<u64> for Parts {
    type Output = Self;

    fn mul(self, factor: u64) -> Self {
        let mut product = Self::default();
        for (part, time) in self.each() {
            if let Some(time) = time {
                product.add(part, time * factor);
            }
        }
        product
    }
}

impl std::ops::AddAssign for Parts {
    fn add_assign(&mut self, other: Self) {
        for (part, time) in other.each() {
            if let Some(time) = time {
                self.add(part, time);
            }
        }
    }
}

/// The numbers that a program attaches to a step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Values {
    /// Samples processed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub samples: Option<u64>,
    /// Tokens processed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<u64>,
    /// The loss.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss: Option<Number>,
    /// Any others, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub named: BTreeMap<String, Number>,
}

impl Values {
    /// The loss, under the name `loss`, and then the others.
    pub fn each(&self) -> impl Iterator<Item = (&str, f64)> {
        let named = self
            .named
            .iter()
            .filter(|(name, _)| self.loss.is_none() || *name != LOSS);
        let named = named.map(|(name, &value)| (name.as_str(), value));
        (self.loss.map(|loss| (LOSS, loss)).into_iter().chain(named))
            .map(|(name, Number(value))| (name, value))
    }

    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
