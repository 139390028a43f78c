//! The tree of the layers that both sides have. Times are compared per row of this tree, so it also
//! says where the time of an added, removed, ignored or accepted layer goes.

use std::collections::HashMap;

use crate::gate::matching::{BASE, HEAD, Matching};
use crate::gate::rules::Rules;
use crate::trial::{OPTIMIZER, OTHER, Row, UNOWNED, marked_rows};

/// The growth in parameters or nodes from accepted layers that is too small to affect other rows.
const TOLERATED_GROWTH: f64 = 0.02;

/// The matched layers, nested as in the base. It begins with the same reserved rows as a trial.
pub(super) struct SharedTree {
    /// Each row's parent, which comes before it.
    pub(super) parents: Vec<Option<usize>>,
    /// For each inferred row, the marked row around it.
    pub(super) inferred_in: Vec<Option<usize>>,
    /// Each row's path in the head.
    pub(super) paths: Vec<String>,
    /// The paths of the head's layers whose cost the user has accepted.
    pub(super) accepted: Vec<String>,
    /// See [`row_of`](Self::row_of).
    rows_by_path: [HashMap<String, usize>; 2],
}

impl SharedTree {
    pub(super) fn new(matching: &Matching<'_>, rules: &Rules) -> Self {
        let [base, head] = matching.sides;
        let (mut parents, mut paths) = (Vec::new(), Vec::new());
        let mut inferred_in = Vec::<Option<usize>>::new();
        // For each of a side's rows, its shared row or else that of its nearest matched ancestor.
        let mut base_targets = Vec::<Option<usize>>::new();
        let mut head_targets = Vec::<Option<usize>>::new();
        // For each of the head's rows that is matched, its shared row and the base's row.
        let mut matches = vec![None; head.len()];
        for (row, &head_index) in base.iter().zip(&matching.head_indices) {
            let parent = row.parent.and_then(|parent| *base_targets.get(parent)?);
            base_targets.push(head_index.map(|_| parents.len()).or(parent));
            if let Some(head_index) = head_index {
                matches[head_index] = Some((parents.len(), row));
                parents.push(parent);
                let outer = parent.filter(|_| row.is_inferred());
                inferred_in.push(outer.map(|outer| inferred_in[outer].unwrap_or(outer)));
                paths.push(head[head_index].path.clone());
            }
        }

        let mut rows_by_path = [HashMap::new(), HashMap::new()];
        for (row, target) in base.iter().zip(base_targets) {
            rows_by_path[BASE].insert(row.path.clone(), target.unwrap_or(UNOWNED));
        }
        let (mut accepted, mut is_accepted) = (Vec::new(), Vec::<bool>::new());
        let mut is_excluded = vec![false; parents.len()];
        let (head_rules, marked) = (rules.for_rows(head), marked_rows(head));
        for (index, (row, matched)) in head.iter().zip(matches).enumerate() {
            let parent = row.parent.and_then(|parent| *head_targets.get(parent)?);
            let target = matched.map(|(shared, _)| shared).or(parent);
            head_targets.push(target);
            // Only a new or replaced layer can be accepted. Otherwise a pattern that is left in a
            // CI file would hide later regressions.
            let is_new = matched.is_none_or(|(_, base_row)| base_row.identity() != row.identity());
            let in_accepted = row.parent.and_then(|parent| is_accepted.get(parent)) == Some(&true);
            let is_named = rules.accepts(&row.path) || rules.accepts(&head[marked[index]].path);
            let accepts = is_new && (in_accepted || is_named);
            is_accepted.push(accepts);
            accepted.extend(accepts.then(|| row.path.clone()));
            if !accepts && !head_rules[index].is_ignored() {
                rows_by_path[HEAD].insert(row.path.clone(), target.unwrap_or(UNOWNED));
            } else if let Some((shared, _)) = matched {
                is_excluded[shared] = true;
            }
        }

        // An accepted layer also costs time elsewhere: more parameters take longer to update, and
        // a larger graph takes longer to free.
        let has_grown = |count: fn(&Row) -> u64| {
            let total = |rows: &[Row]| rows.iter().map(|row| count(row) as f64).sum::<f64>();
            !accepted.is_empty() && total(head) > (1.0 + TOLERATED_GROWTH) * total(base)
        };
        is_excluded[OPTIMIZER] |= has_grown(|row| row.parameters);
        is_excluded[OTHER] |= has_grown(|row| row.nodes);
        for rows in &mut rows_by_path {
            rows.retain(|_, row| !is_excluded[*row]);
        }
        Self {
            parents,
            inferred_in,
            paths,
            accepted,
            rows_by_path,
        }
    }

    /// The row that gets the time of one side's layer. For a layer that only this side has, that is
    /// its nearest matched ancestor. For an ignored or accepted layer, there is none.
    pub(super) fn row_of(&self, side: usize, path: &str) -> Option<usize> {
        self.rows_by_path[side].get(path).copied()
    }
}
