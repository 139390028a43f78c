//! Estimates of how much the head differs from the base. All values are logs.

pub(crate) use candle_meter_analysis::quantile;
use statrs::distribution::{ContinuousCDF, StudentsT};

/// Each layer's variance is drawn toward the median layer's, as by so many more processes.
const PRIOR_FREEDOM: f64 = 4.0;

/// The head's excess, with its standard error.
#[derive(Clone, Copy, Debug)]
pub(super) struct Effect {
    pub(super) size: f64,
    pub(super) error: f64,
}

impl Effect {
    /// From each pair's difference. It has one degree of freedom fewer than there are pairs.
    pub(super) fn paired(pairs: &[[f64; 2]]) -> Self {
        let differences = || pairs.iter().map(|[base, head]| head - base);
        let (count, size) = (pairs.len() as f64, mean(differences()));
        let squares: f64 = differences()
            .map(|difference| (difference - size).powi(2))
            .sum();
        Self {
            size,
            error: (squares / (count - 1.0) / count).sqrt(),
        }
    }

    /// Each series' effect at equal `speeds`, with the degrees of freedom that they all have.
    ///
    /// A whole process is often a tenth slower than the next, and its layers are so together.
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
        let usual =
            quantile(fits.iter().map(|(_, variance)| *variance).collect(), 0.5).unwrap_or(0.0);
        let effect = |&(size, variance): &(f64, f64)| {
            // Only upward, as a noisy layer that passed for a quiet one would raise false alarms.
            let variance = variance
                .max((freedom * variance + PRIOR_FREEDOM * usual) / (freedom + PRIOR_FREEDOM));
            Self {
                size,
                error: (variance * (2.0 / count + shift * shift / spread)).sqrt(),
            }
        };
        (fits.iter().map(effect).collect(), freedom)
    }

    /// So many standard errors from its size.
    pub(super) fn bound(self, errors: f64) -> f64 {
        self.size + errors * self.error
    }

    /// Whether it is likelier if the truth is `size` than if it is 0, by these odds.
    pub(super) fn favours(self, size: f64, odds: f64) -> bool {
        (self.size - size / 2.0) * size > odds.ln() * self.error.powi(2)
    }

    pub(super) fn reversed(self) -> Self {
        Self {
            size: -self.size,
            ..self
        }
    }
}

/// The standard errors that chance goes beyond, in one direction, with this probability.
pub(crate) fn critical(probability: f64, freedom: f64) -> f64 {
    StudentsT::new(0.0, 1.0, freedom).map_or(f64::INFINITY, |curve| -curve.inverse_cdf(probability))
}

pub(super) fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

/// Each value less the mean of its side.
fn centred(pairs: &[[f64; 2]]) -> Vec<f64> {
    let means = [0, 1].map(|side| mean(pairs.iter().map(|pair| pair[side])));
    pairs
        .iter()
        .flat_map(|pair| [pair[0] - means[0], pair[1] - means[1]])
        .collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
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
            assert!((critical(probability, freedom) - expected).abs() < 1e-3);
        }
    }
}
