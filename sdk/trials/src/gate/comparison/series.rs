//! The data that the gate tests. Each metric has a series, to which every trial adds one number.

use std::collections::HashSet;
use std::iter::successors;

use candle_meter_analysis::quantile;

use super::tree::SharedTree;
use crate::Trial;
use crate::gate::matching::{BASE, HEAD};
use crate::gate::outcome::{Measure, STEP_PATH};
use crate::gate::rules::{LayerRules, Rules};
use crate::statistics::mean;
use crate::trial::{DATA, OPTIMIZER, TIME_QUANTILE, UNOWNED};

/// One metric, with its value in every pair.
pub(super) struct Series {
    pub(super) path: String,
    pub(super) measure: Measure,
    /// Its row in the [`SharedTree`], or `None` for the whole step.
    pub(super) row: Option<usize>,
    /// The marked row around it, if its row is inferred.
    pub(super) inferred_in: Option<usize>,
    /// That row's path, or else its own.
    marked_path: String,
    /// Whether it is a time that leaves out the row's children. A marked row's own time does
    /// include the layers inferred in it, because only that sum is measured in both directions.
    pub(super) is_own: bool,
    /// Whether it has children that its own time leaves out.
    pub(super) has_children: bool,
    /// The natural logarithms of `[base, head]`, for each pair.
    pub(super) pairs: Vec<[f64; 2]>,
}

impl Series {
    /// An empty series for each metric of the step and of the rows of `tree`.
    pub(super) fn all(tree: &SharedTree) -> Vec<Self> {
        let links = tree.parents.iter().zip(&tree.inferred_in);
        let left_out = links.filter(|(parent, marked)| parent != marked);
        let parents: HashSet<_> = left_out.filter_map(|(parent, _)| *parent).collect();
        let path = |row: Option<usize>| row.map_or(STEP_PATH, |row| &tree.paths[row]).to_owned();
        let inferred_in = |row: Option<usize>| tree.inferred_in[row?];
        let new = |row: Option<usize>, measure, is_own| Self {
            path: path(row),
            measure,
            row,
            inferred_in: inferred_in(row),
            marked_path: path(inferred_in(row).or(row)),
            is_own,
            has_children: row.is_some_and(|row| parents.contains(&row)),
            pairs: Vec::new(),
        };
        let mut series = vec![
            new(None, Measure::Step, false),
            new(None, Measure::MeanStep, false),
            new(None, Measure::Energy, false),
            new(Some(DATA), Measure::Data, true),
            new(Some(OPTIMIZER), Measure::Optimizer, true),
        ];
        for row in UNOWNED..tree.parents.len() {
            for measure in [Measure::Forward, Measure::Backward] {
                series.push(new(Some(row), measure, true));
                if parents.contains(&row) {
                    series.push(new(Some(row), measure, false));
                }
            }
        }
        series
    }

    pub(super) fn rules<'a>(&self, rules: &'a Rules) -> LayerRules<'a> {
        rules.for_layer(&self.path, &self.marked_path)
    }

    /// Whether its times are apportioned and not measured.
    pub(super) fn is_estimate(&self) -> bool {
        self.inferred_in.is_some() && self.measure == Measure::Forward
    }

    /// Whether it includes the time that goes to this row of `tree`.
    pub(super) fn covers(&self, row: usize, tree: &SharedTree) -> bool {
        match self.row {
            Some(own) if self.is_own => own == row || tree.inferred_in[row] == Some(own),
            Some(own) => successors(Some(row), |&row| tree.parents[row]).any(|row| row == own),
            None => true,
        }
    }

    /// The geometric means of `[base, head]`.
    pub(super) fn geometric_means(&self) -> [f64; 2] {
        [BASE, HEAD].map(|side| mean(self.pairs.iter().map(|pair| pair[side])).exp())
    }

    /// This metric's value in one trial, whose times on the rows of `tree` are `steps`.
    fn value(&self, trial: &Trial, steps: &[TreeTimes], tree: &SharedTree) -> Option<f64> {
        let times = steps.iter().map(|step| match self.row {
            Some(row) if self.is_own => step.own[row][self.measure.direction()],
            Some(row) => step.inclusive[row][self.measure.direction()],
            None => step.total,
        });
        // A step that did not call the layer says nothing about its speed.
        let times: Vec<_> = times.filter(|&ms| ms > 0.0).collect();
        match self.measure {
            // An accepted layer's time can be left out of the step, but its energy cannot.
            Measure::Energy => trial.joules_per_step.filter(|_| tree.accepted.is_empty()),
            Measure::MeanStep => Some(mean(times.into_iter())).filter(|ms| ms.is_normal()),
            _ => quantile(times, TIME_QUANTILE),
        }
    }
}

/// Adds a pair to every series. A series is dropped as soon as one trial has no value for it.
pub(super) fn add_pair(series: &mut Vec<Series>, pair: [&Trial; 2], tree: &SharedTree) {
    let steps = [BASE, HEAD].map(|side| tree_times(pair[side], side, tree));
    series.retain_mut(|series| {
        let values = [BASE, HEAD].map(|side| series.value(pair[side], &steps[side], tree));
        let [Some(base), Some(head)] = values else {
            return false;
        };
        series.pairs.push([base.ln(), head.ln()]);
        true
    });
}

/// One step's `[forward, backward]` milliseconds for each row of the [`SharedTree`].
struct TreeTimes {
    own: Vec<[f64; 2]>,
    inclusive: Vec<[f64; 2]>,
    /// The whole step. It is not the sum of `own`, which has an inferred row in its marked row too.
    total: f64,
}

/// Sums the times of each step of `trial` into the rows of `tree`.
fn tree_times(trial: &Trial, side: usize, tree: &SharedTree) -> Vec<TreeTimes> {
    let targets = trial.rows.iter().map(|row| tree.row_of(side, &row.path));
    let targets: Vec<_> = targets.collect();
    let add = |a: [f64; 2], b: [f64; 2]| [a[0] + b[0], a[1] + b[1]];
    let steps = trial.steps.iter().map(|step| {
        let mut own = vec![[0.0; 2]; tree.parents.len()];
        for (&target, times) in targets.iter().zip(step) {
            if let Some(row) = target {
                own[row] = add(own[row], times.map(f64::from));
            }
        }
        let total = own.as_flattened().iter().sum();
        let mut inclusive = own.clone();
        for (row, &parent) in tree.parents.iter().enumerate().rev() {
            if let Some(parent) = parent {
                inclusive[parent] = add(inclusive[parent], inclusive[row]);
            }
        }
        for (row, &marked) in tree.inferred_in.iter().enumerate() {
            if let Some(marked) = marked {
                own[marked] = add(own[marked], own[row]);
            }
        }
        TreeTimes {
            own,
            inclusive,
            total,
        }
    });
    steps.collect()
}
