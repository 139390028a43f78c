//! The stopping rule: whether the results so far allow a pass, and if not, how many more pairs that
//! would take.

use std::cmp::Reverse;

use super::significance::{Status, TestResult};
use crate::gate::outcome::Measure;

/// Some metrics differ by a third between processes, for example because of page faults, and
/// hundreds of pairs would not settle them. From this many pairs on, a pass may leave a few
/// unsettled.
const PAIRS_TO_ALLOW_UNSETTLED: usize = 30;
/// The fraction of the metrics that may then stay unsettled, if none shows a sign of having risen.
const MAX_UNSETTLED: f64 = 0.1;

/// Whether this result needs more pairs before it can pass.
pub(super) fn is_unsettled(result: &TestResult) -> bool {
    matches!(result.status, Status::Unsettled | Status::Deferred) && can_delay_a_pass(result)
}

/// Energy and the mean step time vary too much in a short process to wait for them.
fn can_delay_a_pass(result: &TestResult) -> bool {
    !matches!(result.series.measure, Measure::Energy | Measure::MeanStep)
}

/// About how many more pairs a pass needs, or `None` if nothing unsettled prevents one.
pub(super) fn more_pairs(results: &[TestResult], pairs: usize) -> Option<usize> {
    let is_step = |result: &&TestResult| result.series.measure == Measure::Step;
    let (optional, required): (Vec<_>, Vec<_>) = results
        .iter()
        .filter(|result| is_unsettled(result))
        .partition(|result| !is_step(result) && result.change.low <= Some(0.0));
    let allowed = (MAX_UNSETTLED * results.len() as f64) as usize;
    let are_few = pairs >= PAIRS_TO_ALLOW_UNSETTLED && optional.len() <= allowed;
    if required.is_empty() && (optional.is_empty() || are_few) {
        return None;
    }

    // A metric that was settled by luck may not be in the next run, so all of them count.
    let (step, layers): (Vec<_>, Vec<_>) = results
        .iter()
        .filter(|result| can_delay_a_pass(result))
        .partition(is_step);
    let needed =
        |result: &TestResult| ((result.pairs_factor * pairs as f64).ceil() as usize).max(pairs + 1);
    let mut by_layer: Vec<_> = layers.into_iter().map(needed).collect();
    by_layer.sort_unstable_by_key(|&needed| Reverse(needed));
    let for_all = by_layer.first().copied().unwrap_or(0);
    let for_most = by_layer.get(allowed).copied().unwrap_or(0);
    let for_layers = for_all.min(for_most.max(PAIRS_TO_ALLOW_UNSETTLED));
    let for_required = required.into_iter().chain(step).map(needed);
    let total = for_required.fold(for_layers, usize::max);
    Some(total.saturating_sub(pairs).max(1))
}
