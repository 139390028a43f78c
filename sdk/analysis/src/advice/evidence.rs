//! What the rules know of a run, and their estimates of what other code would take in it.

use candle_meter_record::{Graph, Nanos, Operator, RAYON_THREADS, Run, Runtime, ThreadTotals};

use super::timed_graph::{TimedGraph, TimedNode};
use crate::cost_model::FAULT_FACTORS;
use crate::layer_rows::Layers;
use crate::{Advice, CPU, OperatorSummary, Summary};

/// No change removes all of a step.
const MAX_SAVING: f64 = 0.95;
/// What candle takes to make a tensor, whatever its size.
const TENSOR_MS: f64 = 0.25e-3;
/// The operators that only read and write memory, and so show how fast this run does that.
const SIMPLE_OPERATORS: [&str; 6] = ["add", "sub", "mul", "affine", "reshape", "sqr"];
/// One with a smaller share of their bytes is too short to time.
const MIN_BYTES_SHARE: f64 = 0.05;
/// However many faults such an operator has, this share of its time is its own.
const MIN_OWN_SHARE: f64 = 0.15;
/// Any more system time than this for each fault went on something else, such as reading files.
const MAX_FAULT_MS: f64 = 8e-3;
/// The kernel counts system time in ticks of some milliseconds.
const MIN_DURATION: Nanos = Nanos(100_000_000);
/// A convolution is one product for so many pixels of each sample.
const TILE_PIXELS: f64 = 512.0;

pub(crate) struct Evidence<'a> {
    pub(super) run: &'a Run,
    pub(super) summary: &'a Summary,
    pub(super) runtime: &'a Runtime,
    /// The mean training step.
    pub(super) step_ms: f64,
    pub(super) layers: &'a Layers,
    graphs: Vec<TimedGraph<'a>>,
    /// What page faults cost in that step.
    pub(super) fault_ms: Option<f64>,
    ms_per_byte: f64,
    ms_per_retained_byte: f64,
}

/// The work of some code that has not run.
#[derive(Default)]
pub(super) struct Cost {
    /// Read and written.
    pub(super) bytes: f64,
    /// Kept until the backward pass has ended, and so faulted in if the allocator trims the heap.
    pub(super) retained_bytes: f64,
    /// Calls of `exp`, or arithmetic that takes as long.
    pub(super) exps: f64,
    pub(super) tensors: f64,
}

impl<'a> Evidence<'a> {
    pub(crate) fn new(
        run: &'a Run,
        summary: &'a Summary,
        runtime: &'a Runtime,
        graphs: &'a [Graph],
        layers: &'a Layers,
    ) -> Self {
        let mut evidence = Self {
            run,
            summary,
            runtime,
            step_ms: summary.training.breakdown_ms.total(),
            layers,
            graphs: TimedGraph::all(graphs, &runtime.frozen, &summary.training, layers),
            fault_ms: None,
            ms_per_byte: 0.0,
            ms_per_retained_byte: 0.0,
        };
        let steps = runtime.training.steps as f64;
        let all_faults_ms =
            evidence.faults_cost_ms(runtime.training, steps * evidence.core_counting_ms());
        evidence.fault_ms = all_faults_ms.map(|ms| ms / steps);

        let simple =
            (summary.training.operators.iter()).filter(|row| SIMPLE_OPERATORS.contains(&&*row.op));
        let own_ms = |row: &OperatorSummary| {
            (row.total_ms() - row.system_ms.unwrap_or(0.0)).max(MIN_OWN_SHARE * row.total_ms())
        };
        let bytes: f64 = simple.clone().filter_map(|row| row.bytes).sum();
        // The recipes' tensors are contiguous, and the slower operators' are often strided.
        let rates = simple.filter_map(|row| {
            Some(own_ms(row) / row.bytes.filter(|&own| own > MIN_BYTES_SHARE * bytes)?)
        });
        evidence.ms_per_byte = rates.reduce(f64::min).unwrap_or(0.0);
        if let Some((fault_ms, memory)) = evidence.fault_ms.zip(summary.memory.as_ref()) {
            evidence.ms_per_retained_byte = fault_ms
                / (memory.activation_bytes as f64 + memory.transient_bytes as f64).max(1.0);
        }
        evidence
    }

