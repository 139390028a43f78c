//! Detects a lasting change in a series of steps, with Page's cumulative sum (CUSUM) test, and
//! keeps the sums of the steps since the last change.

use super::shape::{CONSTANT, Sizes};
use crate::least_squares::add_scaled;

/// The smallest change that is detected, in the log. It is 15%.
const MIN_CHANGE: f64 = 0.14;
/// A change must last for both this many steps and this many seconds.
const MIN_STEPS: f64 = 10.0;
const MIN_SECONDS: f64 = 5.0;
/// The cumulative sum must also exceed this many times the noise of one step.
const SIGNIFICANCE: f64 = 5.0;
const MAX_BLOCKS: usize = 16;
/// The weight of each new step in the recent error, and in the noise.
const RECENT_GAIN: f64 = 0.25;
const NOISE_GAIN: f64 = 0.05;

/// The summed sizes and times of some steps.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StepSums {
    pub(super) sizes: Sizes,
    pub(super) seconds: f64,
    pub(super) squared_seconds: f64,
}

impl StepSums {
    pub(super) fn of(sizes: Sizes, seconds: f64) -> Self {
        Self {
            sizes,
            seconds,
            squared_seconds: seconds * seconds,
        }
    }

    pub(super) fn steps(&self) -> f64 {
        self.sizes[CONSTANT]
    }

    pub(super) fn plus(mut self, other: &Self) -> Self {
        add_scaled(&mut self.sizes, &other.sizes, 1.0);
        self.seconds += other.seconds;
        self.squared_seconds += other.squared_seconds;
        self
    }

    pub(super) fn minus(mut self, other: &Self) -> Self {
        add_scaled(&mut self.sizes, &other.sizes, -1.0);
        self.seconds -= other.seconds;
        self.squared_seconds -= other.squared_seconds;
        self
    }
}

#[derive(Default)]
pub(super) struct ChangeDetector {
    /// The settled steps, in blocks of about equal length. The length doubles whenever there are
    /// too many blocks.
    blocks: Vec<StepSums>,
    block_steps: f64,
    /// The latest steps, while they may be the start of a change.
    pending: StepSums,
    /// The cumulative sum that detects a rise.
    rise: f64,
    /// The cumulative sum that detects a fall.
    fall: f64,
    /// The standard deviation of a step's log error.
    pub(super) noise: f64,
    /// The moving average of the log error.
    pub(super) recent: f64,
    last_error: f64,
}

impl ChangeDetector {
    /// Takes a step and its log error relative to the settled steps. If it confirms a change,
    /// returns the steps since that change, and forgets all earlier ones.
    pub(super) fn observe(&mut self, step: StepSums, error: f64) -> Option<StepSums> {
        // Estimate the noise from step-to-step differences, which a lasting change hardly affects.
        let jump = (error - std::mem::replace(&mut self.last_error, error)).abs();
        let gain = NOISE_GAIN.max(1.0 / (1.0 + self.all().steps()));
        self.noise += gain * (0.886 * jump.min(1.0) - self.noise);
        self.recent += RECENT_GAIN * (error - self.recent);

        // The sums are capped, so that they return to zero soon after a short disturbance.
        let threshold = self.threshold();
        self.rise = (self.rise + error - MIN_CHANGE).clamp(0.0, 2.0 * threshold);
        self.fall = (self.fall - error - MIN_CHANGE).clamp(0.0, 2.0 * threshold);
        self.pending = self.pending.plus(&step);
        let has_lasted = self.pending.steps() >= MIN_STEPS && self.pending.seconds >= MIN_SECONDS;
        let is_ongoing = (self.rise > threshold && self.recent > MIN_CHANGE)
            || (self.fall > threshold && -self.recent > MIN_CHANGE);
        if has_lasted && is_ongoing {
            let (since, noise) = (self.pending, self.noise);
            *self = Self {
                blocks: vec![since],
                block_steps: since.steps(),
                noise,
                ..Self::default()
            };
            return Some(since);
        }
        if !self.has_pending() {
            self.settle();
        }
        None
    }

    /// Forgets all steps, and takes these as settled.
    pub(super) fn restart(&mut self, steps: &[StepSums]) {
        *self = Self {
            noise: self.noise,
            ..Self::default()
        };
        for &step in steps {
            self.pending = step;
            self.settle();
        }
    }

    pub(super) fn has_pending(&self) -> bool {
        self.rise > 0.0 || self.fall > 0.0
    }

    pub(super) fn is_change_likely(&self) -> bool {
        self.rise.max(self.fall) > self.threshold()
    }

    pub(super) fn blocks(&self) -> &[StepSums] {
        &self.blocks
    }

    pub(super) fn settled(&self) -> StepSums {
        self.blocks.iter().fold(StepSums::default(), StepSums::plus)
    }

    pub(super) fn all(&self) -> StepSums {
        self.settled().plus(&self.pending)
    }

    fn threshold(&self) -> f64 {
        (SIGNIFICANCE * self.noise).max(2.0 * MIN_CHANGE)
    }

    fn settle(&mut self) {
        let pending = std::mem::take(&mut self.pending);
        match self.blocks.last_mut() {
            Some(last) if last.steps() < self.block_steps => *last = last.plus(&pending),
            _ => self.blocks.push(pending),
        }
        if self.blocks.len() > MAX_BLOCKS {
            let sum = |pair: &[StepSums]| pair.iter().fold(StepSums::default(), StepSums::plus);
            self.blocks = self.blocks.chunks(2).map(sum).collect();
            self.block_steps = 2.0 * self.block_steps.max(1.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_steps_takes_a_few_blocks_of_like_length() {
        let mut detector = ChangeDetector::default();
        for _ in 0..100_000 {
            assert!(detector.observe(StepSums::of([1.0; 5], 1.0), 0.0).is_none());
        }
        let lengths: Vec<_> = detector.blocks().iter().map(StepSums::steps).collect();
        assert_eq!(lengths, [vec![8192.0; 12], vec![1696.0]].concat());
    }
}
