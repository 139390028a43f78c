//! Which layer of the head is which of the base.

use std::collections::{BTreeMap, HashMap};

use super::{Outcome, Renamed};
use crate::trial::Row;

/// For each of the base's rows, the head's.
pub(super) struct Matching(pub(super) Vec<Option<usize>>);

impl Matching {
    pub(super) fn new(base: &[Row], head: &[Row]) -> Self {
        let by_path =
            HashMap::<_, _>::from_iter(head.iter().zip(0..).map(|(row, index)| (&row.path, index)));
        let mut matching = Self(
            base.iter()
                .map(|row| by_path.get(&row.path).copied())
                .collect(),
        );
        matching.pair_up(
            base,
            head,
            |row| ("", [row.parameters, row.nodes, row.activation_bytes]),
            |row| row.nodes > 0,
        );
        // A layer whose gradient is cut loses its parameters, and with them its name.
        matching.pair_up(base, head, |row| (&row.kind, [0; 3]), |_| true);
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

    /// An outcome that lists the layers which were added, removed and renamed.
    pub(super) fn listed(&self, base: &[Row], head: &[Row]) -> Outcome {
        let pairs = || {
            base.iter()
                .zip(&self.0)
                .map(|(row, index)| (&row.path, index.map(|index| &head[index].path)))
        };
        let renamed = |(from, to): (&String, Option<&String>)| {
            Some(Renamed {
                from: from.clone(),
                to: to.filter(|&to| to != from)?.clone(),
            })
        };
        Outcome {
            added: self
                .added(head)
                .into_iter()
                .map(|index| head[index].path.clone())
                .collect(),
            removed: pairs()
                .filter(|(_, to)| to.is_none())
                .map(|(from, _)| from.clone())
                .collect(),
            renamed: pairs().filter_map(renamed).collect(),
            ..Outcome::default()
        }
    }

    /// Pairs in order the rows that are left, where both sides have as many with one key.
    fn pair_up<'a>(
        &mut self,
        base: &'a [Row],
        head: &'a [Row],
        key: impl Fn(&'a Row) -> (&'a str, [u64; 3]),
        may_pair: impl Fn(&Row) -> bool,
    ) {
        let mut groups = BTreeMap::<_, [Vec<usize>; 2]>::new();
        let left = (0..base.len())
            .filter(|&index| self.0[index].is_none())
            .map(|index| (0, index, &base[index]));
        for (side, index, row) in left.chain(
            self.added(head)
                .into_iter()
                .map(|index| (1, index, &head[index])),
        ) {
            if may_pair(row) {
                groups.entry(key(row)).or_default()[side].push(index);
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
