//! Collects the errors of predictions.

use candle_meter::summary::Estimate;

use crate::judge;

/// Each signed error in percent, and whether the interval had the truth.
#[derive(Default)]
pub struct Errors(Vec<(f64, bool)>);

impl Errors {
    /// Returns the error.
    pub fn add(&mut self, predicted: Estimate, truth: f64) -> f64 {
        let error = 100.0 * (predicted.value / truth - 1.0);
        self.0.push((error, predicted.covers(truth)));
        error
    }

    /// Adds others.
    pub fn extend(&mut self, others: Self) {
        self.0.extend(others.0);
    }

    /// Prints them beside the target for their mean.
    pub fn judge(&self, what: &str, target: f64) {
        judge(what, self.mean_percent(), "%", target);
        println!("  that is: {self}");
    }

    /// Their mean, without signs.
    pub fn mean_percent(&self) -> f64 {
        self.mean(f64::abs)
    }

    /// The share of the truths that were in their intervals.
    pub fn coverage(&self) -> f64 {
        self.covered() as f64 / self.0.len() as f64
    }

    fn covered(&self) -> usize {
        self.0.iter().filter(|(_, covered)| *covered).count()
    }

    fn mean(&self, figure: fn(f64) -> f64) -> f64 {
        self.0.iter().map(|&(error, _)| figure(error)).sum::<f64>() / self.0.len() as f64
    }
}

impl std::fmt::Display for Errors {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (absolute, signed) = (self.mean_percent(), self.mean(|error| error));
        let (covered, all) = (self.covered(), self.0.len());
        write!(
            f,
            "{absolute:.1}%, or {signed:+.1}% with signs, and {covered} of {all} in their intervals"
        )
    }
}
