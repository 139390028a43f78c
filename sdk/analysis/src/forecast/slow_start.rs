//! Detects a slow start that outlasts the warm-up steps, as when caches fill or kernels are tuned.
//!
//! The change detector would need seconds to confirm its end, and so early in a run the slow steps
//! would dominate the forecast.

use super::change_detector::StepSums;
use super::shape::Sizes;

/// Each slow step takes at least this many times the mean of the steps after the slow ones.
const SLOW_FACTOR: f64 = 1.5;
/// At least this many steps must follow the slow ones.
const MIN_STEPS_AFTER: usize = 2;
/// The slow steps are excluded for good once as many steps have followed them, and at least this
/// many. Until then, the fast steps may turn out to be the exception.
const CONFIRMING_STEPS: usize = 10;
/// A longer slow start is left to the change detector.
const MAX_SLOW_STEPS: usize = 128;

#[derive(Default)]
pub(super) struct SlowStart {
    /// The run's first steps, without those that are excluded for good.
    steps: Vec<StepSums>,
    /// How many of them are provisionally excluded.
    slow: usize,
    seen: usize,
    is_over: bool,
}

impl SlowStart {
    /// Takes a step. If that moves the end of the slow start, returns the steps after it. `cost`
    /// tells how steps of different sizes compare, in any unit.
    pub(super) fn observe(
        &mut self,
        step: StepSums,
        cost: impl Fn(&Sizes) -> f64,
    ) -> Option<Vec<StepSums>> {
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
        if self.seen >= MAX_SLOW_STEPS + MIN_STEPS_AFTER && self.slow == 0 {
            self.end();
        }
        moved
    }

    pub(super) fn end(&mut self) {
        (self.steps, self.is_over) = (Vec::new(), true);
    }

    /// The length of the longest prefix of steps that are all slow.
    fn slow_steps(&self, cost: impl Fn(&Sizes) -> f64) -> usize {
        let mut after = self.steps.iter().fold(StepSums::default(), StepSums::plus);
        let (mut fastest, mut slow) = (f64::INFINITY, 0);
        let max_slow = self.steps.len().saturating_sub(MIN_STEPS_AFTER);
        for (step, count) in self.steps.iter().zip(1..=max_slow.min(MAX_SLOW_STEPS)) {
            fastest = fastest.min(step.seconds / cost(&step.sizes));
            after = after.minus(step);
            if fastest >= SLOW_FACTOR * after.seconds / cost(&after.sizes) {
                slow = count;
            }
        }
        slow
    }
}
