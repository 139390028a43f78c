//! Layer detail summed over many steps. A long run stores these sums instead of each step's calls,
//! and the summary computes its layer table from them.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::{
    Basis, Call, LayerCost, LayerId, Nanos, OperatorSums, Part, Parts, Step, StepGroup, Times,
};

/// The summed layer detail of steps that are stored without their own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AggregatedDetail {
    /// The group that those steps belong to.
    #[serde(rename = "sort")]
    pub group: StepGroup,
    /// The sums over those steps.
    pub sums: DetailSums,
}

impl AggregatedDetail {
    /// How many detailed steps [`mean_step`](Self::mean_step) is the mean of.
    pub fn mean_steps(&self) -> u64 {
        self.sums.count().min(self.sums.steps)
    }

    /// A synthetic step with the mean times, and one call for each layer. It has no graph and no
    /// start time.
    pub fn mean_step(&self) -> Step {
        let Self { group: sort, sums } = self;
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

/// Sums over steps that have layer detail. Each step counts as many times as its `detail_weight`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DetailSums {
    /// The sum of the steps' weights: how many steps they represent.
    pub steps: u64,
    /// The same sum for the steps whose backward pass was split by layer.
    pub split_steps: u64,
    /// The steps' time, on the run's clock.
    pub parts: Parts,
    /// The same on the host's clock, if the run's is the device's.
    pub host: Option<Parts>,
    /// The weakest basis of any wait for data.
    pub data_basis: Basis,
    /// The estimated host time spent on capturing the detail, unweighted.
    pub detail_cost_ns: Nanos,
    /// The summed calls of each layer.
    pub costs: BTreeMap<LayerId, LayerCost>,
    /// The summed operators of the steps that have them.
    #[serde(default, skip_serializing_if = "OperatorSums::is_empty")]
    pub operators: OperatorSums,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    count: Option<u64>,
    #[serde(
        rename = "late_forward",
        default,
        skip_serializing_if = "Option::is_none"
    )]
    eval_forward: Option<EvalForward>,
}

/// Forward time that no backward pass follows, as in evaluation. A step without detail counts such
/// time as "other".
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EvalForward {
    /// The unweighted sum.
    pub ns: Nanos,
    /// The same on the host's clock, if the run's is the device's.
    pub host_ns: Nanos,
    /// The sum with each step multiplied by its weight.
    pub weighted_ns: Nanos,
    /// The same on the host's clock.
    pub weighted_host_ns: Nanos,
}

impl EvalForward {
    fn new(ns: Nanos, host_ns: Nanos, weight: u64) -> Self {
        Self {
            ns,
            host_ns,
            weighted_ns: ns * weight,
            weighted_host_ns: host_ns * weight,
        }
    }

    /// Without a timeline, the forward time counts only if the step had no backward pass at all.
    fn of_parts(parts: Parts, host: Option<Parts>, weight: u64) -> Self {
        let eval_time = |parts: Parts| parts.forward_ns.filter(|_| parts.backward_ns.is_none());
        let [ns, host_ns] =
            [eval_time(parts), host.and_then(eval_time)].map(Option::unwrap_or_default);
        Self::new(ns, host_ns, weight)
    }

    fn of_step(step: &Step, weight: u64) -> Self {
        if step.timeline.is_empty() {
            return Self::of_parts(step.parts, step.host, weight);
        }
        let (mut ns, mut host_ns, mut is_eval) = (Nanos::ZERO, Nanos::ZERO, true);
        for segment in step.timeline.iter().rev() {
            match segment.part {
                Part::Forward if is_eval => {
                    ns += segment.duration_ns;
                    host_ns += segment.host_ns.unwrap_or_default();
                }
                Part::Forward | Part::Meter | Part::Away => {}
                part => is_eval = part != Part::Backward,
            }
        }
        Self::new(ns, host_ns, weight)
    }
}

impl DetailSums {
    /// Adds a step's detail. Does nothing if it has none.
    pub fn add(&mut self, step: &Step) {
        self.add_weighted(step, step.detail_weight.unwrap_or(1));
    }

    /// Like [`add`](Self::add), with `weight` in place of the step's own.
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
            data_basis: step.data_wait_basis(),
            detail_cost_ns: step.detail_cost_ns.unwrap_or_default(),
            costs: BTreeMap::new(),
            operators: OperatorSums::default(),
            count: Some(1),
            eval_forward: Some(EvalForward::of_step(step, weight)),
        };
        for call in step.calls.iter().filter(|_| weight > 0) {
            *self.costs.entry(call.layer).or_default() += LayerCost::from(call) * weight;
        }
        if let Some(operators) = step.operators.as_ref().filter(|_| weight > 0) {
            self.operators.add_weighted(&operators.sums, weight);
        }
    }

    /// How many steps were added.
    pub fn count(&self) -> u64 {
        self.count.unwrap_or(self.steps)
    }

    /// The part of the forward time that no backward pass follows.
    pub fn eval_forward(&self) -> EvalForward {
        (self.eval_forward).unwrap_or_else(|| EvalForward::of_parts(self.parts, self.host, 1))
    }
}

impl AddAssign<&Self> for DetailSums {
    fn add_assign(&mut self, other: &Self) {
        self.count = Some(self.count().saturating_add(other.count()));
        let (own, more) = (self.eval_forward(), other.eval_forward());
        self.eval_forward = Some(EvalForward {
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
        self.operators.add_weighted(&other.operators, 1);
        for (&layer, &cost) in &other.costs {
            *self.costs.entry(layer).or_default() += cost;
        }
    }
}
