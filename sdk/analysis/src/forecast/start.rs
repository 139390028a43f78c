//! Finds a slow start that outlasts the warm-up, as filling caches or tuning kernels does.
//!
//! [`Level`](super::level::Level) would take seconds to call its end a change, and in a run that
//! young the slow steps are most of what the forecast goes by.

use super::level::Tally;
use super::shape::Sizes;

/// Each slow step takes at least this many times the mean of the steps after the slow ones,
const SLOWER: f64 = 1.5;
/// of which there are at least so many.
const LEAST_AFTER: usize = 2;
/// The slow steps are left out for good once as many have followed them, and at least these. Until
/// then, the fast steps may prove to be the exception.
const CONFIRMING_STEPS: usize = 10;
/// A longer start is left to the search for changes.
const MAX_SLOW_STEPS: usize = 128;

#[derive(Default)]
pub(super) struct SlowStart {
    /// The run's first steps, less those that are left out for good.
    steps: Vec<Tally>,
    /// How many of them are left out for now.
    slow: usize,
    seen: usize,
    is_over: bool,
}

impl SlowStart {
    /// Takes a step. If that moves the end of the slow start, returns the steps after it. `cost`
    /// tells how steps of different sizes compare, in any unit.
    pub(super) fn observe(
        &mut self,
        step: Tally,
        cost: impl Fn(&Sizes) -> f64,
    ) -> Option<Vec<Tally>> {
        if self.is_over {
            return None;
        }
        self.steps.push(step);
        self.seen += 1;
        let slow = self.slow_steps(cost);
        let after = &self.steps[slow..];
        let moved = (slow != self.slow).then(|| after.to_vec());
        self.slow = slow;
        if after.len() >= slow.max(CONFIRMING_STEPS) {
            self.steps.drain(..std::mem::take(&mut self.slow));
        }
        if self.seen >= MAX_SLOW_STEPS + LEAST_AFTER && self.slow == 0 {
            self.end();
        }
        moved
    }

    pub(super) fn end(&mut self) {
        (self.steps, self.is_over) = (Vec::new(), true);
    }

    /// The most steps from the first on that are all slow.
    fn slow_steps(&self, cost: impl Fn(&Sizes) -> f64) -> usize {
        let mut after = self.steps.iter().fold(Tally::default(), Tally::plus);
        let (mut fastest, mut slow) = (f64::INFINITY, 0);
        let most = self.steps.len().saturating_sub(LEAST_AFTER);
        for (step, count) in self.steps.iter().zip(1..=most.min(MAX_SLOW_STEPS)) {
            fastest = fastest.min(step.seconds / cost(&step.sizes));
            after = after.minus(step);
            if fastest >= SLOWER * after.seconds / cost(&after.sizes) {
                slow = count;
            }
        }
        slow
    }
}
