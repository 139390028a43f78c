//! The mean of one metric over the repeats of a setting, with its confidence interval.

use crate::statistics::{mean, t_critical};

/// Intervals and tests are two-sided, at 95%.
const TAIL: f64 = 0.025;

#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    pub(super) mean: f64,
    count: f64,
    /// The variance of the mean. It is NaN for one value.
    variance: f64,
}

impl Estimate {
    /// Uses the values that are known and finite. Returns `None` if there are none.
    pub(super) fn of(values: impl Iterator<Item = Option<f64>>) -> Option<Self> {
        let values: Vec<_> = values.flatten().filter(|value| value.is_finite()).collect();
        let (count, mean) = (values.len() as f64, mean(values.iter().copied()));
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        (count > 0.0).then_some(Self {
            mean,
            count,
            variance: squares / (count - 1.0) / count,
        })
    }

    /// Half the width of the Student's t interval. It needs at least two values.
    pub(super) fn margin(self) -> Option<f64> {
        (self.count > 1.0).then(|| t_critical(TAIL, self.count - 1.0) * self.variance.sqrt())
    }

    /// Whether there are several values, which differ by no more than rounding.
    pub(super) fn is_constant(self) -> bool {
        self.variance.sqrt() <= 1e-9 * self.mean.abs()
    }

    /// Welch's test, with a Bonferroni correction for the number of `comparisons`: the best of many
    /// settings is also the luckiest. Returns `None` if either setting ran only once.
    pub(super) fn differs_from(self, other: Self, comparisons: usize) -> Option<bool> {
        self.margin().and(other.margin())?;
        let variance = self.variance + other.variance;
        let gap = (self.mean - other.mean).abs();
        if variance == 0.0 {
            return Some(gap > 0.0);
        }
        let weight = |estimate: Self| estimate.variance.powi(2) / (estimate.count - 1.0);
        let freedom = variance.powi(2) / (weight(self) + weight(other));
        Some(gap > t_critical(TAIL / comparisons.max(1) as f64, freedom) * variance.sqrt())
    }
}
