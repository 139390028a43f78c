//! Sums a step's slices by layer and by shape, and lists them as spans.

use std::fmt::Write;
use std::sync::Arc;

use candle_core::DType;
use candle_meter_record::{
    Call, Nanos, OperatorCost, OperatorName, OperatorSpan, Part, StepOperators, UNTRACKED, Work,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::combined::CombinedRows;
use super::faults;
use crate::capture::{Activity, Trace};
use crate::worker::slices::{Content, Slice};
use crate::worker::step_graph::{StepGraph, dims_text};

/// Further shapes, as a run with many sequence lengths has, are summed together.
const MAX_SHAPES: usize = 500;
/// Products, whose shapes tell the most, may have this many more.
const EXTRA_PRODUCT_SHAPES: usize = 100;
/// With more signatures than this, their texts are made again.
const MAX_SIGNATURES: usize = 1 << 14;
/// A shape names no more inputs than this.
const MAX_INPUTS: usize = 3;
/// A step with more spans than this stores none.
const MAX_SPANS: usize = 100_000;

#[derive(Default)]
pub(in crate::worker) struct OperatorSummer {
    shapes: FxHashSet<(OperatorName, Arc<str>)>,
    /// The shape of each signature. Those that differ only in a stride or an offset share one.
    shape_of_signature: FxHashMap<u64, Arc<str>>,
    /// The FLOPs of products so far, by their type.
    product_flops: FxHashMap<DType, f64>,
    has_summed: bool,
}

impl OperatorSummer {
    /// `segments` has the index of each slice's segment.
    pub(in crate::worker) fn sum(
        &mut self,
        trace: &Trace,
        graph: &StepGraph<'_>,
        calls: &[Call],
        slices: &[Slice],
        segments: &[usize],
    ) -> StepOperators {
        self.has_summed = true;
        let (mut operators, mut spans) = (StepOperators::default(), Vec::new());
        let sums = &mut operators.sums;
        sums.steps = 1;
        let combined = CombinedRows::find(trace, graph, slices);
        let faults = faults::by_slice(trace, graph, slices);
        for ((slice, &segment), faults) in slices.iter().zip(segments).zip(faults) {
            let mut cost = cost(trace.marks[slice.mark].activity, slice, graph);
            if cost == OperatorCost::default() {
                continue;
            }
            cost.page_faults = faults;
            let (name, shape): (OperatorName, _) = match slice.content {
                Content::Node(node) => (graph.nodes[node].op.name(), self.note(graph, node, &cost)),
                Content::Untracked(_) => (UNTRACKED.into(), Arc::default()),
            };
            let layer = calls[slice.slot].layer;
            let mut add = |key: (OperatorName, Arc<str>), cost| {
                *sums.by_layer.entry((layer, key.0.clone())).or_default() += cost;
                *sums.by_shape.entry(key.clone()).or_default() += cost;
                key
            };
            let key = match combined.row(graph, slice) {
                None => add((name, shape), cost),
                Some(row) => {
                    let time = OperatorCost {
                        forward_ns: std::mem::take(&mut cost.forward_ns),
                        backward_ns: std::mem::take(&mut cost.backward_ns),
                        ..OperatorCost::default()
                    };
                    add((name, shape), cost);
                    add((row, Arc::default()), time)
                }
            };
            if slice.is_in_a_pass() && slice.time > Nanos::ZERO {
                spans.push((segment, key, slice.time + slice.event_time));
            }
        }
        if spans.len() <= MAX_SPANS {
            let indices: FxHashMap<_, u32> = sums.by_shape.keys().zip(0..).collect();
            let spans = spans
                .iter()
                .map(|(segment, key, duration_ns)| OperatorSpan {
                    segment: *segment as u32,
                    shape: indices[key],
                    duration_ns: *duration_ns,
                });
            operators.spans = spans.collect();
        }
        operators
    }

    /// Counts a node's products, and returns the text of its shape.
    fn note(&mut self, graph: &StepGraph<'_>, index: usize, cost: &OperatorCost) -> Arc<str> {
        let node = &graph.nodes[index];
        if node.op.is_product() {
            *self.product_flops.entry(node.dtype).or_default() += cost.flops;
        }
        let signature = graph.view(node).signature(node);
        if self.shape_of_signature.len() > MAX_SIGNATURES {
            self.shape_of_signature.clear();
        }
        let shape = self.shape_of_signature.entry(signature).or_insert_with(|| {
            let key = (node.op.name(), Arc::from(describe(graph, index)));
            let limit = MAX_SHAPES + usize::from(node.op.is_product()) * EXTRA_PRODUCT_SHAPES;
            if self.shapes.len() < limit {
                self.shapes.insert(key.clone());
            }
            self.shapes
                .get(&key)
                .map(|(_, shape)| shape.clone())
                .unwrap_or_default()
        });
        shape.clone()
    }

    /// The type of most of the products' work, if there were any. `None` if nothing was summed.
    pub(super) fn product_dtype(&self) -> Option<Option<DType>> {
        let most = self.product_flops.iter().max_by(|a, b| a.1.total_cmp(b.1));
        self.has_summed.then(|| most.map(|(&dtype, _)| dtype))
    }
}

/// A recomputed node's second run is more work of its first call.
fn cost(activity: Activity, slice: &Slice, graph: &StepGraph<'_>) -> OperatorCost {
    let (calls, work) = match (slice.content, activity) {
        (Content::Node(node), Activity::Backward(_)) => (0, graph.nodes[node].work.backward),
        (Content::Node(node), _) => (1, graph.nodes[node].work.forward),
        (Content::Untracked(tensors), _) => (tensors as u64, Work::default()),
    };
    let time_in = |part| {
        if slice.part == part {
            slice.time
        } else {
            Nanos::ZERO
        }
    };
    let is_counted = slice.is_in_a_pass() || matches!(slice.content, Content::Node(_));
    OperatorCost {
        calls: calls * u64::from(is_counted && matches!(activity, Activity::Forward(_))),
        forward_ns: time_in(Part::Forward),
        backward_ns: time_in(Part::Backward),
        flops: work.flops,
        bytes: work.bytes,
        page_faults: 0,
    }
}

/// Such as `f32 8x64, 64x16 -> 8x16`, or `f32 8x16` for a function of each element.
fn describe(graph: &StepGraph<'_>, index: usize) -> String {
    let dims = |node: usize| dims_text(graph.dims(node));
    let (inputs, mut text) = (
        graph.inputs(index),
        graph.nodes[index].dtype.as_str().to_owned(),
    );
    if graph.nodes[index].op.is_product()
        || inputs
            .iter()
            .any(|&input| graph.dims(input) != graph.dims(index))
    {
        let shown: Vec<_> = inputs.iter().copied().take(MAX_INPUTS).map(dims).collect();
        let more = if inputs.len() > MAX_INPUTS {
            ", ..."
        } else {
            ""
        };
        let _ = write!(text, " {}{more} ->", shown.join(", "));
    }
    format!("{text} {}", dims(index))
}
