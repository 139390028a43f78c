//! Checks the forward times of inferred layers against a measured time.
//!
//! They are estimates, which divide the forward time of a marked layer. If one operator changes,
//! time can move from one estimate to another, and no number of pairs would remove that error.

use std::collections::HashMap;

use super::attribution::EXPLAINED;
use super::significance::{Status, TestResult};
use crate::gate::outcome::Measure;

/// What a marked layer's own forward time shows.
#[derive(Clone, Copy, Default)]
struct Measured {
    rise_ms: f64,
    /// The upper end of the rise's confidence interval.
    max_rise_ms: f64,
    is_higher: bool,
    is_lower: bool,
}

impl Measured {
    fn of(result: &TestResult) -> Self {
        let change = &result.change;
        Self {
            rise_ms: change.increase(),
            max_rise_ms: change.base * change.high.unwrap_or(change.change),
            is_higher: result.is_significantly_higher,
            is_lower: result.is_significantly_lower,
        }
    }
}

/// Lets an estimate count as changed only if its marked layer's own forward time shows the change
/// too. An estimate delays a pass only while that is still open.
pub(super) fn require_measured_support(results: &mut [TestResult]) {
    let is_measured = |TestResult { series, .. }: &&TestResult| {
        series.measure == Measure::Forward && series.is_own && !series.is_estimate()
    };
    let by_row: HashMap<_, _> = (results.iter().filter(is_measured))
        .map(|result| (result.series.row, Measured::of(result)))
        .collect();

    for result in (results.iter_mut()).filter(|result| result.series.is_estimate()) {
        let marked = by_row.get(&result.series.inferred_in);
        let marked = marked.copied().unwrap_or_default();
        let needed_ms = EXPLAINED * result.change.increase();
        result.status = match result.status {
            Status::Regression if marked.is_higher && marked.rise_ms >= needed_ms => {
                Status::Regression
            }
            Status::Regression if marked.max_rise_ms >= needed_ms => Status::Unsettled,
            Status::Improvement if marked.is_lower && marked.rise_ms <= needed_ms => {
                Status::Improvement
            }
            Status::Tolerated => Status::Tolerated,
            _ => Status::Unchanged,
        };
        let margin_ms = marked.max_rise_ms - marked.rise_ms;
        result.pairs_factor = match result.status {
            Status::Unsettled => (margin_ms / needed_ms).powi(2).max(2.0),
            _ => 1.0,
        };
    }
}
