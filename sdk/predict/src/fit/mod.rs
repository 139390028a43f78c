//! The regression behind every prediction. A time is modelled as a weighted sum of terms, and is
//! then corrected by the model's errors on the most similar shapes that were timed.

mod features;
mod neighbours;

use candle_meter_analysis::least_squares::{Equations, MAX_TERMS, dot};
use candle_meter_analysis::spread;

pub(crate) use self::features::Features;
use self::neighbours::Neighbours;

const ITERATIONS: usize = 6;
/// The share of each Gauss-Newton step that is taken. Undamped steps can oscillate for ever.
const DAMPING: f64 = 0.7;
/// The loss is linear, and not quadratic, in a log error beyond this.
const HUBER_DELTA: f64 = 0.05;
/// The prior pulls on each weight as strongly as this many well-fitting observations.
const PRIOR_OBSERVATIONS: f64 = 0.09;
const FOLDS: usize = 10;
/// Cross-validation stops at this many errors, which give the spread to within a few percent.
const MAX_HELD_OUT: usize = 400;

/// A fitted model.
#[derive(Clone, Debug)]
pub(crate) struct Fit {
    pub(crate) weights: Vec<f64>,
    neighbours: Neighbours,
}

impl Fit {
    /// Fits at least one timing, in milliseconds. Only the ratios between the `prior` weights
    /// matter.
    pub(crate) fn new(timings: &[(Features, f64)], prior: &[f64]) -> Self {
        let error = |weights: &[f64], (features, ms): &(Features, f64)| {
            (ms / weighted_sum(weights, features)).ln()
        };
        let scale = median(timings.iter().map(|timing| error(prior, timing))).exp();
        let prior: Vec<_> = prior.iter().map(|weight| weight * scale).collect();
        let mut weights = prior.clone();
        // Gauss-Newton on the log error. A relative error would bias the predictions low.
        for _ in 0..ITERATIONS {
            let (mut equations, mut total_weight) = (Equations::<MAX_TERMS>::EMPTY, 0.0);
            for timing in timings {
                let predicted = weighted_sum(&weights, &timing.0);
                let error = error(&weights, timing);
                let weight = (HUBER_DELTA / error.abs()).min(1.0);
                let target = predicted * (1.0 + error);
                equations.observe(&timing.0.terms, target, weight / predicted.powi(2));
                total_weight += weight;
            }
            for (index, &value) in prior.iter().enumerate() {
                equations.regularize(index, value, PRIOR_OBSERVATIONS / total_weight);
            }
            for (index, (weight, best)) in weights.iter_mut().zip(equations.solve()).enumerate() {
                // A term that no timing had keeps the prior's weight.
                if equations.gram[index][index] > 0.0 {
                    *weight += DAMPING * (best - *weight);
                }
            }
        }
        let errors = timings
            .iter()
            .map(|timing| (timing.0.position, error(&weights, timing)));
        Self {
            neighbours: Neighbours::new(errors),
            weights,
        }
    }

    pub(crate) fn predict(&self, features: &Features) -> f64 {
        weighted_sum(&self.weights, features) * self.correction(features)
    }

    /// The factor by which the weighted sum was off on similar shapes.
    pub(crate) fn correction(&self, features: &Features) -> f64 {
        self.neighbours.error_at(&features.position).exp()
    }

    /// The [`spread`] of the log errors in a cross-validation.
    pub(crate) fn held_out_spread(timings: &[(Features, f64)], prior: &[f64]) -> Option<f64> {
        let mut errors = Vec::new();
        for fold in 0..FOLDS.min(timings.len()) {
            let (mut held_out, mut rest) = (Vec::new(), Vec::new());
            for (index, timing) in timings.iter().enumerate() {
                match index % FOLDS == fold {
                    true => held_out.push(timing),
                    false => rest.push(timing.clone()),
                }
            }
            if errors.len() >= MAX_HELD_OUT || rest.is_empty() {
                break;
            }
            let fit = Self::new(&rest, prior);
            for (features, ms) in held_out {
                errors.push((ms / fit.predict(features)).ln());
            }
        }
        spread(errors)
    }
}

fn weighted_sum(weights: &[f64], features: &Features) -> f64 {
    dot(weights, &features.terms).max(f64::MIN_POSITIVE)
}

/// The median, or 0 if there are no values.
pub(crate) fn median(values: impl Iterator<Item = f64>) -> f64 {
    candle_meter_analysis::quantile(values.collect(), 0.5).unwrap_or(0.0)
}

/// The median of values with these weights, interpolated between the middles of the two nearest.
pub(crate) fn weighted_median(mut values: Vec<(f64, f64)>) -> f64 {
    values.sort_by(|a, b| a.0.total_cmp(&b.0));
    let half = values.iter().map(|(_, weight)| weight).sum::<f64>() / 2.0;
    let (mut sum, mut below) = (0.0, None);
    for (value, weight) in values {
        let middle = sum + weight / 2.0;
        match below {
            Some((lower, place)) if middle > half => {
                return lower + (value - lower) * (half - place) / (middle - place);
            }
            _ => (sum, below) = (sum + weight, Some((value, middle))),
        }
    }
    below.map_or(0.0, |(value, _)| value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn features(size: f64) -> Features {
        Features {
            terms: vec![1.0, size],
            position: [size.ln(); 8],
        }
    }

    #[test]
    fn one_wild_timing_does_not_spoil_an_extrapolation() {
        let mut timings: Vec<_> = (1..=20)
            .map(f64::from)
            .map(|size| (features(size), 4.0 + 3.0 * size))
            .collect();
        timings[7].1 *= 50.0;
        let fit = Fit::new(&timings, &[1.0, 1.0]);
        assert!((fit.predict(&features(1000.0)) / 3004.0 - 1.0).abs() < 0.02);
    }

    #[test]
    fn a_jump_that_no_term_has_is_learnt_from_the_neighbours() {
        let truth = |size: f64| {
            size * if (40.0..60.0).contains(&size) {
                2.0
            } else {
                1.0
            }
        };
        let timings: Vec<_> = (1..=100)
            .map(f64::from)
            .map(|size| (features(size), truth(size)))
            .collect();
        let fit = Fit::new(&timings, &[1.0, 1.0]);
        for size in [20.5, 50.5] {
            assert!((fit.predict(&features(size)) / truth(size) - 1.0).abs() < 0.02);
        }
    }

    #[test]
    fn a_weighted_median_leans_to_the_heavier_values() {
        let of = |weights: &[f64]| {
            weighted_median([1.0, 2.0, 9.0].into_iter().zip(weights.to_vec()).collect())
        };
        assert_eq!(
            [
                of(&[1.0]),
                of(&[1.0; 2]),
                of(&[1.0; 3]),
                of(&[1.0, 1.0, 3.0])
            ],
            [1.0, 1.5, 2.0, 5.5]
        );
    }

    #[test]
    fn a_spread_takes_nine_errors() {
        let errors = |count| (1..=count).map(|error| -f64::from(error));
        assert_eq!(
            [8, 9, 99].map(|count| spread(errors(count))),
            [None, Some(9.0), Some(90.0)]
        );
    }
}
