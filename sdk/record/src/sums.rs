//! Layer detail, summed over steps.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Basis, Call, LayerCost, LayerId, Nanos, Part, Parts, Step, Times};

/// The detail of steps whose own records have only their totals.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AggregatedDetail {
    /// What those steps have in common.
    pub sort: StepGroup,
    /// Their detail.
    pub sums: DetailSums,
}

impl AggregatedDetail {
    /// How many detailed steps [`mean_step`](Self::mean_step) is the mean of.
    pub fn mean_steps(&self) -> u64 {
        self.sums.count().min(self.sums.steps)
    }

    /// A step with their mean times, and a call for each layer. It has no graph, and no place in time.
    pub fn mean_step(&self) -> Step {
        let Self { sort, sums } = self;
        let mean = |sum: Nanos, steps: u64| Nanos(sum.0 / steps.max(1));
        let mut parts = Parts::default();
        for (part, sum) in sums.parts.each() {
            if let Some(sum) = sum {
                parts.add(part, mean(sum, sums.steps));
            }
        }
        let call = |(&layer, cost): (&LayerId, &LayerCost)| Call {
            layer,
            own: Times {
                forward_ns: mean(cost.own.forward_ns, sums.steps),
                backward_ns: cost.own.backward_ns.map(|sum| mean(sum, sums.split_steps)),
                recompute_ns: None,
            },
            ..Call::default()
        };
        Step {
            phase: sort.phase.clone(),
            training: sort.training,
            warmup: sort.warmup,
            parts,
            calls: sums.costs.iter().map(call).collect(),
            ..Step::default()
        }
    }
}

/// What decides the figures that a step counts towards.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields of `Step` say what they are")]
pub struct StepGroup {
    pub phase: Arc<str>,
    pub training: bool,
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

/// Sums over steps that had layer detail, in which each counts as often as its weight says.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DetailSums {
    /// How many steps they stand for.
    pub steps: u64,
    /// Those whose backward pass was split by layer.
    pub split_steps: u64,
    /// Their time, on the run's clock.
    pub parts: Parts,
    /// The same on the host's clock, if the run's is the device's.
    pub host: Option<Parts>,
    /// The weakest basis of any wait for data.
    pub data_basis: Basis,
    /// An estimate of the host's time that their detail took, with no weights.
    pub detail_cost_ns: Nanos,
    /// Each layer that was called.
    pub costs: BTreeMap<LayerId, LayerCost>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    count: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    late_forward: Option<LateForward>,
}

/// Forward time that no backward pass follows, as in evaluation. A step with no detail cannot tell
/// it from other work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LateForward {
    /// With each step once.
    pub ns: Nanos,
    /// The same on the host's clock, if the run's is the device's.
    pub host_ns: Nanos,
    /// With each step as often as its weight says.
    pub weighted_ns: Nanos,
    /// The same on the host's clock.
    pub weighted_host_ns: Nanos,
}

impl LateForward {
    fn new(ns: Nanos, host_ns: Nanos, weight: u64) -> Self {
        Self {
            ns,
            host_ns,
            weighted_ns: ns * weight,
            weighted_host_ns: host_ns * weight,
        }
    }

    /// With no timeline, all that is known is whether any backward pass ran.
    fn of_parts(parts: Parts, host: Option<Parts>, weight: u64) -> Self {
        let late = |parts: Parts| parts.forward_ns.filter(|_| parts.backward_ns.is_none());
        let [ns, host_ns] = [late(parts), host.and_then(late)].map(Option::unwrap_or_default);
        Self::new(ns, host_ns, weight)
    }

    fn of_step(step: &Step, weight: u64) -> Self {
        if step.timeline.is_empty() {
            return Self::of_parts(step.parts, step.host, weight);
        }
        let (mut ns, mut host_ns, mut is_late) = (Nanos::ZERO, Nanos::ZERO, true);
        for stretch in step.timeline.iter().rev() {
            match stretch.part {
                Part::Forward if is_late => {
                    ns += stretch.duration_ns;
                    host_ns += stretch.host_ns.unwrap_or_default();
                }
                Part::Forward | Part::Meter | Part::Away => {}
                part => is_late = part != Part::Backward,
            }
        }
        Self::new(ns, host_ns, weight)
    }
}

impl DetailSums {
    /// Passes over a step that has no detail.
    pub fn add(&mut self, step: &Step) {
        self.add_weighted(step, step.detail_weight.unwrap_or(1));
    }

    /// The same with another weight than the step's own.
    pub fn add_weighted(&mut self, step: &Step, weight: u64) {
        if step.calls.is_empty() {
            return;
        }
        let is_split = step.calls.iter().any(|call| call.own.backward_ns.is_some());
        *self += &Self {
            steps: weight,
            split_steps: if is_split { weight } else { 0 },
            parts: step.parts * weight,
            host: step.host.map(|host| host * weight),
            data_basis: step.basis_of_wait(),
            detail_cost_ns: step.detail_cost_ns.unwrap_or_default(),
            costs: BTreeMap::new(),
            count: Some(1),
            late_forward: Some(LateForward::of_step(step, weight)),
        };
        for call in step.calls.iter().filter(|_| weight > 0) {
            *self.costs.entry(call.layer).or_default() += LayerCost::from(call) * weight;
        }
    }

    /// How many steps were added.
    pub fn count(&self) -> u64 {
        self.count.unwrap_or(self.steps)
    }

    /// The part of their forward time that no backward pass follows.
    pub fn late_forward(&self) -> LateForward {
        (self.late_forward).unwrap_or_else(|| LateForward::of_parts(self.parts, self.host, 1))
    }
}

impl AddAssign<&Self> for DetailSums {
    fn add_assign(&mut self, other: &Self) {
        self.count = Some(self.count().saturating_add(other.count()));
        let (own, more) = (self.late_forward(), other.late_forward());
        self.late_forward = Some(LateForward {
            ns: own.ns + more.ns,
            host_ns: own.host_ns + more.host_ns,
            weighted_ns: own.weighted_ns + more.weighted_ns,
            weighted_host_ns: own.weighted_host_ns + more.weighted_host_ns,
        });
        self.steps = self.steps.saturating_add(other.steps);
        self.split_steps = self.split_steps.saturating_add(other.split_steps);
        self.parts += other.parts;
        if let Some(host) = other.host {
            *self.host.get_or_insert_default() += host;
        }
        self.data_basis = self.data_basis.max(other.data_basis);
        self.detail_cost_ns += other.detail_cost_ns;
        for (&layer, &cost) in &other.costs {
            *self.costs.entry(layer).or_default() += cost;
        }
    }
}
