//! One figure over the repeats of a setting.

use crate::gate::critical;

/// Intervals and tests are two-sided, at 95%.
const TAIL: f64 = 0.025;

#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    pub(super) mean: f64,
    count: f64,
    /// Of the mean. NaN for one value.
    variance: f64,
}

impl Sample {
    /// Of the values that are known, if any is.
    pub(super) fn of(values: impl IntoIterator<Item = Option<f64>>) -> Option<Self> {
        let values: Vec<_> = values
            .into_iter()
            .flatten()
            .filter(|it| it.is_finite())
            .collect();
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        let variance = squares / (count - 1.0) / count;
        (count > 0.0).then_some(Self {
            mean,
            count,
            variance,
        })
    }

    /// Half the width of Student's interval.
    pub(super) fn margin(self) -> Option<f64> {
        (self.count > 1.0).then(|| critical(TAIL, self.count - 1.0) * self.variance.sqrt())
    }

    /// By Welch's test. The best of many settings is the luckiest too, so the level is shared among the
    /// `comparisons`. Unknown if either ran only once.
    pub(super) fn differs_from(self, other: Self, comparisons: usize) -> Option<bool> {
        self.margin().and(other.margin())?;
        let (variance, gap) = (
            self.variance + other.variance,
            (self.mean - other.mean).abs(),
        );
        if variance == 0.0 {
            return Some(gap > 0.0);
        }
        let weight = |it: Self| it.variance.powi(2) / (it.count - 1.0);
        let freedom = variance.powi(2) / (weight(self) + weight(other));
        Some(gap > critical(TAIL / comparisons.max(1) as f64, freedom) * variance.sqrt())
    }
}
