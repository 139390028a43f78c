//! Finds gradient cuts: operations with no backward pass between the variables and the loss.
//!
//! candle shows nothing beyond a cut, and a `detach` looks the same. So a cut is reported only on
//! [`evidence`] from the graph and its values, and on the gradients of several steps.

mod diagnosis;
mod evidence;
mod message;
mod names;
mod operation;

use candle_meter_record::{Gradients, Record};

use self::diagnosis::{Diagnosis, GradientStatus};
use self::evidence::Evidence;
pub(super) use self::names::module;
use super::detail::{Detail, DetailBuilder};
use super::model::Model;
use super::output::Output;
use crate::capture::{COVERED_STEPS, Trace};

#[derive(Default)]
pub(super) struct CutDetector {
    evidence: Evidence,
    recorded: Option<Gradients>,
    /// Whether some parameters have no gradient for a reason that may be a cut, a `detach` or that they never ran.
    pub(super) is_unsure: bool,
}

impl CutDetector {
    /// Takes each training step, after the `model` has.
    pub(super) fn add(
        &mut self,
        trace: &Trace,
        model: &Model,
        layers: &DetailBuilder,
        detail: &Detail,
        output: &mut Output,
    ) {
        if trace.is_inspected {
            self.evidence.add(trace, model, &layers.nodes, detail);
        }
        if trace.is_inspected || trace.coverage.is_some() {
            self.conclude(model.covered_steps >= COVERED_STEPS, model, layers, output);
        }
    }

    pub(super) fn finish(&mut self, model: &Model, layers: &DetailBuilder, output: &mut Output) {
        self.conclude(true, model, layers, output);
    }

    /// Once the model `is_settled`, a variable with no gradient is not just waiting for its turn.
    fn conclude(
        &mut self,
        is_settled: bool,
        model: &Model,
        layers: &DetailBuilder,
        output: &mut Output,
    ) {
        let diagnosis = Diagnosis::new(model, &self.evidence, is_settled);
        self.is_unsure =
            diagnosis.has_detached || diagnosis.with(GradientStatus::Unused).next().is_some();
        let totals = diagnosis.totals();
        if let Some(gradients) = totals.filter(|totals| self.recorded.as_ref() != Some(totals)) {
            output.record(&Record::Gradients(self.recorded.insert(gradients).clone()));
        }
        if let Some(finding) = message::gradient_cut(&diagnosis, model, layers) {
            output.report(finding.since(model.first_step));
        }
    }
}
