//! Compares the counts of a baseline's layers with those of the head's.

use std::collections::HashMap;

use super::causes;
use super::matching::{BASE, HEAD, Matching};
use super::outcome::{Change, Measure, OperatorStatus, Outcome, STEP_PATH};
use super::rules::{LayerRules, Rules};
use crate::trial::{PassPeak, Row, UNOWNED, adds_up, marked_rows};

type Count = fn(&Row) -> f64;
const COUNTS: [(Measure, Count); 3] = [
    (Measure::Parameters, |row| row.parameters as f64),
    (Measure::ActivationBytes, |row| row.activation_bytes as f64),
    (Measure::Nodes, |row| row.nodes as f64),
];

pub(super) fn compare(matching: &Matching<'_>, rules: &Rules) -> Outcome {
    let [base, head] = matching.sides;
    let head_rules = rules.for_rows(head);
    let mut outcome = matching.to_outcome(|_, _| None);
    outcome.regressions = lost_inferred_layers(matching, rules, &head_rules);
    let (removed, mut added) = (matching.unmatched(BASE), matching.unmatched(HEAD));
    let in_added_children = parameters_in_added_children(head, &added);
    added.retain(|&index| !head_rules[index].is_ignored());

    for (measure, count) in COUNTS {
        let own_change = |row: &Row, before: f64| Change {
            own: true,
            ..Change::exact(&row.path, measure, before, count(row))
        };
        // A layer that is no longer instrumented leaves its counts to its parent.
        let mut released: f64 = removed.iter().map(|&index| count(&base[index])).sum();
        let mut decrease = 0.0;
        for (base_row, index) in matching.matched() {
            if head_rules[index].is_ignored() {
                continue;
            }
            let change = own_change(&head[index], count(base_row));
            let increase = change.increase();
            let (worsening, has_only_moved) = match measure {
                Measure::Parameters => (-change.change, -increase <= in_added_children[index]),
                _ => (change.change, increase <= released),
            };
            decrease += (-increase).max(0.0);
            if worsening < -head_rules[index].count_threshold() {
                outcome.improvements.push(change);
            } else if has_only_moved {
                released -= increase.max(0.0);
            } else if worsening > head_rules[index].count_threshold() {
                let change = with_operators(change, [base_row, &head[index]]);
                outcome.regressions.push(change);
            }
        }

        // Added layers are new work, and not just newly instrumented, if they have more than
        // the other layers lost.
        let [base_total, head_total]: [f64; 2] =
            [base, head].map(|rows| rows.iter().map(count).sum());
        let added_total: f64 = added.iter().map(|&index| count(&head[index])).sum();
        let excess = added_total - released - decrease;
        for &index in &added {
            let is_over = excess > head_rules[index].count_threshold() * base_total;
            if measure != Measure::Parameters && is_over && count(&head[index]) > 0.0 {
                let change = own_change(&head[index], 0.0);
                let change = with_operators(change, [&Row::default(), &head[index]]);
                outcome.regressions.push(change);
            }
        }
        let total = Change::exact(STEP_PATH, measure, base_total, head_total);
        outcome.measurements.push(total);
    }
    outcome
}

/// A peak can rise while every count stays, when an operator is replaced by one with more temporary
/// tensors. Only that is a regression here, as other causes are judged by their layers' counts.
pub(super) fn compare_peak(
    [base, head]: [PassPeak; 2],
    matching: &Matching<'_>,
    rules: &Rules,
    outcome: &mut Outcome,
) {
    let change = |path| {
        Change::exact(
            path,
            Measure::PeakBytes,
            base.bytes as f64,
            head.bytes as f64,
        )
    };
    outcome.measurements.push(change(STEP_PATH));
    let rise = (head.bytes.saturating_sub(base.bytes))
        .min(head.transient_bytes.saturating_sub(base.transient_bytes));
    let rows = matching.sides[HEAD];
    let head_rules = rules.for_rows(rows);
    let is_cause = |&(base_row, index): &(&Row, usize)| {
        let (row, rules) = (&rows[index], &head_rules[index]);
        row.nodes == base_row.nodes
            && row.nodes_by_operator != base_row.nodes_by_operator
            && !rules.is_ignored()
            && rise as f64 > rules.count_threshold() * base.bytes as f64
    };
    let causes = matching.matched().filter(is_cause);
    outcome
        .regressions
        .extend(causes.map(|(_, index)| change(&rows[index].path)));
}

/// Names the operators of a change between two rows, if both have that count by operator.
fn with_operators(mut change: Change, rows: [&Row; 2]) -> Change {
    let counts = match change.measure {
        Measure::Nodes => rows.map(|row| (&row.nodes_by_operator, row.nodes)),
        Measure::ActivationBytes => rows.map(|row| (&row.bytes_by_operator, row.activation_bytes)),
        _ => return change,
    };
    if counts.iter().all(|&(counts, total)| adds_up(counts, total)) {
        change.operators = causes::pick_by_counts(&change, counts.map(|(counts, _)| counts));
    }
    // An operator with no bytes on one side may still be there, as a view.
    for operator in &mut change.operators {
        if (rows.iter()).all(|row| row.nodes_by_operator.contains_key(&operator.op)) {
            operator.status = OperatorStatus::Changed;
        }
    }
    change
}

/// A cut gradient leaves a marked layer with no parameters, but an inferred one disappears. So a
/// removed inferred layer is a regression if the marked layer around it has lost parameters.
fn lost_inferred_layers(
    matching: &Matching<'_>,
    rules: &Rules,
    head_rules: &[LayerRules<'_>],
) -> Vec<Change> {
    let base = matching.sides[BASE];
    let [base_sums, head_sums] = matching.sides.map(|rows| {
        let mut sums = HashMap::<usize, f64>::new();
        for (row, marked) in rows.iter().zip(marked_rows(rows)) {
            *sums.entry(marked).or_default() += row.parameters as f64;
        }
        sums
    });
    let (base_rules, marked) = (rules.for_rows(base), marked_rows(base));
    let lost = |index: usize| {
        let (row, row_rules) = (&base[index], &base_rules[index]);
        let in_head = matching.head_indices[marked[index]]?;
        let (before, after) = (base_sums.get(&marked[index])?, head_sums.get(&in_head)?);
        let is_ignored = row_rules.is_ignored() || head_rules[in_head].is_ignored();
        let is_lost = row.parameters > 0 && before - after > row_rules.count_threshold() * before;
        (is_lost && !is_ignored).then(|| Change {
            own: true,
            ..Change::exact(&row.path, Measure::Parameters, row.parameters as f64, 0.0)
        })
    };
    let removed = matching.unmatched(BASE).into_iter();
    removed.filter_map(lost).collect()
}

/// For each row, the parameters of the `added` layers inside it. A newly instrumented layer takes
/// these from its parent.
fn parameters_in_added_children(rows: &[Row], added: &[usize]) -> Vec<f64> {
    let mut sums = vec![0.0; rows.len()];
    for &index in added.iter().rev() {
        let row = &rows[index];
        sums[row.parent.unwrap_or(UNOWNED)] += sums[index] + row.parameters as f64;
    }
    sums
}
