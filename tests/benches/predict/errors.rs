//! Collects the errors of predictions.

use candle_meter::summary::Estimate;
use candle_meter_tests::judge;

/// Each signed error in percent, and whether the interval had the truth.
#[derive(Default)]
pub(crate) struct Errors(Vec<(f64, bool)>);

impl Errors {
    /// Returns the error.
    pub(crate) fn add(&mut self, predicted: Estimate, truth: f64) -> f64 {
        let error = 100.0 * (predicted.value / truth - 1.0);
        self.0.push((error, predicted.covers(truth)));
        error
    }

    pub(crate) fn judge(&self, what: &str, target: f64) {
        let (count, covered) = (
            self.0.len(),
            self.0.iter().filter(|(_, covered)| *covered).count(),
        );
        let mean = |figure: fn(f64) -> f64| {
            self.0.iter().map(|&(error, _)| figure(error)).sum::<f64>() / count as f64
        };
        judge(what, mean(f64::abs), "%", target);
        println!(
            "  {:+.1}% with signs, and {covered} of {count} in their intervals",
            mean(|error| error)
        );
    }
}
