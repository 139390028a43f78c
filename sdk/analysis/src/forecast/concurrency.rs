//! Estimates how many steps run at once, when several threads step one meter.

use candle_meter_record::{Interval, Nanos};

/// The estimate is based on about this last share of the run's steps.
const HISTORY_SHARE: f64 = 0.2;
/// Early in a run it is based on the last half of the steps, up to this many.
const MIN_HISTORY_STEPS: f64 = 64.0;

#[derive(Clone, Copy, Default)]
struct Sums {
    /// The sum of the steps' times.
    own_s: f64,
    /// The length of the union of those times.
    union_s: f64,
}

/// Counts steps in whole rounds. When threads finish together, the first step that is recorded adds
/// the whole union and the others add nothing, so a partial round would be misleading.
#[derive(Default)]
pub(super) struct ConcurrencyEstimator {
    steps: f64,
    closed: Sums,
    round: Sums,
    round_steps: f64,
    /// When the round's first step ended. A step that is mostly after that opens the next.
    round_end: Nanos,
    /// An earlier run's estimate, used until the first round has closed.
    pub(super) inherited: Option<f64>,
}

impl ConcurrencyEstimator {
    /// Takes a step that took `own_s`, and advanced the run by `added_s`.
    pub(super) fn add(&mut self, extent: Interval, own_s: f64, added_s: f64) {
        if extent.end_ns - self.round_end > self.round_end - extent.start_ns {
            let round = std::mem::take(&mut self.round);
            let history = (HISTORY_SHARE * self.steps).max(MIN_HISTORY_STEPS.min(self.steps / 2.0));
            let kept = (1.0 - std::mem::take(&mut self.round_steps) / history.max(1.0)).max(0.0);
            self.closed.own_s = kept * self.closed.own_s + round.own_s;
            self.closed.union_s = kept * self.closed.union_s + round.union_s;
            self.round_end = extent.end_ns;
        }
        self.steps += 1.0;
        self.round_steps += 1.0;
        self.round.own_s += own_s;
        self.round.union_s += added_s;
    }

    /// The mean number of steps that are running, while any is. It is 1 for a single thread.
    pub(super) fn mean(&self) -> f64 {
        let of = |sums: Sums| Some(sums.own_s / sums.union_s).filter(|ratio| ratio.is_finite());
        let known = of(self.closed).or(self.inherited).or(of(self.round));
        known.unwrap_or(1.0).max(1.0)
    }
}
