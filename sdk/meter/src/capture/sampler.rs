//! Decides which steps of a phase get layer detail, so that detail stays within its share of the
//! time.
//!
//! Steps are divided into groups. One step of each group is detailed, and is weighted by the
//! group's length. Its position in the group is random, so means are unbiased even if the loop is
//! periodic.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use crate::config::Detail;

/// The share of training time that `auto` spends on detail, and on sampling the operators in it. The
/// rest of the promised 0.5% is for step totals, and for what the estimate of a step's cost misses.
const DETAIL_SHARE: f64 = 0.003;
const ID_SAMPLING_SHARE: f64 = 0.001;
/// What any step was measured to cost, with cold caches. On short steps it takes up to half of the share for detail.
const STEP_COST_S: f64 = 4e-6;
/// What waking a thread for one sample of the ids was measured to cost training, in a virtual
/// machine with two cores.
const ID_SAMPLE_COST_S: f64 = 16e-6;
/// This many samples are taken at the highest rate, so that even a short run has figures.
const FREE_ID_SAMPLES: usize = 2000;
/// No extra detailed step is allowed while earlier ones have this much cost still to be paid back.
const MAX_DEBT_S: f64 = 0.05;
/// This many steps after the warm-up are detailed at any cost, so that even a short run has
/// figures.
const FREE_STEPS: u64 = 2;
/// The mean step time is taken over about this many steps, which is longer than most periods of a
/// loop.
const MEAN_STEPS: u64 = 64;
/// A group ends early if steps become this many times as slow as those it was sized for.
const RESIZE_FACTOR: f64 = 4.0;
/// Advancing by the golden ratio spreads the positions more evenly than a new random draw for each
/// group.
const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;
/// A group of at least this length gets a length with none of the [`SMALL_PRIMES`] as a factor, and
/// is repeated. Its detailed steps then cycle through every offset of a short period, which random
/// positions would do only over thousands of groups.
const MIN_REPEATED_LENGTH: f64 = 10.0;
const SMALL_PRIMES: [u64; 4] = [2, 3, 5, 7];
/// In a shorter group, the detailed step is chosen to even out the offsets of these periods, and so
/// of their divisors.
const BALANCED_PERIODS: [usize; 4] = [3, 5, 7, 8];
/// The position changes after this many repeats, to cover any other period.
const MAX_REPEATS: u32 = 24;
/// Repeats also stop when the affordable length differs from the group's by more than this factor.
const LENGTH_TOLERANCE: f64 = 1.4;

pub(super) struct DetailSampler {
    steps: u64,
    group: Group,
    /// The detailed step's position in the last group, from 0 to 1.
    position: f64,
    /// The fraction of a step that rounding has cut from the groups so far.
    remainder: f64,
    /// The weight that short groups have given to each offset of each of the [`BALANCED_PERIODS`].
    offset_weights: [[u64; 8]; 4],
    mean_step_s: f64,
    recent_costs: [Duration; 3],
    debt_s: f64,
    /// The forward time of the last detailed step.
    pub(super) forward_time: Duration,
}

#[derive(Default)]
struct Group {
    end: u64,
    detailed_step: u64,
    weight: u64,
    sized_for_s: f64,
    repeats: u32,
}

impl Default for DetailSampler {
    fn default() -> Self {
        // Not from `fastrand`, whose generator the program may have seeded for its own draws.
        let position = RandomState::new().hash_one(()) as f64 / u64::MAX as f64;
        Self {
            steps: 0,
            group: Group::default(),
            position,
            remainder: 0.0,
            offset_weights: Default::default(),
            mean_step_s: 0.0,
            recent_costs: Default::default(),
            debt_s: 0.0,
            forward_time: Duration::ZERO,
        }
    }
}

impl DetailSampler {
    /// If the next step should be detailed, returns how many steps it represents.
    pub(super) fn next_weight(&mut self, detail: Detail, warmup_steps: u64) -> Option<u64> {
        let is_outdated = self.mean_step_s > RESIZE_FACTOR * self.group.sized_for_s;
        match detail {
            Detail::All => return Some(1),
            Detail::Auto if self.is_free(warmup_steps) => return Some(1),
            Detail::Auto if self.steps >= self.group.end || is_outdated => {
                self.start_affordable_group()
            }
            // The first step shows the model's layers and parameters.
            Detail::Every(length) if self.steps == 0 => {
                self.group.end = length;
                return Some(1);
            }
            Detail::Every(length) if self.steps >= self.group.end => self.start_group(length),
            Detail::Auto | Detail::Every(_) => {}
        }
        (self.steps == self.group.detailed_step).then_some(self.group.weight)
    }

