//! The parts of a summary that describe operators.

use serde::{Deserialize, Serialize};

use super::non_finite;

/// One operator, as means per step.
///
/// Backward times are measured. The forward time of a layer is measured, and apportioned among its
/// operators: by sampling on a CPU, and by running them again on a GPU.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// for operator in summary.training.operators.iter().take(3) {
///     println!("{}: {:.1} ms per step", operator.op, operator.total_ms());
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct OperatorSummary {
    /// candle's name for it, such as `gelu_erf`, or a custom operation's own. `(untracked)` is the
    /// time outside the graph's operators.
    pub op: String,
    /// How many times it was called in the forward pass.
    #[serde(deserialize_with = "non_finite::float")]
    pub calls: f64,
    /// Time in the forward pass.
    #[serde(deserialize_with = "non_finite::float")]
    pub forward_ms: f64,
    /// Time in the backward pass, which includes any recomputation.
    #[serde(deserialize_with = "non_finite::float")]
    pub backward_ms: f64,
    /// Floating-point operations in both passes, a multiply-add as 2. Unknown for a custom operation.
    pub flops: Option<f64>,
    /// Bytes read and written in both passes. Unknown for a custom operation.
    pub bytes: Option<f64>,
    /// The training thread's page faults in both passes. Known on Linux, for a CPU's operators.
    pub page_faults: Option<f64>,
    /// The step's system time, apportioned by those faults.
    pub system_ms: Option<f64>,
    /// The same figures for each shape, the slowest first. A layer's operators have none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shapes: Vec<ShapeSummary>,
}

impl OperatorSummary {
    /// Forward and backward time together.
    ///
    /// ```
    /// # use candle_meter_analysis::OperatorSummary;
    /// let json = r#"{"op": "matmul", "forward_ms": 1.0, "backward_ms": 2.0}"#;
    /// let matmul: OperatorSummary = serde_json::from_str(json)?;
    /// assert_eq!(matmul.total_ms(), 3.0);
    /// # Ok::<(), serde_json::Error>(())
    /// ```
    pub fn total_ms(&self) -> f64 {
        self.forward_ms + self.backward_ms
    }
}

/// The calls of an operator that had one shape. The figures are as in [`OperatorSummary`].
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// for matmul in summary.training.operator("matmul").iter().flat_map(|all| &all.shapes) {
///     println!("{:?}: {:.1} ms backward", matmul.shape, matmul.backward_ms);
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ShapeSummary {
    /// The type, the inputs and the result, such as `f32 8x64, 64x16 -> 8x16`. Unknown for untracked
    /// work, and for the shapes beyond a run's limit.
    pub shape: Option<String>,
    /// How many calls had that shape.
    #[serde(deserialize_with = "non_finite::float")]
    pub calls: f64,
    /// Time in the forward pass.
    #[serde(deserialize_with = "non_finite::float")]
    pub forward_ms: f64,
    /// Time in the backward pass.
    #[serde(deserialize_with = "non_finite::float")]
    pub backward_ms: f64,
    /// Floating-point operations in both passes.
    pub flops: Option<f64>,
    /// Bytes read and written in both passes.
    pub bytes: Option<f64>,
}
