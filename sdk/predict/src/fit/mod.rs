//! A time as a weighted sum of terms, corrected by the errors on the nearest shapes.

mod neighbours;

use candle_meter_analysis::least_squares::{Equations, MAX_TERMS, dot};
use candle_meter_analysis::spread;

use self::neighbours::Neighbours;

const PASSES: usize = 6;
/// How much of the way each pass goes. Whole steps can swing for ever.
const DAMPING: f64 = 0.7;
/// A log error beyond this counts by its size and not by its square.
const HUBER: f64 = 0.05;
/// The prior weighs on each term as this many observations that fit well would.
const PRIOR_OBSERVATIONS: f64 = 0.09;
const FOLDS: usize = 10;
/// Enough to know the spread to a few percent of itself.
const MAX_HELD_OUT: usize = 400;

/// Where a shape lies among others. The first coordinate should tell them apart best.
pub(crate) type Place = [f64; 8];

/// What is known of a piece of work before it is timed.
#[derive(Clone, Debug)]
pub(crate) struct Point {
    pub(crate) terms: Vec<f64>,
    pub(crate) place: Place,
}

#[derive(Clone, Debug)]
pub(crate) struct Fit {
    pub(crate) weights: Vec<f64>,
    neighbours: Neighbours,
}

impl Fit {
    /// The `prior` counts only by its proportions. There must be at least one timing.
    pub(crate) fn new(timings: &[&(Point, f64)], prior: &[f64]) -> Self {
        let error = |weights: &[f64], (point, ms): &(Point, f64)| (ms / sum(weights, point)).ln();
        let scale = median(timings.iter().map(|timing| error(prior, timing))).exp();
        let prior: Vec<_> = prior.iter().map(|weight| weight * scale).collect();
        let mut weights = prior.clone();
        // Gauss-Newton on the log error. A plain relative error would rather predict too little.
        for _ in 0..PASSES {
            let (mut equations, mut total_weight) = (Equations::<MAX_TERMS>::EMPTY, 0.0);
            for timing in timings {
                let (predicted, error) = (sum(&weights, &timing.0), error(&weights, timing));
                let weight = (HUBER / error.abs()).min(1.0);
                equations.observe(
                    &timing.0.terms,
                    predicted * (1.0 + error),
                    weight / predicted.powi(2),
                );
                total_weight += weight;
            }
            for (index, &value) in prior.iter().enumerate() {
                equations.pull(index, value, PRIOR_OBSERVATIONS / total_weight);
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
            .map(|timing| (timing.0.place, error(&weights, timing)));
        Self {
            neighbours: Neighbours::new(errors),
            weights,
        }
    }

    pub(crate) fn predict(&self, point: &Point) -> f64 {
        sum(&self.weights, point) * self.correction(point)
    }

    pub(crate) fn correction(&self, point: &Point) -> f64 {
        self.neighbours.error_at(&point.place).exp()
    }

    /// The [`spread`] of its errors on timings that it was fitted without.
    pub(crate) fn held_out_spread(timings: &[&(Point, f64)], prior: &[f64]) -> Option<f64> {
        let mut errors = Vec::new();
        for fold in 0..FOLDS.min(timings.len()) {
            let (mut held_out, mut rest) = (Vec::new(), Vec::new());
            for (index, &timing) in timings.iter().enumerate() {
                if index % FOLDS == fold {
                    &mut held_out
                } else {
                    &mut rest
                }
                .push(timing);
            }
            if errors.len() >= MAX_HELD_OUT || rest.is_empty() {
                break;
            }
            let fit = Self::new(&rest, prior);
            errors.extend(
                held_out
                    .iter()
                    .map(|(point, ms)| (ms / fit.predict(point)).ln()),
            );
        }
        spread(errors)
    }
}

fn sum(weights: &[f64], point: &Point) -> f64 {
    dot(weights, &point.terms).max(f64::MIN_POSITIVE)
}

/// 0 for no values.
pub(crate) fn median(values: impl Iterator<Item = f64>) -> f64 {
    candle_meter_analysis::quantile(values.collect(), 0.5).unwrap_or(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn point(size: f64) -> Point {
        Point {
            terms: vec![1.0, size],
            place: [size.ln(); 8],
        }
    }

    #[test]
    fn one_wild_timing_does_not_spoil_an_extrapolation() {
        let mut timings: Vec<_> = (1..=20)
            .map(f64::from)
            .map(|size| (point(size), 4.0 + 3.0 * size))
            .collect();
        timings[7].1 *= 50.0;
        let fit = Fit::new(&timings.iter().collect::<Vec<_>>(), &[1.0, 1.0]);
        assert!((fit.predict(&point(1000.0)) / 3004.0 - 1.0).abs() < 0.02);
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
            .map(|size| (point(size), truth(size)))
            .collect();
        let fit = Fit::new(&timings.iter().collect::<Vec<_>>(), &[1.0, 1.0]);
        for size in [20.5, 50.5] {
            assert!((fit.predict(&point(size)) / truth(size) - 1.0).abs() < 0.02);
        }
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
