//! Layer detail, summed over steps.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Basis, Call, LayerCost, LayerId, Nanos, Parts, Step, Times};

/// The detail of steps whose own records have only their totals.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Folded {
    /// What those steps have in common.
    pub sort: StepSort,
    /// Their detail.
    pub sums: DetailSums,
}

impl Folded {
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
pub struct StepSort {
    pub phase: Arc<str>,
    pub training: bool,
    pub warmup: bool,
}

impl StepSort {
    /// `training`, `warmup`, or `other` for steps with no backward pass.
    pub fn kind(&self) -> &'static str {
        match (self.training, self.warmup) {
            (true, false) => "training",
            (true, true) => "warmup",
            (false, _) => "other",
        }
    }
}

/// Sums over steps that had layer detail.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DetailSums {
    /// How many steps.
    pub steps: u64,
    /// Those whose backward pass was split by layer.
    pub split_steps: u64,
    /// Their time, on the run's clock.
    pub parts: Parts,
    /// The same on the host's clock, if the run's is the device's.
    pub host: Option<Parts>,
    /// The weakest basis of any wait for data.
    pub data_basis: Basis,
    /// An estimate of the host's time that their detail took.
    pub detail_cost_ns: Nanos,
    /// Each layer that was called.
    pub costs: BTreeMap<LayerId, LayerCost>,
}

impl DetailSums {
    /// Passes over a step that has no detail.
    pub fn add(&mut self, step: &Step) {
        if step.calls.is_empty() {
            return;
        }
        let is_split = step.calls.iter().any(|call| call.own.backward_ns.is_some());
        let has_waited = step.parts.data_ns > Nanos::ZERO;
        *self += &Self {
            steps: 1,
            split_steps: is_split.into(),
            parts: step.parts,
            host: step.host,
            data_basis: if has_waited {
                step.data_basis
            } else {
                Basis::Measured
            },
            detail_cost_ns: step.detail_cost_ns.unwrap_or_default(),
            costs: BTreeMap::new(),
        };
        for call in &step.calls {
            *self.costs.entry(call.layer).or_default() += call.into();
        }
    }
}

impl AddAssign<&Self> for DetailSums {
    fn add_assign(&mut self, other: &Self) {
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
