//! What the rules know of a run, and their estimates of what other code would take in it.

use candle_meter_record::{Graph, Operator, Run, Runtime};

use super::timed_graph::{TimedGraph, TimedNode};
use crate::layer_rows::Layers;
use crate::{Advice, CPU, OperatorSummary, Summary};

/// No change removes all of a step.
const MAX_SAVING: f64 = 0.95;
/// What candle takes to make a tensor, whatever its size.
const TENSOR_MS: f64 = 0.4e-3;
/// The operators that only read and write memory, and so show how fast this run does that.
const SIMPLE_OPERATORS: [&str; 7] = ["add", "sub", "mul", "affine", "reshape", "sqr", "relu"];

pub(crate) struct Evidence<'a> {
    pub(super) run: &'a Run,
    pub(super) summary: &'a Summary,
    pub(super) runtime: &'a Runtime,
    /// The mean training step.
    pub(super) step_ms: f64,
    pub(super) layers: &'a Layers,
    graphs: Vec<TimedGraph<'a>>,
    ms_per_byte: f64,
}

/// The work of some code that has not run.
#[derive(Default)]
pub(super) struct Cost {
    /// Read and written.
    pub(super) bytes: f64,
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
        let simple =
            (summary.training.operators.iter()).filter(|row| SIMPLE_OPERATORS.contains(&&*row.op));
        let bytes: f64 = simple.clone().filter_map(|row| row.bytes).sum();
        Self {
            run,
            summary,
            runtime,
            step_ms: summary.training.breakdown_ms.total(),
            layers,
            graphs: TimedGraph::all(graphs, &runtime.frozen, &summary.training, layers),
            ms_per_byte: simple.map(OperatorSummary::total_ms).sum::<f64>() / bytes.max(1.0),
        }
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

    pub(super) fn estimate_ms(&self, cost: Cost) -> f64 {
        cost.bytes * self.ms_per_byte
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