    pub(super) fn is_on_cpu(&self) -> bool {
        self.run.device == CPU
    }

    pub(super) fn has_feature(&self, name: &str) -> bool {
        self.run
            .build
            .candle_features
            .iter()
            .any(|feature| feature == name)
    }

    pub(super) fn nodes(&self) -> impl Iterator<Item = TimedNode<'_>> + Clone {
        self.graphs.iter().flat_map(TimedGraph::nodes)
    }

    /// Those of the graph with the most, as the graphs of other shapes repeat them.
    pub(super) fn trained_variables(&self) -> impl Iterator<Item = TimedNode<'_>> + Clone {
        let is_trained =
            |node: &TimedNode<'_>| node.op == Operator::Variable && node.facts().is_trained;
        let each = self
            .graphs
            .iter()
            .map(move |graph| graph.nodes().filter(is_trained));
        each.max_by_key(|variables| variables.clone().count())
            .into_iter()
            .flatten()
    }

    /// The time of these operators in a step.
    pub(super) fn operators_ms(&self, names: &[&str]) -> f64 {
        let rows = names
            .iter()
            .filter_map(|name| self.summary.training.operator(name));
        rows.map(OperatorSummary::total_ms).sum()
    }

    /// The time of a step that goes on `get_num_threads`, which MKL's and Accelerate's products do not call.
    pub(super) fn core_counting_ms(&self) -> f64 {
        let host = &self.run.host;
        if host.variables.contains_key(RAYON_THREADS)
            || self.has_feature("mkl")
            || self.has_feature("accelerate")
        {
            return 0.0;
        }
        let products = |node: TimedNode<'_>| match (&node.op, &node.dims[..], node.input(0)) {
            (Operator::Matmul, ..) => 3.0,
            (Operator::Conv2d(_), &[samples, _, height, width], Some(input)) => {
                let tiles = samples as f64 * (height as f64 * width as f64 / TILE_PIXELS).ceil();
                tiles + input.dims.get(1).map_or(0.0, |&channels| channels as f64)
            }
            _ => 0.0,
        };
        let count: f64 = self
            .nodes()
            .map(|node| node.facts().calls * products(node))
            .sum();
        count * self.runtime.costs.count_cores_ns / 1e6
    }

    /// What page faults have cost in all these steps, if `other_ms` of their system time went on something else.
    pub(super) fn faults_cost_ms(&self, totals: ThreadTotals, other_ms: f64) -> Option<f64> {
        let usage = totals
            .usage
            .filter(|_| totals.duration_ns >= MIN_DURATION)?;
        let system_ms = (usage.system_ns.as_millis() - other_ms).max(0.0);
        Some(self.fault_factor() * system_ms.min(usage.page_faults as f64 * MAX_FAULT_MS))
    }

    /// What a step gains without `ms` of a node's time. Its faults also cost time outside it.
    pub(super) fn gain_ms(&self, node: TimedNode<'_>, ms: f64) -> f64 {
        ms * (1.0 + node.facts().system_share * (self.fault_factor() - 1.0))
    }

    fn fault_factor(&self) -> f64 {
        FAULT_FACTORS[usize::from(self.run.host.threads > 1)]
    }

    pub(super) fn estimate_ms(&self, cost: Cost) -> f64 {
        cost.bytes * self.ms_per_byte
            + cost.retained_bytes * self.ms_per_retained_byte
            + cost.exps * self.runtime.costs.exp_ns / 1e6
            + cost.tensors * TENSOR_MS
    }

    /// Advice that saves so much of a step.
    pub(super) fn advice(&self, code: &str, saving_ms: Option<f64>, message: String) -> Advice {
        let percent = |ms: f64| 100.0 * (ms / self.step_ms).clamp(0.0, MAX_SAVING);
        Advice {
            code: code.to_owned(),
            message,
            saving_percent: saving_ms.map(percent),
            ..Advice::default()
        }
    }
}
