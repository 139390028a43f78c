use serde::{Deserialize, Serialize};

use crate::Nanos;

/// A predicted figure, with the interval that should hold the truth nine times in ten.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The best guess.
    pub value: f64,
    /// The interval's lower end.
    pub low: f64,
    /// Its upper end.
    pub high: f64,
}

impl Estimate {
    /// Whether `truth` is in the interval.
    pub fn covers(&self, truth: f64) -> bool {
        (self.low..=self.high).contains(&truth)
    }

    /// Within a factor of e to the `spread`, either way.
    #[doc(hidden)]
    pub fn around(value: f64, spread: f64) -> Self {
        Self {
            value,
            low: value / spread.exp(),
            high: value * spread.exp(),
        }
    }

    /// With a function that never falls applied to all three.
    #[doc(hidden)]
    pub fn map(self, function: impl Fn(f64) -> f64) -> Self {
        let [value, low, high] = [self.value, self.low, self.high].map(function);
        Self { value, low, high }
    }
}

/// What the run was expected to come to, at one time. Each figure counts from the run's start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Forecast {
    /// When it was made.
    pub at_ns: Nanos,
    /// The training steps by then, with those before a resume.
    pub steps_done: u64,
    /// The time of the next step.
    pub step_s: Option<Estimate>,
    /// The run's length, if its number of steps is known.
    pub duration_s: Option<Estimate>,
    /// Its energy.
    pub energy_j: Option<Estimate>,
    /// Its emissions.
    pub kg_co2e: Option<Estimate>,
    /// How the predictions of single steps have fared so far.
    pub score: Score,
}

impl Forecast {
    /// The seconds that are left of the run when it has lasted `elapsed`.
    pub fn remaining_s(&self, elapsed: Nanos) -> Option<Estimate> {
        let left = |seconds: f64| (seconds - elapsed.as_secs()).max(0.0);
        Some(self.duration_s?.map(left))
    }
}

/// Predictions of steps, each made before its step was learnt from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Score {
    /// How many.
    pub steps: u64,
    /// The sum of their absolute errors, each as a part of the true time.
    pub errors: f64,
    /// How many had the true time in their interval.
    pub covered: u64,
}

impl Score {
    /// The mean absolute error, as a part of the true time.
    pub fn mean_error(&self) -> Option<f64> {
        (self.steps > 0).then(|| self.errors / self.steps as f64)
    }
}
