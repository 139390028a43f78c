//! Least squares with no negative weight, which is what lets a sum of physical terms extrapolate.

/// The most terms that any model has.
pub const MAX_TERMS: usize = 14;
/// Rounding may keep the search from ending by itself.
const MAX_EXCHANGES: usize = 500;

/// Sums of products, so that its size does not depend on the number of observations. Unused terms
/// are 0.
#[derive(Clone, Copy, Debug)]
pub struct Equations<const N: usize> {
    pub gram: [[f64; N]; N],
    pub right: [f64; N],
}

impl<const N: usize> Equations<N> {
    pub const EMPTY: Self = Self {
        gram: [[0.0; N]; N],
        right: [0.0; N],
    };

    /// Asks that `terms` add up to `target`, with this `weight`.
    pub fn observe(&mut self, terms: &[f64], target: f64, weight: f64) {
        for ((row, right), term) in self.gram.iter_mut().zip(&mut self.right).zip(terms) {
            *right += weight * term * target;
            add_scaled(row, terms, weight * term);
        }
    }

    /// Draws a weight toward `value`, with this `share` of the strength that the observations have.
    pub fn pull(&mut self, index: usize, value: f64, share: f64) {
        let strength = share * self.gram[index][index];
        self.gram[index][index] += strength;
        self.right[index] += strength * value;
    }

    /// The one factor by which `weights` fit best.
    pub fn scale_for(&self, weights: &[f64; N]) -> f64 {
        let squares = dot(weights, &self.gram.map(|row| dot(&row, weights)));
        if squares > 0.0 {
            dot(weights, &self.right) / squares
        } else {
            0.0
        }
    }

    /// By Murty's method. Every term must have been pulled, or two that always go together have no
    /// one answer. The weight of a term that was never seen is 0.
    pub fn solve(&self) -> [f64; N] {
        let mut is_free: [bool; N] = std::array::from_fn(|index| self.gram[index][index] > 0.0);
        let mut weights = [0.0; N];
        for _ in 0..MAX_EXCHANGES {
            weights = self.solve_for(&is_free);
            let is_wrong = |&index: &usize| match is_free[index] {
                true => weights[index] < 0.0,
                false => self.right[index] > (1.0 + 1e-9) * dot(&self.gram[index], &weights),
            };
            match (0..N).rfind(is_wrong) {
                Some(index) => is_free[index] ^= true,
                None => break,
            }
        }
        weights.map(|weight| weight.max(0.0))
    }

    /// By elimination, with the other weights at 0.
    fn solve_for(&self, is_free: &[bool; N]) -> [f64; N] {
        let Self {
            mut gram,
            mut right,
        } = *self;
        let free = || (0..N).filter(|&index| is_free[index]);
        for pivot in free() {
            let (pivot_row, pivot_right) = (gram[pivot], right[pivot]);
            for other in free().filter(|&other| other != pivot) {
                let factor = gram[other][pivot] / pivot_row[pivot];
                add_scaled(&mut gram[other], &pivot_row, -factor);
                right[other] -= factor * pivot_right;
            }
        }
        std::array::from_fn(|index| {
            if is_free[index] {
                right[index] / gram[index][index]
            } else {
                0.0
            }
        })
    }
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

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
