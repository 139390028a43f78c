//! Draws conclusions from what capture has [read](crate::health) of a run's values: the findings about
//! training that is broken, each layer's norms, and what the verdict may claim.

mod checks;
mod divergence;
mod non_finite;
mod not_training;

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::utils;
use candle_meter_analysis::CPU;
use candle_meter_record::{Finding, FindingCode, Health, LayerHealth, LayerId, Operator, Record};
use rustc_hash::FxHashMap;

use self::checks::Seen;
use self::divergence::DivergenceDetector;
use self::non_finite::NonFiniteReporter;
use self::not_training::UpdateDetector;
use super::detail::{Detail, DetailBuilder};
use super::gradient_cut::CutDetector;
use super::model::Model;
use super::output::Output;
use crate::capture::{Sample, StepInfo, Trace};
use crate::device::Readback;
use crate::graph::Role;
use crate::health::{VariableNorms, wrong_gradients};

/// The custom operations of candle-nn that have a backward pass, which our tests check.
const TESTED_CUSTOM_OPERATIONS: [&str; 1] = ["sigmoid"];

#[derive(Default)]
pub(super) struct HealthChecker {
    model: Model,
    cuts: CutDetector,
    non_finite: NonFiniteReporter,
    updates: UpdateDetector,
    /// By phase, as each may have a loss of its own.
    divergence: FxHashMap<Arc<str>, DivergenceDetector>,
    seen: Seen,
}

impl HealthChecker {
    /// Takes each training step, before its record.
    pub(super) fn add(
        &mut self,
        trace: &Trace,
        info: &StepInfo,
        layers: &DetailBuilder,
        detail: &Detail,
        output: &mut Output,
    ) {
        let before = (self.model.steps > 0).then_some(self.seen);
        self.model.add(trace, info.index);
        self.cuts.add(trace, &self.model, layers, detail, output);
        if trace.is_inspected && !trace.snapshots.is_empty() {
            self.check_operators(trace, info.index, layers, output);
        }
        for origin in &trace.origins {
            output.report(
                self.non_finite
                    .explain(origin, &trace.phase, &self.model, layers),
            );
        }
        let norms =
            (trace.sample.as_deref()).and_then(|sample| Some((sample, sample.norms.read()?)));
        if let Some((sample, norms)) = &norms {
            output.record(&Record::Health(by_layer(info.index, sample, norms, layers)));
            let non_finite = self
                .non_finite
                .add_norms(info.index, norms, &self.model, layers);
            let not_training = self.updates.add(sample, norms, &self.model, layers);
            for finding in non_finite.into_iter().chain(not_training) {
                output.report(finding);
            }
            self.seen.has_updates |= !sample.updates.is_empty();
            self.seen.has_learning_rate |= sample.has_learning_rate();
            (self.divergence.entry(trace.phase.clone()).or_default())
                .add_norms(norms, info.learning_rate);
        }

        let loss = info.values.loss.map(|loss| loss.0).or(info.pass_loss);
        if let Some(loss) = loss {
            let detector = self.divergence.entry(trace.phase.clone()).or_default();
            if let Some(finding) =
                detector.add(info.index, loss, info.optimizers, info.learning_rate)
            {
                output.report(finding);
            }
            self.seen.task_change = self.seen.task_change.or(detector.task_change);
            self.seen.has_trend |= detector.has_enough();
            self.seen.has_negative_loss |= detector.is_negative();
        }
        self.seen.has_losses |= loss.is_some();
        self.seen.is_watched |= info.is_watched;
        self.seen.has_variables = !self.model.parameters().is_empty();
        self.seen.has_unreached = self.cuts.is_unsure;
        self.seen.has_values |= trace.has_read_values;
        self.seen.record(before, output);
    }

    pub(super) fn finish(&mut self, layers: &DetailBuilder, output: &mut Output) {
        self.cuts.finish(&self.model, layers, output);
        if let Some(finding) = self.updates.finish(&self.model) {
            output.report(finding);
        }
    }

    pub(super) fn is_frozen(&self, tensor_id: usize) -> bool {
        self.updates.is_frozen(tensor_id, &self.model)
    }

    fn check_operators(
        &mut self,
        trace: &Trace,
        step: u64,
        layers: &DetailBuilder,
        output: &mut Output,
    ) {
        let conv1d_error = trace.conv1d_error.as_ref().and_then(Readback::values);
        let is_conv1d_sound =
            conv1d_error.is_some_and(|errors| errors.iter().all(|&error| error == 0.0));
        let has_own_matmul =
            output.run().device == CPU && !(utils::has_mkl() || utils::has_accelerate());
        for graph in trace.graphs() {
            let mut faults = wrong_gradients(graph);
            faults.retain(|(_, wrong)| !(wrong.is_in_conv1d() && is_conv1d_sound));
            faults.retain(|(_, wrong)| has_own_matmul || !wrong.is_in_matmul());
            for (node, wrong) in faults {
                let layer = layers.path_of_row(layers.nodes.of_node(node.tensor_id));
                let place = layer.map_or(String::new(), |layer| {
                    format!(" The last such use is in `{layer}`.")
                });
                let message = format!("{wrong}{place}");
                let finding = Finding::new(FindingCode::WrongGradient, message);
                output.report_once(wrong.operator, finding.in_layer(layer).since(step));
            }
            for node in graph.with_role(Role::Differentiated) {
                self.seen.has_graph |= node.op != Operator::Unknown;
                self.seen.has_custom_operations |= matches!(&node.op, Operator::Custom(name) if !TESTED_CUSTOM_OPERATIONS.contains(&&**name));
            }
        }
    }
}

/// A layer is left out if its norms are not finite.
fn by_layer(step: u64, sample: &Sample, norms: &[VariableNorms], layers: &DetailBuilder) -> Health {
    let mut sums = BTreeMap::<LayerId, (Option<f64>, f64, f64)>::new();
    for variable in norms {
        if let Some(row) = layers.nodes.of_variable(variable.tensor_id) {
            let (gradient, weights, update) = sums.entry(layers.stored_id(row)).or_default();
            *gradient = variable
                .gradient
                .map(|own| own + gradient.unwrap_or(0.0))
                .or(*gradient);
            (*weights, *update) = (*weights + variable.weights, *update + variable.update);
        }
    }
    let norm = |squares: f64| squares.sqrt() as f32;
    let all = sums
        .into_iter()
        .filter(|(_, sums)| (sums.0.unwrap_or(0.0) + sums.1 + sums.2).is_finite());
    let all = all.map(|(layer, (gradient, weights, update))| {
        LayerHealth(layer, gradient.map(norm), norm(weights), norm(update))
    });
    Health {
        step,
        cost_ns: sample.cost.into(),
        layers: all.collect(),
    }
}
