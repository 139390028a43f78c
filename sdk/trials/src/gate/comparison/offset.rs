//! Excuses small regressions when the whole step is much faster. An optimization often slows a
//! neighbouring layer a little, for example through a colder cache.

use std::collections::HashSet;

use super::significance::{Status, TestResult};
use crate::gate::outcome::{Change, Measure};
use crate::gate::rules::Rules;

/// A layer's regression is small if it is under this fraction of the step.
const SMALL: f64 = 0.05;
/// The saving must be this many times the sum of the regressions.
const MARGIN: f64 = 2.0;

/// Marks small regressions as `Offset` if the step is significantly faster. If it only seems
/// faster, they are `Deferred` until there are more pairs, unless this is the last look.
pub(super) fn excuse_small_regressions(results: &mut [TestResult], rules: &Rules, is_last: bool) {
    let is_step = |result: &&TestResult| result.series.measure == Measure::Step;
    let Some(step) = results.iter().find(is_step) else {
        return;
    };
    let (is_step_significant, step) = (step.is_significantly_lower, step.change.clone());
    let sum_own_times = |status, ms: fn(&Change) -> f64| -> f64 {
        let is_counted = |result: &&TestResult| result.series.is_own && result.status == status;
        let counted = results.iter().filter(is_counted);
        // A marked layer's own time includes those of its inferred layers.
        let metric = |result: &TestResult| (result.series.row, result.series.measure);
        let metrics: HashSet<_> = counted.clone().map(metric).collect();
        let is_apart = |TestResult { series, .. }: &&TestResult| {
            !metrics.contains(&(series.inferred_in, series.measure))
        };
        counted
            .filter(is_apart)
            .map(|result| ms(&result.change))
            .sum()
    };
    let min_saving_ms = |change: &Change| -change.base * change.high.unwrap_or(0.0);
    let needed_ms = MARGIN * sum_own_times(Status::Regression, Change::increase);
    // Layers are corrected for process speed, so they show a saving long before the step does.
    let layers_save_enough = sum_own_times(Status::Improvement, min_saving_ms) > needed_ms;
    let step_saves_enough = -step.increase() > needed_ms;

    let is_certain =
        (step_saves_enough && is_step_significant) || (layers_save_enough && step.change < 0.0);
    let is_likely = layers_save_enough || (step_saves_enough && step.change < -SMALL);
    let status = match (is_certain, is_likely && !is_last) {
        (true, _) => Status::Offset,
        (false, true) => Status::Deferred,
        (false, false) => return,
    };
    for result in results {
        let is_small = result.series.row.is_some() && result.change.increase() < SMALL * step.base;
        let has_own_threshold = result.series.rules(rules).has_own_threshold();
        if result.status == Status::Regression && is_small && !has_own_threshold {
            result.status = status;
        }
    }
}