    /// The time between samples of the ids that a detailed step of this `weight` can afford.
    pub(super) fn id_period(&self, detail: Detail, weight: u64, samples_taken: usize) -> Duration {
        if detail != Detail::Auto || samples_taken < FREE_ID_SAMPLES {
            return Duration::ZERO;
        }
        let samples = ID_SAMPLING_SHARE * self.mean_step_s * weight as f64 / ID_SAMPLE_COST_S;
        self.forward_time.div_f64(samples.max(1.0))
    }

    /// Whether an extra step may be detailed. Later steps pay its cost back, so a program that
    /// keeps having slow steps does not get detail after every one.
    pub(super) fn allows_extra(&self) -> bool {
        self.debt_s < MAX_DEBT_S
    }

    pub(super) fn steps(&self) -> u64 {
        self.steps
    }

    /// Counts a finished step, with the cost and the weight of its detail if it had any.
    pub(super) fn add_step(
        &mut self,
        time: Duration,
        detail: Option<(Duration, u64)>,
        warmup_steps: u64,
    ) {
        let time_s = time.as_secs_f64();
        // The mean restarts after the warm-up.
        let earlier = self.steps.checked_sub(warmup_steps).unwrap_or(self.steps);
        self.mean_step_s += (time_s - self.mean_step_s) / (earlier + 1).min(MEAN_STEPS) as f64;
        if let Some((cost, weight)) = detail {
            self.recent_costs.rotate_left(1);
            self.recent_costs[2] = cost;
            if weight == 0 {
                self.debt_s += self.median_cost_s();
            }
        }
        self.debt_s = (self.debt_s - DETAIL_SHARE / 2.0 * time_s).max(0.0);
        self.steps += 1;
    }

    fn start_group(&mut self, length: u64) {
        self.position = (self.position + GOLDEN_RATIO).fract();
        let offset = (self.position * length as f64) as u64;
        self.group = Group {
            end: self.steps.saturating_add(length),
            detailed_step: self.steps.saturating_add(offset),
            weight: length,
            sized_for_s: self.mean_step_s,
            repeats: 1,
        };
    }

    /// Starts a group that is long enough to pay for one detailed step. While there is a debt, half
    /// of the share goes to that.
    fn start_affordable_group(&mut self) {
        let mut share = (DETAIL_SHARE - STEP_COST_S / self.mean_step_s).max(DETAIL_SHARE / 2.0);
        if self.debt_s > 0.0 {
            share /= 2.0;
        }
        let steps = self.median_cost_s() / (share * self.mean_step_s).max(1e-12);
        let group = &mut self.group;
        let ratio = steps / group.weight as f64;
        let still_fits = self.steps == group.end && ratio.max(1.0 / ratio) < LENGTH_TOLERANCE;
        if steps < MIN_REPEATED_LENGTH {
            let steps = steps.max(1.0) + self.remainder;
            self.remainder = steps.fract();
            self.start_group(steps as u64);
            self.balance_group();
        } else if still_fits && group.repeats < MAX_REPEATS && has_no_small_factor(group.weight) {
            group.end += group.weight;
            group.detailed_step += group.weight;
            group.repeats += 1;
        } else {
            let length = (steps as u64..u64::MAX).find(|&length| has_no_small_factor(length));
            self.start_group(length.unwrap_or(u64::MAX));
        }
    }

    /// Takes the step after the chosen one if its offsets have had less weight. A choice of only two
    /// leaves the positions spread for any other period.
    fn balance_group(&mut self) {
        let (chosen, length) = (self.group.detailed_step, self.group.weight);
        let next = self.steps + (chosen + 1 - self.steps) % length;
        let offsets = |step: u64| BALANCED_PERIODS.map(|period| step as usize % period);
        let weight_so_far = |step| -> u64 {
            let periods = self.offset_weights.iter().zip(offsets(step));
            periods.map(|(weights, offset)| weights[offset]).sum()
        };
        if weight_so_far(next) < weight_so_far(chosen) {
            self.group.detailed_step = next;
        }
        let offsets = offsets(self.group.detailed_step);
        for (weights, offset) in self.offset_weights.iter_mut().zip(offsets) {
            weights[offset] += length;
        }
    }

    /// The median, so that a step that was descheduled does not count.
    fn median_cost_s(&self) -> f64 {
        let mut costs = self.recent_costs;
        costs.sort_unstable();
        costs[1].as_secs_f64()
    }

