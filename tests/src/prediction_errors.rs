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
        judge(what, self.mean(f64::abs), "%", target);
        self.print("  that is");
    }

    pub(crate) fn print(&self, what: &str) {
        println!(
            "{what}: {:.1}%, or {:+.1}% with signs, and {} of {} in their intervals",
            self.mean(f64::abs),
            self.mean(|error| error),
            self.0.iter().filter(|(_, covered)| *covered).count(),
            self.0.len()
        );
    }

    fn mean(&self, figure: fn(f64) -> f64) -> f64 {
        self.0.iter().map(|&(error, _)| figure(error)).sum::<f64>() / self.0.len() as f64
    }
}
