//! How one layer's time depends on the size of a step.
//!
//! The time has three terms: a constant, one per row and one per pair of tokens. Steps of different
//! shapes tell these apart. Until they do, the split is estimated from the layer's operators and
//! the device's rates.

use serde::{Deserialize, Serialize};

use super::shape::{CONSTANT, PAIRS, RowScaling, Sizes};
use super::totals::Totals;
use crate::least_squares::{Equations, dot};

/// The relative noise of a layer's time in one step.
const NOISE: f64 = 0.1;
/// The uncertainty of each estimated term is this share of the layer's time, plus half of the term.
const MIN_UNCERTAINTY: f64 = 0.05;

/// One row of a profile: a layer without the layers inside it, or a part of the step such as
/// `(data)`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LayerProfile {
    /// The layer's path.
    pub path: String,
    /// The kind of layer.
    pub kind: String,
    /// The number of its own parameters.
    pub parameters: u64,
    /// The size that its number of rows grows with.
    pub(super) rows: RowScaling,
    /// Its totals in the latest step that called it.
    #[serde(rename = "work")]
    pub(super) totals: Totals,
    /// The sizes of that step.
    pub(super) sizes: Sizes,
    /// The sums of its seconds times each size, forward and backward. They are weighted like the
    /// profile's moments.
    pub(super) sums: [Sizes; 2],
    /// The seconds per unit of each size, forward and backward.
    #[serde(skip)]
    pub(super) fitted: [Sizes; 2],
}

impl LayerProfile {
    pub(super) fn new(path: &str, kind: &str) -> Self {
        Self {
            path: path.to_owned(),
            kind: kind.to_owned(),
            ..Self::default()
        }
    }

    /// Its predicted forward and backward time in a step of these `sizes`.
    pub fn seconds(&self, sizes: &Sizes) -> [f64; 2] {
        self.fitted.map(|fitted| dot(&fitted, sizes))
    }

    /// Its totals, scaled to a step of these `sizes`.
    pub fn totals_at(&self, sizes: &Sizes) -> Totals {
        let growth = |rows: RowScaling| sizes[rows as usize] / self.sizes[rows as usize].max(1.0);
        self.totals
            .scaled(growth(self.rows), growth(RowScaling::Positions))
    }

    /// The three terms of a time, from that time and those at twice the batch and twice the sequence.
    pub(super) fn split(&self, [own, larger, longer]: [f64; 3]) -> [f64; 3] {
        let [growing, pairs] = match self.rows {
            RowScaling::Positions => [longer - own, 0.0],
            _ => [larger - own, (longer - larger) / 2.0],
        };
        let growing = growing.min(own).max(0.0);
        let pairs = pairs.min(growing).max(0.0);
        [own - growing, growing - pairs, pairs]
    }

    /// Fits the three terms for one direction, regularized towards the estimated `split` of a step with
    /// these `sizes`.
    pub(super) fn refit(
        &mut self,
        moments: &[Sizes; 5],
        steps: f64,
        direction: usize,
        (split, sizes): ([f64; 3], Sizes),
    ) {
        let terms = [CONSTANT, self.rows as usize, PAIRS];
        let mut equations = Equations {
            gram: terms.map(|row| terms.map(|column| moments[row][column])),
            moments: terms.map(|term| self.sums[direction][term]),
        };
        let whole: f64 = split.iter().sum();
        let guess = std::array::from_fn(|index| split[index] / sizes[terms[index]].max(1.0));
        let scale = equations.scale_for(&guess);
        for index in 0..3 {
            let uncertainty = MIN_UNCERTAINTY + split[index] / whole / 2.0;
            equations.regularize(
                index,
                scale * guess[index],
                (NOISE / uncertainty).powi(2) / steps,
            );
        }
        self.fitted[direction] = Sizes::default();
        for (term, weight) in terms.into_iter().zip(equations.solve()) {
            self.fitted[direction][term] = weight;
        }
    }
}
