//! Matches the base's layers to the head's, so that a renamed layer is still compared. What stays
//! unmatched was added or removed.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::outcome::{Outcome, Renamed, Unmatched};
use crate::trial::Row;

/// The base's index in any array of the two sides.
pub(super) const BASE: usize = 0;
/// The head's index in any array of the two sides.
pub(super) const HEAD: usize = 1;

pub(super) struct Matching<'a> {
    /// The rows of each side.
    pub(super) sides: [&'a [Row]; 2],
    /// For each row of the base, the index of the same layer in the head.
    pub(super) head_indices: Vec<Option<usize>>,
}

impl<'a> Matching<'a> {
    /// `has_parents` says whether both sides' rows know their parents. A baseline's rows do not.
    pub(super) fn new(base: &'a [Row], head: &'a [Row], has_parents: bool) -> Self {
        // First by path.
        let by_path: HashMap<_, _> = head.iter().map(|row| &row.path).zip(0..).collect();
        let head_indices = base.iter().map(|row| by_path.get(&row.path).copied());
        let mut matching = Self {
            sides: [base, head],
            head_indices: head_indices.collect(),
        };
        // Then by counts.
        matching.match_rest_by(|_, row| {
            (row.nodes > 0).then_some([row.parameters, row.nodes, row.activation_bytes])
        });
        // Then by kind and parent.
        let known = matching.head_indices.clone();
        matching.match_rest_by(|side, row| {
            let parent_in_head = match (side, row.parent) {
                (BASE, Some(parent)) => Some(known[parent]?),
                (_, parent) => parent,
            };
            has_parents.then_some((&row.kind, parent_in_head))
        });
        // Last by kind alone, for a layer whose gradient is cut: it has no graph, and so has lost
        // the parameters that gave it its name.
        matching.match_rest_by(|side, row| (side == BASE || row.nodes == 0).then_some(&row.kind));
        matching
    }

    /// Matches a layer that was named after the last layer inside it, as release 0.1 named a model
    /// behind a cut gradient. `marked_around` has the head's marked path for each inferred one.
    pub(super) fn match_outer_layers(&mut self, marked_around: &HashMap<&str, &str>) {
        self.match_rest_by(|side, row| match side {
            BASE => Some((*marked_around.get(&*row.path)?, &row.kind)),
            _ => Some((&*row.path, &row.kind)),
        });
    }

    /// Each matched row of the base, with its index in the head.
    pub(super) fn matched(&self) -> impl Iterator<Item = (&'a Row, usize)> {
        let rows = self.sides[BASE].iter().zip(&self.head_indices);
        rows.filter_map(|(row, index)| Some((row, (*index)?)))
    }

    /// The indices of the rows that only this side has: removed from the base, or added to the
    /// head.
    pub(super) fn unmatched(&self, side: usize) -> Vec<usize> {
        let matched_in_head: HashSet<_> = self.head_indices.iter().flatten().collect();
        let is_unmatched = |index: &usize| match side {
            BASE => self.head_indices[*index].is_none(),
            _ => !matched_in_head.contains(index),
        };
        (0..self.sides[side].len()).filter(is_unmatched).collect()
    }

    /// An outcome that lists the added, removed and renamed layers. `ms` takes a side and a row's
    /// index, and returns that row's time.
    pub(super) fn to_outcome(&self, ms: impl Fn(usize, usize) -> Option<f64>) -> Outcome {
        let [removed, added] = [BASE, HEAD].map(|side| {
            let rows = self.sides[side];
            let describe = |index: usize| Unmatched {
                layer: rows[index].path.clone(),
                ms: ms(side, index),
                activation_bytes: rows[index].activation_bytes,
                parameters: rows[index].parameters,
            };
            self.unmatched(side).into_iter().map(describe).collect()
        });
        let renamed = self.matched().filter_map(|(row, index)| {
            let (from, to) = (row.path.clone(), self.sides[HEAD][index].path.clone());
            (from != to).then_some(Renamed { from, to })
        });
        Outcome {
            added,
            removed,
            renamed: renamed.collect(),
            ..Outcome::default()
        }
    }

    /// Groups the unmatched rows by `key`. Where a group has equally many rows of both sides, they
    /// are matched in order.
    fn match_rest_by<Key: Ord>(&mut self, key: impl Fn(usize, &'a Row) -> Option<Key>) {
        let mut groups = BTreeMap::<_, [Vec<usize>; 2]>::new();
        for side in [BASE, HEAD] {
            for index in self.unmatched(side) {
                if let Some(key) = key(side, &self.sides[side][index]) {
                    groups.entry(key).or_default()[side].push(index);
                }
            }
        }
        groups.retain(|_, [base, head]| base.len() == head.len());
        for [base, head] in groups.into_values() {
            for (base_index, head_index) in base.into_iter().zip(head) {
                self.head_indices[base_index] = Some(head_index);
            }
        }
    }
}
