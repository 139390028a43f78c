//! The statistics that the gate, sweeps and `tune` share.

use candle_meter_analysis::quantile;
use statrs::distribution::{ContinuousCDF, StudentsT};

/// The value that Student's t, with these degrees of `freedom`, exceeds with this `probability`.
pub(crate) fn t_critical(probability: f64, freedom: f64) -> f64 {
    StudentsT::new(0.0, 1.0, freedom).map_or(f64::INFINITY, |curve| -curve.inverse_cdf(probability))
}

/// The arithmetic mean. It is NaN if there are no values.
pub(crate) fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

/// The standard error of the mean of at least two values.
pub(crate) fn standard_error(values: &[f64]) -> f64 {
    let (count, mean) = (values.len() as f64, mean(values.iter().copied()));
    let squares = values.iter().map(|value| (value - mean).powi(2));
    (squares.sum::<f64>() / (count - 1.0) / count).sqrt()
}

pub(crate) fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    quantile(values.collect(), 0.5)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_critical_values_are_those_of_the_tables() {
        for (probability, freedom, expected) in [
            (0.01, 4.0, 3.747),
            (0.0005, 10.0, 4.587),
            (0.025, 120.0, 1.980),
        ] {
            assert!((t_critical(probability, freedom) - expected).abs() < 1e-3);
        }
    }
}
