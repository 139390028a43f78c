//! A change that makes the step faster often costs a neighbour a little, as by a colder cache.

use super::judge::{Judged, Status};
use crate::gate::{Change, Measure, Rules};

/// A layer's rise is small if it is under this part of the step.
const SMALL: f64 = 0.05;
/// Small rises are outweighed by a saving of so many times their sum.
const MARGIN: f64 = 2.0;

/// Lets small rises pass if the step is surely faster. If it only seems so, they wait for more
/// pairs, unless this look `is_last`.
pub(super) fn offset_small_rises(judged: &mut [Judged<'_>], rules: &Rules, is_last: bool) {
    let Some(step) = judged
        .iter()
        .find(|judged| judged.series.measure == Measure::Step)
    else {
        return;
    };
    let (is_step_sure, step) = (step.is_surely_lower, step.change.clone());
    let own_sum = |status, ms: fn(&Change) -> f64| -> f64 {
        let own = judged.iter().filter(|judged| judged.series.is_own);
        own.filter(|judged| judged.status == status)
            .map(|judged| ms(&judged.change))
            .sum()
    };
    let least_saving_ms = |change: &Change| -change.base * change.high.unwrap_or(0.0);
    let in_layers_ms = own_sum(Status::Improvement, least_saving_ms);
    let needed_ms = MARGIN * own_sum(Status::Regression, Change::rise);
    let outweighs = |saving_ms: f64| saving_ms > needed_ms;
    // Layers are compared at equal speed, so they show a saving long before the step does.
    let is_sure =
        (is_step_sure && outweighs(-step.rise())) || (step.change < 0.0 && outweighs(in_layers_ms));
    let seems_so = outweighs(in_layers_ms) || (step.change < -SMALL && outweighs(-step.rise()));
    let status = match (is_sure, seems_so && !is_last) {
        (true, _) => Status::Offset,
        (false, true) => Status::Deferred,
        (false, false) => return,
    };
    for judged in judged {
        let is_small = judged.series.row.is_some() && judged.change.rise() < SMALL * step.base;
        let has_a_rule = rules.of(&judged.series.path).has_its_own_threshold();
        if judged.status == Status::Regression && is_small && !has_a_rule {
            judged.status = status;
        }
    }
}
