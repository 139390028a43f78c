//! The time and the work of a step's operators, and what the device can reach.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::{AddAssign, Mul};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Basis, LayerId, Nanos};

/// The row for a layer's time outside the graph's operators: work on tensors that are not tracked,
/// and any other code.
pub const UNTRACKED: &str = "(untracked)";

/// An [operator's name](crate::Operator::name), or [`UNTRACKED`].
pub type OperatorName = Cow<'static, str>;

/// The operators of one detailed step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepOperators {
    /// Their sums.
    pub sums: OperatorSums,
    /// Each call in the order of the step's timeline. Empty if there are too many.
    #[serde(default)]
    pub spans: Vec<OperatorSpan>,
    /// The ids of its [graphs](crate::Graph), each once. A run stores only so many.
    #[serde(default)]
    pub graphs: Vec<u32>,
}

/// One operator's time within a segment of a step. The spans of a segment follow one another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(u32, u32, Nanos)", into = "(u32, u32, Nanos)")]
pub struct OperatorSpan {
    /// The segment's index in the step's timeline.
    pub segment: u32,
    /// The index of its operator and shape in [`OperatorSums::by_shape`].
    pub shape: u32,
    /// Its length on the run's clock.
    pub duration_ns: Nanos,
}

impl From<(u32, u32, Nanos)> for OperatorSpan {
    fn from((segment, shape, duration_ns): (u32, u32, Nanos)) -> Self {
        Self {
            segment,
            shape,
            duration_ns,
        }
    }
}

impl From<OperatorSpan> for (u32, u32, Nanos) {
    fn from(span: OperatorSpan) -> Self {
        (span.segment, span.shape, span.duration_ns)
    }
}

/// The operators of some steps, summed in two ways. Summing by layer and shape at once would grow
/// with the product of both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OperatorSums {
    /// How many steps the sums are over.
    pub steps: u64,
    /// By the layer whose own nodes they are.
    #[serde(with = "pairs")]
    pub by_layer: BTreeMap<(LayerId, OperatorName), OperatorCost>,
    /// By the shapes of their inputs and result. Those beyond a run's limit share the empty shape.
    #[serde(with = "pairs")]
    pub by_shape: BTreeMap<(OperatorName, Arc<str>), OperatorCost>,
}

impl OperatorSums {
    /// Adds `weight` times the `other` sums.
    pub fn add_weighted(&mut self, other: &Self, weight: u64) {
        self.steps = (self.steps).saturating_add(other.steps.saturating_mul(weight));
        add_costs(&mut self.by_layer, &other.by_layer, weight);
        add_costs(&mut self.by_shape, &other.by_shape, weight);
    }

    /// How many sums it has.
    pub fn entries(&self) -> usize {
        self.by_layer.len() + self.by_shape.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.steps == 0
    }
}

fn add_costs<K: Clone + Ord>(
    sums: &mut BTreeMap<K, OperatorCost>,
    costs: &BTreeMap<K, OperatorCost>,
    weight: u64,
) {
    // Steps mostly have the same keys. Those need no search, and no copy of their names.
    if sums.keys().eq(costs.keys()) {
        return (sums.values_mut().zip(costs.values()))
            .for_each(|(sum, &cost)| *sum += cost * weight);
    }
    for (key, &cost) in costs {
        *sums.entry(key.clone()).or_default() += cost * weight;
    }
}

/// The sum of some calls of one operator. It is stored as an array, in the order of these fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredCost", into = "StoredCost")]
pub struct OperatorCost {
    /// How many calls in the forward pass.
    pub calls: u64,
    /// Their time in the forward pass.
    pub forward_ns: Nanos,
    /// Their time in the backward pass, which includes any recomputation.
    pub backward_ns: Nanos,
    /// Their floating-point operations, in both passes.
    pub flops: f64,
    /// The bytes that they read and wrote, in both passes. It is 0 if their work is unknown.
    pub bytes: f64,
    /// The training thread's page faults in them, if it counted any.
    pub page_faults: u64,
}

#[derive(Serialize, Deserialize)]
struct StoredCost(u64, Nanos, Nanos, f64, f64, #[serde(default)] u64);

impl From<StoredCost> for OperatorCost {
    fn from(
        StoredCost(calls, forward_ns, backward_ns, flops, bytes, page_faults): StoredCost,
    ) -> Self {
        Self {
            calls,
            forward_ns,
            backward_ns,
            flops,
            bytes,
            page_faults,
        }
    }
}

impl From<OperatorCost> for StoredCost {
    fn from(cost: OperatorCost) -> Self {
        let (forward_ns, backward_ns) = (cost.forward_ns, cost.backward_ns);
        Self(
            cost.calls,
            forward_ns,
            backward_ns,
            cost.flops,
            cost.bytes,
            cost.page_faults,
        )
    }
}

impl AddAssign for OperatorCost {
    fn add_assign(&mut self, other: Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.forward_ns += other.forward_ns;
        self.backward_ns += other.backward_ns;
        self.flops += other.flops;
        self.bytes += other.bytes;
        self.page_faults = self.page_faults.saturating_add(other.page_faults);
    }
}

impl Mul<u64> for OperatorCost {
    type Output = Self;

    fn mul(self, factor: u64) -> Self {
        Self {
            calls: self.calls.saturating_mul(factor),
            forward_ns: self.forward_ns * factor,
            backward_ns: self.backward_ns * factor,
            flops: self.flops * factor as f64,
            bytes: self.bytes * factor as f64,
            page_faults: self.page_faults.saturating_mul(factor),
        }
    }
}

/// The rates that the run's device can reach, to compare an operator's with.
///
/// ```
/// # use candle_meter_record::DeviceLimits;
/// /// Below this many FLOPs for each byte, memory limits an operator.
/// fn ridge_point(limits: DeviceLimits) -> Option<f64> {
///     Some(limits.flops_per_s? / limits.bytes_per_s?)
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DeviceLimits {
    /// In matrix products, in the type that the run's own mostly have.
    pub flops_per_s: Option<f64>,
    /// In operations on each element.
    pub bytes_per_s: Option<f64>,
    /// `Measured` with candle's own kernels on a CPU, or `Modelled` from a GPU's specifications.
    pub basis: Basis,
}

/// Stores a map as a list of pairs, because a JSON object can have only text as keys.
mod pairs {
    use std::collections::BTreeMap;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub(super) fn serialize<K: Serialize, V: Serialize, S: Serializer>(
        map: &BTreeMap<K, V>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(map)
    }

    pub(super) fn deserialize<
        'de,
        K: Deserialize<'de> + Ord,
        V: Deserialize<'de>,
        D: Deserializer<'de>,
    >(
        deserializer: D,
    ) -> Result<BTreeMap<K, V>, D::Error> {
        Ok(Vec::deserialize(deserializer)?.into_iter().collect())
    }
}
