//! Absolute limits. A layer's figure has the layers inside it, and a time is the median step's.

use super::outcome::STEP_PATH;
use super::statistics::quantile;
use super::{Change, Measure, Outcome, Rules};
use crate::trial::{Row, UNOWNED};
use crate::{Error, Trial};

/// Each figure that has a budget, as a change from that budget.
pub(super) fn usage(trial: &Trial, rules: &Rules) -> Result<Vec<Change>, Error> {
    let paths: Vec<_> = trial
        .rows
        .iter()
        .map(|row| &*row.path)
        .chain([STEP_PATH])
        .collect();
    let terms: Vec<_> = paths.iter().map(|path| rules.of(path)).collect();
    let mut changes = Vec::new();
    use Measure::{ActivationBytes, Backward, Energy, Forward, Nodes, Parameters, Step};
    for measure in [
        Step,
        Forward,
        Backward,
        Energy,
        ActivationBytes,
        Nodes,
        Parameters,
    ] {
        if terms.iter().all(|terms| terms.budget(measure).is_none()) {
            continue;
        }
        let count =
            |count: fn(&Row) -> u64| summed(&trial.rows, |index| count(&trial.rows[index]) as f64);
        let figures = match measure {
            ActivationBytes => count(|row| row.activation_bytes),
            Nodes => count(|row| row.nodes),
            Parameters => count(|row| row.parameters),
            Energy => vec![
                trial
                    .joules_per_step
                    .ok_or_else(|| Error::Unmeasured("a step's energy".into()))?;
                paths.len()
            ],
            _ => median_times(trial, measure),
        };
        for ((path, terms), figure) in paths.iter().zip(&terms).zip(figures) {
            changes.extend(terms.budget(measure).map(|budget| Change {
                budget: true,
                ..Change::exact(path, measure, budget, figure)
            }));
        }
    }
    // A pattern may fit rows that lack a figure, but a budget for one such row would pass for ever.
    let is_timed = |change: &&Change| matches!(change.measure, Forward | Backward);
    match changes
        .iter()
        .filter(is_timed)
        .find(|change| change.head == 0.0 && rules.names_exactly(&change.layer))
    {
        Some(idle) => Err(Error::Unmeasured(format!(
            "that direction of {:?}",
            idle.layer
        ))),
        None => Ok(changes),
    }
}

/// Judges the median over the trials that each of `usages` is of.
pub(super) fn judge(usages: &[Vec<Change>], outcome: &mut Outcome) {
    for (index, first) in usages.first().into_iter().flatten().enumerate() {
        let same = usages.iter().filter_map(|usage| {
            usage
                .get(index)
                .filter(|it| (&it.layer, it.measure) == (&first.layer, first.measure))
        });
        let head = quantile(same.map(|it| it.head).collect(), 0.5).unwrap_or(first.head);
        let change = Change {
            budget: true,
            ..Change::exact(&first.layer, first.measure, first.base, head)
        };
        let is_broken = match first.measure {
            Measure::Parameters => head < first.base,
            _ => head > first.base,
        };
        if is_broken {
            outcome.regressions.push(change.clone());
        }
        outcome.measurements.push(change);
    }
}

fn median_times(trial: &Trial, measure: Measure) -> Vec<f64> {
    let of_step = |times: &Vec<[f32; 2]>| {
        summed(&trial.rows, |index| {
            match (times.get(index).copied().unwrap_or_default(), measure) {
                ([forward, backward], Measure::Step) => f64::from(forward + backward),
                // The rows before this one are parts of the step, and neither forward nor backward.
                _ if index < UNOWNED => 0.0,
                ([forward, _], Measure::Forward) => forward.into(),
                ([_, backward], _) => backward.into(),
            }
        })
    };
    let steps: Vec<_> = trial.steps.iter().map(of_step).collect();
    (0..=trial.rows.len())
        .map(|index| quantile(steps.iter().map(|step| step[index]).collect(), 0.5).unwrap_or(0.0))
        .collect()
}

/// Each row's figure with those inside it, and then the sum of them all.
fn summed(rows: &[Row], own: impl Fn(usize) -> f64) -> Vec<f64> {
    let mut sums: Vec<_> = (0..rows.len()).map(own).chain([0.0]).collect();
    for (index, row) in rows.iter().enumerate().rev() {
        sums[row.parent.unwrap_or(rows.len())] += sums[index];
    }
    sums
}
