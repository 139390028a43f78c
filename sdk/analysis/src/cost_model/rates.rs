//! [`Rates`], a device's real speed in each term, and their fit to measured times.

use super::cost::{Cost, TERMS, Term};
use crate::least_squares::{Equations, dot};

/// The prior pulls on each rate with this share of the strength of the term's own time,
const OWN_PULL: f64 = 0.05;
/// and with this share of the strength of all the time. So a term that hardly ran keeps its prior.
const COMMON_PULL: f64 = 0.02;

/// The real time of each term, divided by its nominal time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates([f64; TERMS]);

impl Default for Rates {
    fn default() -> Self {
        Self([1.0; TERMS])
    }
}

impl Rates {
    /// The time of a cost.
    pub fn seconds(&self, cost: &Cost) -> f64 {
        dot(&self.0, &cost.seconds)
    }

    /// That of one of its terms.
    pub fn seconds_of(&self, cost: &Cost, term: Term) -> f64 {
        self.0[term as usize] * cost[term]
    }
}

/// Fits [`Rates`] by non-negative least squares. Each error is weighted so that the total time is right.
pub struct RateFit {
    prior: Rates,
    equations: Equations<TERMS>,
    /// The weighted sums of the measured times, and of the prior's.
    totals: [f64; 2],
}

impl RateFit {
    /// A fit that stays with the ratios of `prior` where the measurements do not tell.
    pub fn new(prior: Rates) -> Self {
        Self {
            prior,
            equations: Equations::EMPTY,
            totals: [0.0; 2],
        }
    }

    /// Adds the measured time of some kernels, with this `weight`.
    pub fn observe(&mut self, cost: &Cost, seconds: f64, weight: f64) {
        let expected_s = self.prior.seconds(cost);
        if expected_s.is_normal() && seconds.is_normal() && weight.is_normal() {
            self.equations
                .observe(&cost.seconds, seconds, weight / expected_s);
            self.totals[0] += weight * seconds;
            self.totals[1] += weight * expected_s;
        }
    }

    /// The prior, if nothing was observed.
    pub fn solve(mut self) -> Rates {
        let [measured, expected] = self.totals;
        let scale = measured / expected;
        if !scale.is_normal() {
            return self.prior;
        }
        for (index, prior) in self.prior.0.into_iter().enumerate() {
            let mut unit = [0.0; TERMS];
            unit[index] = 1.0;
            let strength = OWN_PULL * self.equations.gram[index][index] + COMMON_PULL * expected;
            self.equations.observe(&unit, scale * prior, strength);
        }
        Rates(self.equations.solve())
    }
}
