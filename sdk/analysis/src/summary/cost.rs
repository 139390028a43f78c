//! The part of a summary that describes cost.

use candle_meter_record::{Estimate, Tariff};
use serde::{Deserialize, Serialize};

use super::non_finite;

/// What a run has cost, in US dollars.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// if let Some(usd) = summary.cost.and_then(|cost| cost.usd_per_million_tokens) {
///     println!("a billion tokens would cost ${:.2}", 1000.0 * usd);
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Cost {
    /// The prices that were applied. In JSON, these fields are those of the cost itself.
    #[serde(flatten)]
    pub tariff: Tariff,
    /// How many hosts the job ran on. Each is paid for from its start to its end.
    pub machines: usize,
    /// The cost of renting the machines.
    pub machine_usd: Option<f64>,
    /// The cost of the electricity.
    pub electricity_usd: Option<f64>,
    /// Machines plus electricity, so far.
    pub total_usd: Option<f64>,
    /// The predicted total at the end, if the run has steps left.
    #[serde(deserialize_with = "non_finite::optional_estimate")]
    pub final_usd: Option<Estimate>,
    /// The total cost per million tokens trained on.
    pub usd_per_million_tokens: Option<f64>,
    /// The total cost per million samples trained on.
    pub usd_per_million_samples: Option<f64>,
    /// The part of the rent that paid for idle GPUs. A GPU that the run did not use counts as idle.
    pub idle_gpu_usd: Option<f64>,
    /// The cost of each phase, including those inside it.
    pub phases: Vec<CostPart>,
    /// The cost of each layer over all training steps, including those inside it. These are
    /// apportioned, not measured.
    pub layers: Vec<CostPart>,
}

/// What a phase or a layer cost.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// for phase in summary.cost.iter().flat_map(|cost| &cost.phases) {
///     if let Some(usd) = phase.usd {
///         println!("{}: ${usd:.2}", phase.path);
///     }
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct CostPart {
    /// The path of the phase or layer.
    pub path: String,
    /// Its cost.
    pub usd: Option<f64>,
}
