//! What the terms miss, such as a library's choice of kernel, is alike for shapes that are alike.

use super::Place;

const NEAREST: usize = 5;
/// Over this distance an error is no longer thought to carry.
const REACH: f64 = 8.0;
/// Keeps one timing of the very same shape from counting as certain.
const LEAST_SQUARED_DISTANCE: f64 = 0.01;

/// Log errors, in order of their first coordinate.
#[derive(Clone, Debug, Default)]
pub(super) struct Neighbours(Vec<(Place, f64)>);

impl Neighbours {
    pub(super) fn new(errors: impl Iterator<Item = (Place, f64)>) -> Self {
        let mut errors: Vec<_> = errors.collect();
        errors.sort_by(|a, b| a.0[0].total_cmp(&b.0[0]));
        Self(errors)
    }

    /// The log error to expect at a place. It fades to 0 away from every timing.
    pub(super) fn error_at(&self, place: &Place) -> f64 {
        let (below, above) = self
            .0
            .split_at(self.0.partition_point(|(other, _)| other[0] < place[0]));
        let mut nearest = [(f64::INFINITY, 0.0); NEAREST];
        let mut is_in_reach = |(other, error): &&(Place, f64)| {
            let farthest = nearest[NEAREST - 1].0;
            let squared = other.iter().zip(place).map(|(a, b)| (a - b).powi(2)).sum();
            if squared < farthest {
                nearest[NEAREST - 1] = (squared, *error);
                nearest.sort_by(|a, b| a.0.total_cmp(&b.0));
            }
            (other[0] - place[0]).powi(2) < farthest
        };
        below.iter().rev().find(|known| !is_in_reach(known));
        above.iter().find(|known| !is_in_reach(known));

        let weight =
            |squared: f64| (-squared.sqrt() / REACH).exp() / (squared + LEAST_SQUARED_DISTANCE);
        let total = |figure: fn(f64) -> f64| -> f64 {
            nearest
                .iter()
                .map(|&(squared, error)| weight(squared) * figure(error))
                .sum()
        };
        total(|error| error) / (1.0 + total(|_| 1.0))
    }
}
