//! Compares the base's times and energy with the head's, over a growing number of pairs.
//!
//! The first pair fixes the `tree` of layers that both sides have. Every pair adds to the `series`
//! of each metric, and to the times of the `unmatched` layers. [`Comparison::analyze`] then runs:
//!
//! 1. `significance`, which tests each series with the estimates of `effect`;
//! 2. `estimates`, which checks inferred layers' forward times against measured ones;
//! 3. `offset`, which excuses small regressions in a much faster step;
//! 4. `attribution`, which picks the layers to report, and `operators`, which explains them;
//! 5. `stopping`, which says whether more pairs are needed.

mod attribution;
mod effect;
mod estimates;
mod offset;
mod operators;
mod series;
mod significance;
mod stopping;
mod tree;
mod unmatched;

use std::cmp::Ordering;
use std::collections::HashSet;

use candle_meter_analysis::cell;

use self::operators::OperatorHistory;
use self::series::Series;
use self::significance::{Status, TestResult};
use self::tree::SharedTree;
use self::unmatched::UnmatchedLayers;
use super::budgets;
use super::matching::{BASE, HEAD, Matching};
use super::outcome::{Change, MIN_PAIRS, Measure, Outcome, Verdict};
use super::rules::Rules;
use crate::statistics::median;
use crate::trial::{Row, UNOWNED};
use crate::{Error, Trial};

pub(super) struct Comparison<'a> {
    rules: &'a Rules,
    /// The most times that [`analyze`](Self::analyze) will be called.
    looks: usize,
    /// Every trial must have run under the same conditions as this one.
    first_base: Trial,
    /// What the first pair showed: added, removed, renamed and accepted layers, and notes.
    initial_outcome: Outcome,
    /// The paths of each side's inferred layers that are compared. Any other counts as part of its
    /// marked layer.
    inferred: [HashSet<String>; 2],
    /// Whether that holds for some layer of the first pair.
    has_merged_layers: bool,
    tree: SharedTree,
    series: Vec<Series>,
    unmatched: UnmatchedLayers,
    operators: OperatorHistory,
    /// The head's use of its budgets, for each pair.
    budget_usages: Vec<Vec<Change>>,
}

impl<'a> Comparison<'a> {
    pub(super) fn new(first: [Trial; 2], rules: &'a Rules, looks: usize) -> Result<Self, Error> {
        let [base, head] = &first;
        rules.require_matches(base.rows.iter().chain(&head.rows))?;
        let is_comparable = base.infers_like(head);
        let has_inferred = base.rows.iter().chain(&head.rows).any(Row::is_inferred);
        let compared = [base, head].map(|trial| trial.keeping_inferred(|_| is_comparable));
        let [base, head] = [&*compared[BASE], &*compared[HEAD]];
        let inferred = [base, head].map(|trial| {
            let rows = trial.rows.iter().filter(|row| row.is_inferred());
            rows.map(|row| row.path.clone()).collect()
        });
        let matching = Matching::new(&base.rows, &head.rows, true);
        let tree = SharedTree::new(&matching, rules);

        let mut outcome = matching.to_outcome(|side, row| compared[side].median_ms(Some(row)));
        outcome.note_step_sizes(base.step_size, head.step_size);
        outcome.accepted.clone_from(&tree.accepted);
        if !tree.accepted.is_empty() {
            let [base, head] = [base, head].map(|trial| cell::millis(trial.median_ms(None)));
            outcome.notes.push(format!("The step time is compared without the accepted layers. With them, it went from {base} to {head} ms in the first pair."));
        } else if !rules.accepted.is_empty() {
            let note = "--accept matches no added or changed layer, and has no effect.";
            outcome.notes.push(note.into());
        }
        if base.run.build.debug {
            let note = "These are debug builds, whose times say little about a release build.";
            outcome.notes.push(note.into());
        }
        let mut comparison = Self {
            rules,
            looks,
            first_base: base.clone(),
            initial_outcome: outcome,
            inferred,
            has_merged_layers: has_inferred && !is_comparable,
            series: Series::all(&tree),
            operators: OperatorHistory::default(),
            unmatched: UnmatchedLayers::new(&matching, &tree),
            tree,
            budget_usages: Vec::new(),
        };
        comparison.add(&first)?;
        Ok(comparison)
    }

    pub(super) fn pairs(&self) -> usize {
        self.budget_usages.len()
    }

    pub(super) fn add(&mut self, pair: &[Trial; 2]) -> Result<(), Error> {
        for trial in pair {
            self.first_base.require_comparable(trial)?;
        }
        let usage = budgets::usage(&pair[HEAD], self.rules)?;
        self.budget_usages.push(usage);
        let compared = [BASE, HEAD]
            .map(|side| pair[side].keeping_inferred(|row| self.inferred[side].contains(&row.path)));
        let pair = [&*compared[BASE], &*compared[HEAD]];
        series::add_pair(&mut self.series, pair, &self.tree);
        self.unmatched.add_pair(pair);
        self.operators.add_pair(pair, &self.tree);
        Ok(())
    }

