//! The steps since something last changed for good, found by Page's cumulative sums.

use super::shape::{FIXED, Sizes};
use crate::least_squares::add_scaled;

/// A change is at least this large in the log, which is 15%,
const LEAST_CHANGE: f64 = 0.14;
/// and has lasted for both of these.
const LEAST_STEPS: f64 = 10.0;
const LEAST_SECONDS: f64 = 5.0;
/// The sum must also be this many times the noise of one step.
const SIGNIFICANCE: f64 = 5.0;
const MAX_BLOCKS: usize = 16;
/// The weight of each new step in the recent error, and in the noise.
const RECENT_GAIN: f64 = 0.25;
const NOISE_GAIN: f64 = 0.05;

/// The sum of some steps.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub(super) sizes: Sizes,
    pub(super) seconds: f64,
    pub(super) squared_seconds: f64,
}

impl Tally {
    pub(super) fn of(sizes: Sizes, seconds: f64) -> Self {
        Self {
            sizes,
            seconds,
            squared_seconds: seconds * seconds,
        }
    }

    pub(super) fn steps(&self) -> f64 {
        self.sizes[FIXED]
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
pub(super) struct Level {
    /// Stretches of about equal length, which double whenever there are too many.
    blocks: Vec<Tally>,
    block_steps: f64,
    /// The latest steps, while they may be the start of a change.
    held: Tally,
    rise: f64,
    fall: f64,
    /// Of a step's log error.
    pub(super) noise: f64,
    pub(super) recent: f64,
    last_error: f64,
}

impl Level {
    /// Takes a step with its log error against the settled ones. Returns the steps since a change,
    /// if this one confirms it. They are then all that it has.
    pub(super) fn observe(&mut self, step: Tally, error: f64) -> Option<Tally> {
        // Differences from step to step, which a change hardly raises.
        let jump = (error - std::mem::replace(&mut self.last_error, error)).abs();
        let gain = NOISE_GAIN.max(1.0 / (1.0 + self.all().steps()));
        self.noise += gain * (0.886 * jump.min(1.0) - self.noise);
        self.recent += RECENT_GAIN * (error - self.recent);

        // Capped, so that the suspicion ends soon after what caused it.
        let threshold = self.threshold();
        self.rise = (self.rise + error - LEAST_CHANGE).clamp(0.0, 2.0 * threshold);
        self.fall = (self.fall - error - LEAST_CHANGE).clamp(0.0, 2.0 * threshold);
        self.held = self.held.plus(&step);
        let has_lasted = self.held.steps() >= LEAST_STEPS && self.held.seconds >= LEAST_SECONDS;
        let goes_on = (self.rise > threshold && self.recent > LEAST_CHANGE)
            || (self.fall > threshold && -self.recent > LEAST_CHANGE);
        if has_lasted && goes_on {
            let (since, noise) = (self.held, self.noise);
            *self = Self {
                blocks: vec![since],
                block_steps: since.steps(),
                noise,
                ..Self::default()
            };
            return Some(since);
        }
        if !self.is_holding() {
            self.settle();
        }
        None
    }

    /// Forgets all steps, and takes these as settled.
    pub(super) fn restart(&mut self, steps: &[Tally]) {
        *self = Self {
            noise: self.noise,
            ..Self::default()
        };
        for &step in steps {
            self.held = step;
            self.settle();
        }
    }

    pub(super) fn is_holding(&self) -> bool {
        self.rise > 0.0 || self.fall > 0.0
    }

    pub(super) fn suspects_a_change(&self) -> bool {
        self.rise.max(self.fall) > self.threshold()
    }

    pub(super) fn blocks(&self) -> &[Tally] {
        &self.blocks
    }

    pub(super) fn settled(&self) -> Tally {
        self.blocks.iter().fold(Tally::default(), Tally::plus)
    }

    pub(super) fn all(&self) -> Tally {
        self.settled().plus(&self.held)
    }

    fn threshold(&self) -> f64 {
        (SIGNIFICANCE * self.noise).max(2.0 * LEAST_CHANGE)
    }

    fn settle(&mut self) {
        let held = std::mem::take(&mut self.held);
        match self.blocks.last_mut() {
            Some(last) if last.steps() < self.block_steps => *last = last.plus(&held),
            _ => self.blocks.push(held),
        }
        if self.blocks.len() > MAX_BLOCKS {
            self.blocks = self
                .blocks
                .chunks(2)
                .map(|pair| pair.iter().fold(Tally::default(), Tally::plus))
                .collect();
            self.block_steps = 2.0 * self.block_steps.max(1.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_steps_takes_a_few_blocks_of_like_length() {
        let mut level = Level::default();
        for _ in 0..100_000 {
            assert!(level.observe(Tally::of([1.0; 5], 1.0), 0.0).is_none());
        }
        let lengths: Vec<_> = level.blocks().iter().map(Tally::steps).collect();
        assert_eq!(lengths, [vec![8192.0; 12], vec![1696.0]].concat());
    }
}
