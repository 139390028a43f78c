//! Budgets: absolute limits on the head, which need no base. A layer's value includes its children,
//! and a time is that of the median step.

use super::outcome::Measure::{
    ActivationBytes, Backward, Energy, Forward, Nodes, Parameters, PeakBytes, Step,
};
use super::outcome::{Change, Measure, Outcome, STEP_PATH};
use super::rules::Rules;
use crate::statistics::median;
use crate::trial::{Row, StepTimes, UNOWNED};
use crate::{Error, Trial};

const BUDGETED: [Measure; 8] = [
    Step,
    Forward,
    Backward,
    Energy,
    ActivationBytes,
    PeakBytes,
    Nodes,
    Parameters,
];

/// Each metric of `trial` that has a budget, as a change from that budget.
pub(super) fn usage(trial: &Trial, rules: &Rules) -> Result<Vec<Change>, Error> {
    let mut paths: Vec<_> = trial.rows.iter().map(|row| &*row.path).collect();
    paths.push(STEP_PATH);
    let mut path_rules = rules.for_budgets(&trial.rows);
    path_rules.push(rules.for_step());
    let mut changes = Vec::new();
    for measure in BUDGETED {
        let budgets = path_rules.iter().map(|rules| rules.budget(measure));
        if budgets.clone().all(|budget| budget.is_none()) {
            continue;
        }
        for ((path, budget), value) in paths.iter().zip(budgets).zip(values(trial, measure)?) {
            changes.extend(budget.map(|budget| against_budget(path, measure, budget, value)));
        }
    }
    // A wildcard may match rows that have no such time. But a budget that names one of them exactly
    // is a mistake, because it would always pass.
    for change in &changes {
        let is_untimed = matches!(change.measure, Forward | Backward) && change.head == 0.0;
        if is_untimed && rules.has_exact_rule(&change.layer) {
            let metric = format!("the {} time of {:?}", change.measure, change.layer);
            return Err(Error::Unmeasured(metric));
        }
    }
    Ok(changes)
}

/// Checks each budget against the median over the trials. `usages` has the [`usage`] of each trial.
pub(super) fn check(usages: &[Vec<Change>], outcome: &mut Outcome) {
    for (index, first) in usages.first().into_iter().flatten().enumerate() {
        let values = usages
            .iter()
            .filter_map(|usage| usage.get(index))
            .filter(|change| change.layer == first.layer && change.measure == first.measure)
            .map(|change| change.head);
        let (budget, value) = (first.base, median(values).unwrap_or(first.head));
        let change = against_budget(&first.layer, first.measure, budget, value);
        let is_violated = match first.measure {
            Parameters => value < budget,
            _ => value > budget,
        };
        if is_violated {
            outcome.regressions.push(change.clone());
        }
        outcome.measurements.push(change);
    }
}

fn against_budget(path: &str, measure: Measure, budget: f64, value: f64) -> Change {
    let mut change = Change::exact(path, measure, budget, value);
    change.budget = true;
    change
}

/// The value of each row, followed by that of the whole step.
fn values(trial: &Trial, measure: Measure) -> Result<Vec<f64>, Error> {
    let rows = &trial.rows;
    Ok(match measure {
        ActivationBytes => inclusive_sums(rows, |index| rows[index].activation_bytes as f64),
        Nodes => inclusive_sums(rows, |index| rows[index].nodes as f64),
        Parameters => inclusive_sums(rows, |index| rows[index].parameters as f64),
        Energy => match trial.joules_per_step {
            Some(joules) => vec![joules; rows.len() + 1],
            None => return Err(Error::Unmeasured("the step's energy".into())),
        },
        PeakBytes => match trial.peak_bytes {
            Some(bytes) => vec![bytes as f64; rows.len() + 1],
            None => return Err(Error::Unmeasured("the step's peak memory".into())),
        },
        _ => median_times(trial, measure),
    })
}

fn median_times(trial: &Trial, measure: Measure) -> Vec<f64> {
    let inclusive_times = |step: &StepTimes| {
        inclusive_sums(&trial.rows, |index| {
            let times = step.get(index).copied().unwrap_or_default();
            match measure {
                Step => f64::from(times[0] + times[1]),
                // The data, optimizer and other rows are neither forward nor backward.
                _ if index < UNOWNED => 0.0,
                _ => times[measure.direction()].into(),
            }
        })
    };
    let steps: Vec<_> = trial.steps.iter().map(inclusive_times).collect();
    (0..=trial.rows.len())
        .map(|index| median(steps.iter().map(|step| step[index])).unwrap_or(0.0))
        .collect()
}

/// Each row's own value plus those of its descendants, followed by the sum over all rows.
fn inclusive_sums(rows: &[Row], own: impl Fn(usize) -> f64) -> Vec<f64> {
    let mut sums: Vec<_> = (0..rows.len()).map(own).chain([0.0]).collect();
    for (index, row) in rows.iter().enumerate().rev() {
        sums[row.parent.unwrap_or(rows.len())] += sums[index];
    }
    sums
}
