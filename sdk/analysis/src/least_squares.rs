//! Non-negative least squares. Keeping every weight non-negative lets a sum of physical cost terms
//! extrapolate.

/// The most terms that any model has.
pub const MAX_TERMS: usize = 14;
/// A limit on the iterations, because rounding errors may keep the search from converging.
const MAX_PIVOTS: usize = 500;

/// The normal equations of a fit with up to `N` terms. Their size does not depend on the number of
/// observations. Unused terms are 0.
#[derive(Clone, Copy, Debug)]
pub struct Equations<const N: usize> {
    /// The weighted sums of the products of each pair of terms.
    pub gram: [[f64; N]; N],
    /// The weighted sums of each term times the target.
    pub(crate) moments: [f64; N],
}

impl<const N: usize> Equations<N> {
    /// The equations of no observations.
    pub const EMPTY: Self = Self {
        gram: [[0.0; N]; N],
        moments: [0.0; N],
    };

    /// Adds an observation, with this `weight`: the weighted sum of `terms` should be `target`.
    pub fn observe(&mut self, terms: &[f64], target: f64, weight: f64) {
        for ((row, moments), term) in self.gram.iter_mut().zip(&mut self.moments).zip(terms) {
            if *term != 0.0 {
                *moments += weight * term * target;
                add_scaled(row, terms, weight * term);
            }
        }
    }

    /// Regularizes one weight towards `value`, with this `share` of the strength of its
    /// observations.
    pub fn regularize(&mut self, index: usize, value: f64, share: f64) {
        let strength = share * self.gram[index][index];
        self.gram[index][index] += strength;
        self.moments[index] += strength * value;
    }

    /// The single factor by which to scale `weights` for the best fit.
    pub(crate) fn scale_for(&self, weights: &[f64; N]) -> f64 {
        let squares = dot(weights, &self.gram.map(|row| dot(&row, weights)));
        if squares > 0.0 {
            dot(weights, &self.moments) / squares
        } else {
            0.0
        }
    }

    /// Solves for the weights, by Murty's pivoting method. Every term must have been regularized
    /// with [`Self::regularize`], or collinear terms have no unique solution. A term that was never
    /// observed gets the weight 0.
    pub fn solve(&self) -> [f64; N] {
        let mut is_free: [bool; N] = std::array::from_fn(|index| self.gram[index][index] > 0.0);
        let mut weights = [0.0; N];
        for _ in 0..MAX_PIVOTS {
            weights = self.solve_for(&is_free);
            let is_wrong = |&index: &usize| match is_free[index] {
                true => weights[index] < 0.0,
                false => self.moments[index] > (1.0 + 1e-9) * dot(&self.gram[index], &weights),
            };
            match (0..N).rfind(is_wrong) {
                Some(index) => is_free[index] ^= true,
                None => break,
            }
        }
        weights.map(|weight| weight.max(0.0))
    }

    /// Solves for the free weights by Gauss-Jordan elimination, with the others at 0.
    fn solve_for(&self, is_free: &[bool; N]) -> [f64; N] {
        let Self {
            mut gram,
            mut moments,
        } = *self;
        let free = || (0..N).filter(|&index| is_free[index]);
        for pivot in free() {
            let (pivot_row, pivot_moment) = (gram[pivot], moments[pivot]);
            for other in free().filter(|&other| other != pivot) {
                let factor = gram[other][pivot] / pivot_row[pivot];
                add_scaled(&mut gram[other], &pivot_row, -factor);
                moments[other] -= factor * pivot_moment;
            }
        }
        std::array::from_fn(|index| {
            if is_free[index] {
                moments[index] / gram[index][index]
            } else {
                0.0
            }
        })
    }
}

/// The dot product.
pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Adds `factor` times each of `terms` to `sums`.
pub fn add_scaled(sums: &mut [f64], terms: &[f64], factor: f64) {
    sums.iter_mut()
        .zip(terms)
        .for_each(|(sum, term)| *sum += factor * term);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn solved(rows: &[([f64; 2], f64)]) -> [f64; 3] {
        let mut equations = Equations::EMPTY;
        rows.iter()
            .for_each(|(terms, target)| equations.observe(terms, *target, 1.0));
        equations.solve().map(|weight| (1e6 * weight).round() / 1e6)
    }

    #[test]
    fn it_finds_a_line_and_flattens_one_that_falls() {
        assert_eq!(
            solved(&[([1.0, 1.0], 5.0), ([1.0, 2.0], 8.0)]),
            [2.0, 3.0, 0.0]
        );
        assert_eq!(
            solved(&[([1.0, 1.0], 8.0), ([1.0, 2.0], 4.0)]),
            [6.0, 0.0, 0.0]
        );
    }
}