    /// Draws a verdict from the pairs so far. `is_last` says that no more pairs will come.
    pub(super) fn analyze(&self, is_last: bool) -> Result<Outcome, Error> {
        let mut outcome = self.initial_outcome.clone();
        outcome.pairs = self.pairs();
        budgets::check(&self.budget_usages, &mut outcome);
        if self.pairs() < MIN_PAIRS {
            outcome.verdict = Verdict::Inconclusive;
            outcome.notes.push(format!("At least {MIN_PAIRS} pairs are needed to estimate the noise. Raise --time-limit, or run fewer steps."));
            return Ok(outcome.with_final_verdict());
        }

        let mut results = significance::test_all(&self.series, self.rules, self.looks as f64)?;
        estimates::require_measured_support(&mut results);
        // Accepted layers are left out of the step, which would look like a saving.
        if self.tree.accepted.is_empty() {
            offset::excuse_small_regressions(&mut results, self.rules, is_last);
        }
        self.report(&results, &mut outcome);
        if self.has_merged_layers {
            outcome.note_merged_layers();
        }
        outcome.more_pairs = stopping::more_pairs(&results, self.pairs());
        if outcome.more_pairs.is_some() {
            outcome.verdict = Verdict::Inconclusive;
        }
        let is_measured = |series: &Series| series.row.is_some() && !series.is_estimate();
        let layers = results.iter().filter(|result| is_measured(result.series));
        outcome.detectable_in_layers = median(layers.filter_map(|layer| layer.change.detectable));
        Ok(outcome.with_final_verdict())
    }

    /// Sorts the results into the lists of `outcome`.
    fn report(&self, results: &[TestResult], outcome: &mut Outcome) {
        let [is_regression, is_offset, is_improvement] =
            [Status::Regression, Status::Offset, Status::Improvement]
                .map(|status| attribution::is_reported(results, status, &self.tree));
        for (index, result) in results.iter().enumerate() {
            let change = &result.change;
            let explain = |change| self.with_operators(change, result.series);
            outcome.measurements.push(change.clone());
            if change.measure == Measure::Step {
                outcome.step = Some(change.clone());
                if result.status == Status::Regression {
                    let added = self.unmatched.explain_step(change, results);
                    outcome.regressions.extend(added.into_iter().map(explain));
                }
            }
            let causes = || {
                self.unmatched
                    .explain_layer(result)
                    .into_iter()
                    .map(explain)
            };
            match result.status {
                Status::Regression if is_regression[index] => outcome.regressions.extend(causes()),
                Status::Offset if is_offset[index] => outcome.offset.extend(causes()),
                Status::Improvement if is_improvement[index] && self.may_improve(result.series) => {
                    outcome.improvements.push(change.clone());
                }
                _ if stopping::is_unsettled(result) => outcome.unsettled.push(change.clone()),
                _ => {}
            }
        }
        for changes in [&mut outcome.regressions, &mut outcome.improvements] {
            drop_redundant_mean(changes);
            sort_by_importance(changes);
        }
        sort_by_importance(&mut outcome.offset);
        sort_by_importance(&mut outcome.unsettled);
    }

    /// `change` is that of `series`, or of an added layer that is reported for it.
    fn with_operators(&self, mut change: Change, series: &Series) -> Change {
        change.operators = match self.unmatched.replaced_by(&change.layer) {
            Some(removed) => self.operators.of_added(&change, &removed),
            None => self.operators.of_series(&change, series, &self.tree),
        };
        change
    }

    /// Whether an improvement of this series can be real. The parent of an accepted layer only
    /// seems faster, because it loses the time of what that layer replaced or newly instruments.
    fn may_improve(&self, series: &Series) -> bool {
        let is_leaf = series.row.is_some_and(|row| row > UNOWNED) && !series.has_children;
        self.tree.accepted.is_empty() || (is_leaf && self.initial_outcome.removed.is_empty())
    }
}

/// Removes the mean step time if another time shows the change too.
fn drop_redundant_mean(changes: &mut Vec<Change>) {
    let is_other_time = |change: &Change| {
        !change.budget && !matches!(change.measure, Measure::MeanStep | Measure::Energy)
    };
    if changes.iter().any(is_other_time) {
        changes.retain(|change| change.measure != Measure::MeanStep);
    }
}

/// Puts the largest changes in time first, and the step last, because the layers are its cause.
fn sort_by_importance(changes: &mut [Change]) {
    let rank = |change: &Change| {
        let is_time = !change.budget && change.measure != Measure::Energy;
        let ms = if is_time { change.increase() } else { 0.0 };
        (change.measure == Measure::Step, -ms.abs())
    };
    changes.sort_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap_or(Ordering::Equal));
}
