//! How many steps run at once, when several threads step one meter.

use candle_meter_record::{Interval, Nanos};

/// The estimate follows about this last part of the run's steps,
const MEMORY: f64 = 0.2;
/// or in a young run the last half, up to so many.
const LEAST_MEMORY_STEPS: f64 = 64.0;

#[derive(Clone, Copy, Default)]
struct Sums {
    /// The sum of the steps' times,
    own_s: f64,
    /// and their union.
    union_s: f64,
}

/// Steps count in whole rounds. Of threads that end together, the first to be recorded brings all
/// of the union and the others none, so a part of a round would mislead.
#[derive(Default)]
pub(super) struct Overlap {
    steps: f64,
    closed: Sums,
    round: Sums,
    round_steps: f64,
    /// When the round's first step ended. A step that is mostly after that opens the next.
    round_end: Nanos,
    /// An earlier run's, until a round has closed.
    pub(super) inherited: Option<f64>,
}

impl Overlap {
    /// Takes a step that took `own_s`, and moved the run on by `added_s`.
    pub(super) fn add(&mut self, extent: Interval, own_s: f64, added_s: f64) {
        if extent.end_ns - self.round_end > self.round_end - extent.start_ns {
            let round = std::mem::take(&mut self.round);
            let memory = (MEMORY * self.steps).max(LEAST_MEMORY_STEPS.min(self.steps / 2.0));
            let kept = (1.0 - std::mem::take(&mut self.round_steps) / memory.max(1.0)).max(0.0);
            self.closed.own_s = kept * self.closed.own_s + round.own_s;
            self.closed.union_s = kept * self.closed.union_s + round.union_s;
            self.round_end = extent.end_ns;
        }
        self.steps += 1.0;
        self.round_steps += 1.0;
        self.round.own_s += own_s;
        self.round.union_s += added_s;
    }

    /// The mean number of steps under way while any is. It is 1 for one thread.
    pub(super) fn concurrency(&self) -> f64 {
        let of = |sums: Sums| Some(sums.own_s / sums.union_s).filter(|ratio| ratio.is_finite());
        let known = of(self.closed).or(self.inherited).or(of(self.round));
        known.unwrap_or(1.0).max(1.0)
    }
}
