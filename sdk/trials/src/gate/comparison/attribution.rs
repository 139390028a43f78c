//! Attributes a change to the deepest layer that explains it. Without this, a slower layer would be
//! reported together with all its ancestors.

use std::cmp::Reverse;
use std::iter::successors;

use super::significance::{Status, TestResult};
use super::tree::SharedTree;

/// A layer is not reported if the layers inside it explain this fraction of its change.
pub(super) const EXPLAINED: f64 = 0.5;

/// For each result with this `status`, whether its change is more than the layers inside explain.
pub(super) fn is_reported(results: &[TestResult], status: Status, tree: &SharedTree) -> Vec<bool> {
    // A slower child explains a slower parent, even if the child itself is excused.
    let explains = |other| {
        let is_excused = matches!(other, Status::Tolerated | Status::Offset | Status::Deferred);
        other == status || (is_excused && status == Status::Regression)
    };
    // Children come before their parents, and a layer's own time before its inclusive time.
    let mut ordered: Vec<_> = results.iter().enumerate().collect();
    ordered.retain(|(_, result)| explains(result.status));
    ordered.sort_by_key(|(_, result)| Reverse((result.series.row, result.series.is_own)));

    let mut explained_ms = vec![[0.0; 2]; tree.parents.len()];
    // The part of that which a marked row's own time includes.
    let mut inferred_ms = explained_ms.clone();
    let mut is_reported = vec![true; results.len()];
    for (index, TestResult { series, change, .. }) in ordered {
        let Some(row) = series.row else { continue };
        let (direction, ms) = (series.measure.direction(), change.increase().abs());
        let inside_ms = match series.is_own {
            true => inferred_ms[row][direction],
            false => explained_ms[row][direction],
        };
        is_reported[index] = inside_ms < EXPLAINED * ms;
        if is_reported[index] {
            for ancestor in successors(Some(row), |&row| tree.parents[row]) {
                explained_ms[ancestor][direction] += ms - inside_ms;
            }
            if let Some(marked) = series.inferred_in {
                inferred_ms[marked][direction] += ms - inside_ms;
            }
        }
    }
    is_reported
}
