//! Estimates how much the head differs from the base. All values are natural logarithms, so a
//! difference is a ratio.

use crate::statistics::{mean, median, standard_error};

/// A layer's variance is shrunk toward the median layer's, with a prior of this many degrees of
/// freedom.
const PRIOR_FREEDOM: f64 = 4.0;

/// An estimate of head minus base.
#[derive(Clone, Copy, Debug)]
pub(super) struct Effect {
    pub(super) size: f64,
    /// The standard error of `size`.
    pub(super) error: f64,
}

impl Effect {
    /// The mean of the paired differences. It has one degree of freedom fewer than there are pairs.
    pub(super) fn paired(pairs: &[[f64; 2]]) -> Self {
        let differences: Vec<_> = pairs.iter().map(|[base, head]| head - base).collect();
        let (error, size) = (standard_error(&differences), mean(differences.into_iter()));
        Self { size, error }
    }

    /// The effect of each series after regressing it on the `speeds` of the processes, and the
    /// degrees of freedom of these effects.
    ///
    /// A process is often 10% slower than the next in all its layers. This removes that noise.
    pub(super) fn at_equal_speed(series: &[&[[f64; 2]]], speeds: &[[f64; 2]]) -> (Vec<Self>, f64) {
        let (count, speed) = (speeds.len() as f64, centred(speeds));
        let (shift, spread) = (Self::paired(speeds).size, dot(&speed, &speed).max(1e-12));
        let freedom = 2.0 * count - 3.0;
        let fit = |pairs: &&[[f64; 2]]| {
            let values = centred(pairs);
            let slope = dot(&values, &speed) / spread;
            let squares = (dot(&values, &values) - slope * slope * spread).max(0.0);
            (Self::paired(pairs).size - slope * shift, squares / freedom)
        };
        let fits: Vec<_> = series.iter().map(fit).collect();
        let prior = median(fits.iter().map(|(_, variance)| *variance)).unwrap_or(0.0);
        let effect = |&(size, variance): &(f64, f64)| {
            let shrunk = (freedom * variance + PRIOR_FREEDOM * prior) / (freedom + PRIOR_FREEDOM);
            // The prior may only raise a variance: underestimated noise causes false alarms.
            let error = (variance.max(shrunk) * (2.0 / count + shift * shift / spread)).sqrt();
            Self { size, error }
        };
        (fits.iter().map(effect).collect(), freedom)
    }

    /// The size plus this many standard errors.
    pub(super) fn bound(self, errors: f64) -> f64 {
        self.size + errors * self.error
    }

    /// Whether this estimate is `odds` times as likely under a true effect of `size` as under none.
    pub(super) fn favours(self, size: f64, odds: f64) -> bool {
        (self.size - size / 2.0) * size > odds.ln() * self.error.powi(2)
    }

    pub(super) fn negated(self) -> Self {
        let size = -self.size;
        Self { size, ..self }
    }
}

/// Each value minus the mean of its side.
fn centred(pairs: &[[f64; 2]]) -> Vec<f64> {
    let means = [0, 1].map(|side| mean(pairs.iter().map(|pair| pair[side])));
    let centre = |pair: &[f64; 2]| [pair[0] - means[0], pair[1] - means[1]];
    pairs.iter().flat_map(centre).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
