//! The forecast of a run's end, as the run file stores it.

use serde::{Deserialize, Serialize};

use crate::Nanos;

/// A predicted figure with its 90% prediction interval.
///
/// ```
/// # use candle_meter_record::Estimate;
/// /// Whether the run ends in time even at the upper end of the interval.
/// fn meets_deadline(remaining_s: Estimate, deadline_s: f64) -> bool {
///     remaining_s.high <= deadline_s
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The point estimate.
    pub value: f64,
    /// The interval's lower end.
    pub low: f64,
    /// The interval's upper end.
    pub high: f64,
}

impl Estimate {
    /// Whether `truth` is within the interval.
    ///
    /// ```
    /// # use candle_meter_record::Estimate;
    /// # let predicted_s = Estimate::new(60.0, 55.0, 70.0);
    /// let actual_s = 64.0;
    /// if !predicted_s.covers(actual_s) {
    ///     println!("the run took {actual_s} s, outside the forecast's interval");
    /// }
    /// ```
    pub fn covers(&self, truth: f64) -> bool {
        (self.low..=self.high).contains(&truth)
    }

    /// An estimate with the interval from `low` to `high`.
    #[doc(hidden)]
    pub fn new(value: f64, low: f64, high: f64) -> Self {
        Self { value, low, high }
    }

    /// An estimate whose interval reaches a factor of `exp(spread)` each way.
    #[doc(hidden)]
    pub fn around(value: f64, spread: f64) -> Self {
        Self {
            value,
            low: value / spread.exp(),
            high: value * spread.exp(),
        }
    }

    /// Applies a non-decreasing function to the value and both ends.
    #[doc(hidden)]
    pub fn map(self, function: impl Fn(f64) -> f64) -> Self {
        let [value, low, high] = [self.value, self.low, self.high].map(function);
        Self { value, low, high }
    }
}

/// A forecast of the whole run, made at one moment. Each total counts from the run's start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Forecast {
    /// When it was made.
    pub at_ns: Nanos,
    /// The training steps done by then, including those before a resume.
    pub steps_done: u64,
    /// The time of the next step.
    pub step_s: Option<Estimate>,
    /// The run's length, if its number of steps is known.
    pub duration_s: Option<Estimate>,
    /// The run's energy.
    pub energy_j: Option<Estimate>,
    /// The run's emissions.
    pub kg_co2e: Option<Estimate>,
    /// The accuracy of the single-step predictions so far.
    pub score: Score,
}

impl Forecast {
    /// The seconds that are left of the run when it has lasted `elapsed`.
    pub fn remaining_s(&self, elapsed: Nanos) -> Option<Estimate> {
        let left = |seconds: f64| (seconds - elapsed.as_secs()).max(0.0);
        Some(self.duration_s?.map(left))
    }
}

/// The accuracy of single-step predictions. Each was made before the forecaster saw its step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Score {
    /// How many steps were predicted.
    pub steps: u64,
    /// The sum of the absolute errors, each relative to the true time.
    pub errors: f64,
    /// How many had the true time in their interval.
    pub covered: u64,
}

impl Score {
    /// The mean absolute error, relative to the true time.
    pub fn mean_error(&self) -> Option<f64> {
        (self.steps > 0).then(|| self.errors / self.steps as f64)
    }
}
