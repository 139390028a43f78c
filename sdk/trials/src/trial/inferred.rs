//! Gives the times and counts of inferred layers back to the marked layers around them.
//!
//! Where an inferred layer begins and ends depends on the program's marks, and a run without
//! operators has none. So two sides' inferred layers are not always comparable.

use std::borrow::Cow;
use std::collections::BTreeSet;

use super::operators::OperatorTimes;
use super::{Row, StepTimes, Trial};

/// For each row, the index of the marked layer that it was inferred in, or else its own.
pub(crate) fn marked_rows(rows: &[Row]) -> Vec<usize> {
    let mut marked = Vec::with_capacity(rows.len());
    for (index, row) in rows.iter().enumerate() {
        let parent = row.parent.filter(|_| row.is_inferred());
        let outer = parent.and_then(|parent| marked.get(parent).copied());
        marked.push(outer.unwrap_or(index));
    }
    marked
}

impl Trial {
    /// Whether the layers of both were inferred from the same marks.
    pub(crate) fn infers_like(&self, other: &Self) -> bool {
        fn marks(trial: &Trial) -> BTreeSet<&str> {
            let marked = trial.rows.iter().filter(|row| !row.is_inferred());
            marked.map(|row| &*row.path).collect()
        }
        self.has_operators() == other.has_operators() && marks(self) == marks(other)
    }

    /// The trial with only those inferred layers that `is_kept` selects.
    pub(crate) fn keeping_inferred(&self, is_kept: impl Fn(&Row) -> bool) -> Cow<'_, Self> {
        if (self.rows.iter()).all(|row| !row.is_inferred() || is_kept(row)) {
            return Cow::Borrowed(self);
        }
        // Each old row's index among the new ones.
        let (mut rows, mut targets) = (Vec::<Row>::new(), Vec::new());
        for (row, marked) in self.rows.iter().zip(marked_rows(&self.rows)) {
            match targets.get(marked).copied().filter(|_| !is_kept(row)) {
                Some(target) => {
                    Row::absorb(&mut rows[target], row);
                    targets.push(target);
                }
                None => {
                    let parent = row.parent.and_then(|parent| targets.get(parent).copied());
                    targets.push(rows.len());
                    rows.push(Row {
                        parent,
                        ..row.clone()
                    });
                }
            }
        }

        let merge = |step: &StepTimes| {
            let mut merged = vec![[0.0; 2]; rows.len()];
            for (&target, [forward, backward]) in targets.iter().zip(step) {
                merged[target][0] += forward;
                merged[target][1] += backward;
            }
            merged
        };
        let moved = |times: &OperatorTimes| OperatorTimes {
            row: targets[times.row],
            ..times.clone()
        };
        Cow::Owned(Self {
            run: self.run.clone(),
            steps: self.steps.iter().map(merge).collect(),
            operators: self.operators.iter().map(moved).collect(),
            rows,
            ..*self
        })
    }
}

impl Row {
    fn absorb(&mut self, inner: &Self) {
        let add = |sum: &mut u64, more: u64| *sum = sum.saturating_add(more);
        add(&mut self.parameters, inner.parameters);
        add(&mut self.nodes, inner.nodes);
        add(&mut self.activation_bytes, inner.activation_bytes);
        add(&mut self.result_bytes, inner.result_bytes);
        for (sums, more) in [
            (&mut self.nodes_by_operator, &inner.nodes_by_operator),
            (&mut self.bytes_by_operator, &inner.bytes_by_operator),
        ] {
            for (name, &count) in more {
                add(sums.entry(name.clone()).or_default(), count);
            }
        }
    }
}
