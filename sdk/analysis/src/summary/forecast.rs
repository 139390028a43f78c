//! The part of a summary that describes forecasts and their accuracy.

use candle_meter_record::Estimate;
use serde::{Deserialize, Serialize};

use super::non_finite;

/// What was predicted during a run, and how accurately. Every figure here is a prediction, or the
/// error of one.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// if let Some(seconds) = summary.forecast.remaining_s {
///     println!("{:.0} to {:.0} minutes left", seconds.low / 60.0, seconds.high / 60.0);
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ForecastSummary {
    /// The time that the remaining steps will take, if there are any.
    #[serde(deserialize_with = "non_finite::optional_estimate")]
    pub remaining_s: Option<Estimate>,
    /// The energy of the whole run at its end, if it has steps left.
    #[serde(deserialize_with = "non_finite::optional_estimate")]
    pub final_energy_j: Option<Estimate>,
    /// The emissions of the whole run at its end, if it has steps left.
    #[serde(deserialize_with = "non_finite::optional_estimate")]
    pub final_kg_co2e: Option<Estimate>,
    /// How many steps had their time predicted in advance.
    pub scored_steps: u64,
    /// The mean absolute error of those predictions.
    pub step_error_percent: Option<f64>,
    /// The share of those steps that were within their 90% prediction intervals.
    pub step_coverage_percent: Option<f64>,
    /// The first forecast in each tenth of the run.
    pub checks: Vec<ForecastCheck>,
}

/// One forecast of the whole run. The errors are known once the run has done all its steps.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// for check in &summary.forecast.checks {
///     if let Some(error) = check.duration_error_percent {
///         println!("the forecast at step {} was off by {error:+.1}%", check.steps_done);
///     }
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ForecastCheck {
    /// The steps that were done when it was made.
    pub steps_done: u64,
    /// The predicted duration of the run.
    #[serde(deserialize_with = "non_finite::estimate")]
    pub duration_s: Estimate,
    /// The error of `duration_s`. It is positive if the prediction was too high.
    pub duration_error_percent: Option<f64>,
    /// The predicted energy of the run.
    #[serde(deserialize_with = "non_finite::optional_estimate")]
    pub energy_j: Option<Estimate>,
    /// The error of `energy_j`. It is positive if the prediction was too high.
    pub energy_error_percent: Option<f64>,
}