    /// Whether this is one of the first steps, or of the first after the warm-up.
    fn is_free(&self, warmup_steps: u64) -> bool {
        self.steps <= FREE_STEPS || self.steps.wrapping_sub(warmup_steps) < FREE_STEPS
    }
}

fn has_no_small_factor(length: u64) -> bool {
    SMALL_PRIMES
        .iter()
        .all(|&factor| !length.is_multiple_of(factor))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each detailed step with its weight.
    fn detailed_steps(
        detail: Detail,
        step_us: impl Fn(u64) -> u64,
        cost_us: impl Fn(u64) -> u64,
    ) -> Vec<(u64, u64)> {
        let mut sampler = DetailSampler {
            position: 0.3,
            ..DetailSampler::default()
        };
        let run_step = |step: u64| {
            let weight = sampler.next_weight(detail, 3);
            let detail = weight.map(|weight| (Duration::from_micros(cost_us(step)), weight));
            sampler.add_step(Duration::from_micros(step_us(step)), detail, 3);
            Some((step, weight?))
        };
        (0..10_000).filter_map(run_step).collect()
    }

    #[test]
    fn auto_spends_its_share_of_a_fast_run() {
        let detailed = detailed_steps(Detail::Auto, |_| 3000, |_| 360);
        assert_eq!(detailed[..5], [0, 1, 2, 3, 4].map(|step| (step, 1)));
        // Of the 9 µs that each step can afford, it takes 4 itself.
        assert!((135..=150).contains(&detailed.len()), "{}", detailed.len());
    }

    #[test]
    fn auto_details_every_slow_step_even_if_some_are_interrupted() {
        let cost_us = |step| if step % 10 == 0 { 50_000 } else { 250 };
        let detailed = detailed_steps(Detail::Auto, |_| 100_000, cost_us);
        assert_eq!(detailed.len(), 10_000);
    }

    #[test]
    fn auto_soon_follows_steps_that_become_slow() {
        let step_us = |step| if step < 100 { 10 } else { 1_000_000 };
        let detailed = detailed_steps(Detail::Auto, step_us, |_| 400);
        assert!(detailed.len() > 9850, "{}", detailed.len());
    }

    #[test]
    fn auto_samples_ids_within_its_share_once_the_free_samples_are_taken() {
        let sampler = DetailSampler {
            mean_step_s: 0.16,
            forward_time: Duration::from_millis(40),
            ..DetailSampler::default()
        };
        let period_us = |detail, weight, taken| {
            (sampler.id_period(detail, weight, taken).as_secs_f64() * 1e6).round()
        };
        assert_eq!(period_us(Detail::Auto, 4, 5000), 1000.0);
        assert_eq!(period_us(Detail::Auto, 4, 0), 0.0);
        assert_eq!(period_us(Detail::All, 1, 5000), 0.0);
    }

    #[test]
    fn a_fixed_setting_takes_one_step_of_each_group_at_any_cost() {
        let detailed = detailed_steps(Detail::Every(2500), |_| 1, |_| 1000);
        let groups: Vec<_> = detailed.iter().map(|(step, _)| step / 2500).collect();
        assert_eq!((detailed[0], groups), ((0, 1), vec![0, 1, 2, 3]));
        assert_eq!(detailed_steps(Detail::All, |_| 1, |_| 1000).len(), 10_000);
    }

    #[test]
    fn a_few_long_groups_take_each_turn_of_a_period_once() {
        let detailed = detailed_steps(Detail::Auto, |_| 1000, |_| 96);
        for period in 2..=10 {
            let steps = detailed[5..][..period].iter();
            let mut turns: Vec<_> = steps.map(|&(step, _)| step as usize % period).collect();
            turns.sort_unstable();
            assert_eq!(turns, (0..period).collect::<Vec<_>>());
        }
    }

    #[test]
    fn every_offset_of_a_period_has_its_share_of_the_weight() {
        for period in [2, 3, 4, 5, 8] {
            for detail in [Detail::Auto, Detail::Every(period), Detail::Every(8)] {
                let is_long = |step: u64| step % period == period - 1;
                let step_us = |step| if is_long(step) { 9000 } else { 3000 };
                let detailed = detailed_steps(detail, step_us, |_| 100);
                let all: u64 = detailed.iter().map(|(_, weight)| weight).sum();
                for turn in 0..period {
                    let in_turn = detailed.iter().filter(|(step, _)| step % period == turn);
                    let weight: u64 = in_turn.map(|(_, weight)| weight).sum();
                    let share = (weight * period) as f64 / all as f64;
                    assert!((0.9..1.1).contains(&share), "{detail:?} {period}: {share}");
                }
            }
        }
    }
}
