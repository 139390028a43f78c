//! Which layer of the head is which of the base.

use std::collections::{BTreeMap, HashMap};

use super::{Outcome, Renamed, Unmatched};
use crate::trial::Row;

/// For each of the base's rows, the head's.
pub(super) struct Matching(pub(super) Vec<Option<usize>>);

impl Matching {
    /// `has_trees` says whether both sides' rows know their parents.
    pub(super) fn new(base: &[Row], head: &[Row], has_trees: bool) -> Self {
        let by_path: HashMap<_, _> = head
            .iter()
            .zip(0..)
            .map(|(row, index)| (&row.path, index))
            .collect();
        let mut matching = Self(
            base.iter()
                .map(|row| by_path.get(&row.path).copied())
                .collect(),
        );
        matching.pair_up([base, head], |_, row| {
            (row.nodes > 0).then_some([row.parameters, row.nodes, row.activation_bytes])
        });
        let known = matching.0.clone();
        matching.pair_up([base, head], |side, row| {
            let parent = match (side, row.parent) {
                (0, Some(parent)) => Some(known[parent]?),
                (_, parent) => parent,
            };
            has_trees.then_some((&row.kind, parent))
        });
        // A layer whose gradient is cut loses its graph, and with its parameters its name.
        matching.pair_up([base, head], |side, row| {
            (side == 0 || row.nodes == 0).then_some(&row.kind)
        });
        matching
    }

    /// The head's rows that the base lacks.
    pub(super) fn added(&self, head: &[Row]) -> Vec<usize> {
        let mut is_added = vec![true; head.len()];
        self.0
            .iter()
            .flatten()
            .for_each(|&index| is_added[index] = false);
        (0..head.len()).filter(|&index| is_added[index]).collect()
    }

    /// The base's rows that the head lacks.
    pub(super) fn removed(&self) -> impl Iterator<Item = usize> {
        (0..self.0.len()).filter(|&index| self.0[index].is_none())
    }

    /// An outcome that lists the layers which were added, removed and renamed. `ms` gives the time
    /// of a side's row.
    pub(super) fn listed(
        &self,
        sides @ [base, head]: [&[Row]; 2],
        ms: impl Fn(usize, usize) -> Option<f64>,
    ) -> Outcome {
        let unmatched = |side: usize, index: usize| {
            let Row {
                ref path,
                activation_bytes,
                parameters,
                ..
            } = sides[side][index];
            Unmatched {
                layer: path.clone(),
                ms: ms(side, index),
                activation_bytes,
                parameters,
            }
        };
        let renamed = |(row, twin): (&Row, &Option<usize>)| {
            let (from, to) = (row.path.clone(), head[(*twin)?].path.clone());
            (from != to).then_some(Renamed { from, to })
        };
        Outcome {
            added: self
                .added(head)
                .into_iter()
                .map(|index| unmatched(1, index))
                .collect(),
            removed: self.removed().map(|index| unmatched(0, index)).collect(),
            renamed: base.iter().zip(&self.0).filter_map(renamed).collect(),
            ..Outcome::default()
        }
    }

    /// Pairs in order the rows that are left, where both sides have as many with one key.
    fn pair_up<'a, Key: Ord>(
        &mut self,
        sides: [&'a [Row]; 2],
        key: impl Fn(usize, &'a Row) -> Option<Key>,
    ) {
        let mut groups = BTreeMap::<_, [Vec<usize>; 2]>::new();
        for (side, left) in [self.removed().collect(), self.added(sides[1])]
            .into_iter()
            .enumerate()
        {
            for index in left {
                if let Some(key) = key(side, &sides[side][index]) {
                    groups.entry(key).or_default()[side].push(index);
                }
            }
        }
        for [from, to] in groups
            .into_values()
            .filter(|[from, to]| from.len() == to.len())
        {
            from.into_iter()
                .zip(to)
                .for_each(|(from, to)| self.0[from] = Some(to));
        }
    }
}
