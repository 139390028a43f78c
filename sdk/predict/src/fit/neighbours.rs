//! A nearest-neighbour correction of the fitted sum. What the terms miss, such as a library's
//! choice of kernel, tends to be similar for similar shapes.

use super::features::Position;

const NEAREST: usize = 5;
/// A neighbour's weight falls by a further factor of e over this distance.
const DECAY_DISTANCE: f64 = 8.0;
/// Limits the weight of a timing of exactly the same shape.
const MIN_SQUARED_DISTANCE: f64 = 0.01;

/// The log error of each timing, sorted by its first coordinate.
#[derive(Clone, Debug, Default)]
pub(super) struct Neighbours(Vec<(Position, f64)>);

impl Neighbours {
    pub(super) fn new(errors: impl Iterator<Item = (Position, f64)>) -> Self {
        let mut errors: Vec<_> = errors.collect();
        errors.sort_by(|a, b| a.0[0].total_cmp(&b.0[0]));
        Self(errors)
    }

    /// The log error to expect at a position. It fades to 0 far from every timing.
    pub(super) fn error_at(&self, position: &Position) -> f64 {
        let (below, above) = self
            .0
            .split_at(self.0.partition_point(|(other, _)| other[0] < position[0]));
        let mut nearest = [(f64::INFINITY, 0.0); NEAREST];
        // Keeps a timing if it is among the nearest, and returns whether the search should go on.
        let mut consider = |(other, error): &&(Position, f64)| {
            let farthest = nearest[NEAREST - 1].0;
            let squared = other
                .iter()
                .zip(position)
                .map(|(a, b)| (a - b).powi(2))
                .sum();
            if squared < farthest {
                nearest[NEAREST - 1] = (squared, *error);
                nearest.sort_by(|a, b| a.0.total_cmp(&b.0));
            }
            (other[0] - position[0]).powi(2) < farthest
        };
        below.iter().rev().find(|known| !consider(known));
        above.iter().find(|known| !consider(known));

        let weight = |squared: f64| {
            (-squared.sqrt() / DECAY_DISTANCE).exp() / (squared + MIN_SQUARED_DISTANCE)
        };
        let total = |figure: fn(f64) -> f64| -> f64 {
            nearest
                .iter()
                .map(|&(squared, error)| weight(squared) * figure(error))
                .sum()
        };
        total(|error| error) / (1.0 + total(|_| 1.0))
    }
}
