//! Diagnoses why some parameters got no gradient in the first training step.
//!
//! The graph beyond a cut cannot be seen, and a `detach` looks the same as an operation with no
//! backward pass. So this goes by indirect evidence: the optimizers' variables, the layers that
//! left no node in the graph, the names of parameters, and the order in which they were created,
//! which is nearly always that of the forward pass.

mod boundary;
mod diagnosis;
mod fused_op;
mod message;
mod names;

use candle_meter_record::{Finding, Gradients};

use self::boundary::GraphBoundary;
use self::diagnosis::Diagnosis;
pub(super) use self::names::{is_statistic, module};
use crate::capture::{GradientCoverage, Trace};
use crate::graph::CallId;

/// Counts the parameters by their status, and gives a finding if some are cut off. `path` gives
/// the layer of a call. Returns `None` if no variable is known.
pub(super) fn diagnose<'a>(
    trace: &Trace,
    coverage: &GradientCoverage,
    path: impl Fn(CallId) -> Option<&'a str>,
) -> Option<(Gradients, Option<Finding>)> {
    let mut diagnosis = Diagnosis::new(coverage)?;
    let boundary = GraphBoundary::new(trace, coverage, diagnosis.tensor_ids());
    diagnosis.check_norms(&boundary);
    diagnosis.check_attention();
    diagnosis.check_upstream(&boundary);

    let gradients = diagnosis.totals();
    let finding = match gradients.lost {
        0 => diagnosis
            .is_uncertain
            .then(|| message::no_gradient(&diagnosis)),
        _ => Some(message::gradient_cut(&diagnosis, &boundary, path)),
    };
    Some((gradients, finding))
}
