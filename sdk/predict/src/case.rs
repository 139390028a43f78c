//! What the predictor predicts and learns from: an operator or a whole step on a device, with or
//! without its measured time.

use std::sync::Arc;

use candle_meter_analysis::Device;
use serde::{Deserialize, Serialize};

use crate::network::{Framework, Transformer, Workload};
use crate::operator::Operator;

/// What is timed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    /// One forward operator alone, with its launch.
    Operator(Operator),
    /// A step of a whole model.
    Step(Transformer, Workload),
}

/// Everything that a prediction depends on. A table's other columns, such as a name, are not
/// inputs.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the types say it")]
pub struct Case {
    pub device: Arc<Device>,
    pub framework: Framework,
    pub subject: Subject,
}

/// A case that was measured.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Timing {
    pub case: Case,
    pub ms: f64,
    /// Whether its table marks it as unreliable, so that it is not learnt from.
    pub is_suspect: bool,
}
