//! Decides which steps of a phase get layer detail.
//!
//! Steps are taken in blocks, and one step of each block is detailed and stands for all of it. Its
//! place in the block is random, so means are unbiased whatever rhythm the loop has.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use crate::Detail;

/// The share of training time that `auto` spends on detail. The rest of the promised 0.5% is for step
/// totals, and for what the estimate of a step's cost misses.
const SHARE: f64 = 0.0035;
/// Detail out of turn stops while this much of its cost is unpaid.
const MAX_DEBT_S: f64 = 0.05;
/// Steps after the warm-up that are detailed at any cost, so that even a short run has figures.
const FREE_STEPS: u64 = 2;
/// The mean step time is over about this many steps, which is longer than most rhythms.
const MEAN_STEPS: u64 = 64;
/// A block ends early if steps become this many times as slow as those it was sized for.
const SLOWER: f64 = 4.0;
/// Moving on by the golden ratio spreads the places more evenly than a new draw for each block.
const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;
/// From this length on, a block has none of these factors and is repeated. Its detailed steps then take
/// each turn of a usual period in order, which chance would do only over thousands of them.
const LEAST_REPEATED: f64 = 10.0;
const USUAL_FACTORS: [u64; 4] = [2, 3, 5, 7];
/// The place moves on after so many blocks, for the sake of any other period,
const REPEATS: u32 = 24;
/// or when the length that can be afforded is off by more than this factor.
const LENGTH_TOLERANCE: f64 = 1.4;

pub(super) struct Budget {
    steps: u64,
    block: Block,
    /// The detailed step's place in the last block, from 0 to 1.
    place: f64,
    /// The part of a step by which the blocks so far were too short.
    shortfall: f64,
    mean_step_s: f64,
    recent_costs: [Duration; 3],
    debt_s: f64,
}

#[derive(Default)]
struct Block {
    end: u64,
    detailed_step: u64,
    weight: u64,
    sized_for_s: f64,
    repeats: u32,
}

impl Default for Budget {
    fn default() -> Self {
        // Not from `fastrand`, whose generator the program may have seeded for its own draws.
        let place = RandomState::new().hash_one(()) as f64 / u64::MAX as f64;
        Self {
            steps: 0,
            block: Block::default(),
            place,
            shortfall: 0.0,
            mean_step_s: 0.0,
            recent_costs: Default::default(),
            debt_s: 0.0,
        }
    }
}

impl Budget {
    /// How many steps the next one stands for, if it is to be detailed.
    pub(super) fn next_weight(&mut self, detail: Detail, warmup_steps: u64) -> Option<u64> {
        let is_outdated = self.mean_step_s > SLOWER * self.block.sized_for_s;
        match detail {
            Detail::All => return Some(1),
            Detail::Auto if self.is_free(warmup_steps) => return Some(1),
            Detail::Auto if self.steps >= self.block.end || is_outdated => {
                self.start_affordable_block()
            }
            // The first step shows the model's layers and parameters.
            Detail::Every(length) if self.steps == 0 => {
                self.block.end = length;
                return Some(1);
            }
            Detail::Every(length) if self.steps >= self.block.end => self.start_block(length),
            Detail::Auto | Detail::Every(_) => {}
        }
        (self.steps == self.block.detailed_step).then_some(self.block.weight)
    }

    /// Whether a step may have detail out of turn. Later steps pay it back, and a program whose
    /// slow steps never stop does not get detail on all that follow them.
    pub(super) fn allows_extra(&self) -> bool {
        self.debt_s < MAX_DEBT_S
    }

    pub(super) fn steps(&self) -> u64 {
        self.steps
    }

    /// Books a finished step, with the cost and the weight of its detail if it had any.
    pub(super) fn settle(
        &mut self,
        time: Duration,
        detail: Option<(Duration, u64)>,
        warmup_steps: u64,
    ) {
        let time_s = time.as_secs_f64();
        // It starts afresh after the warm-up.
        let earlier = self.steps.checked_sub(warmup_steps).unwrap_or(self.steps);
        self.mean_step_s += (time_s - self.mean_step_s) / (earlier + 1).min(MEAN_STEPS) as f64;
        if let Some((cost, weight)) = detail {
            self.recent_costs.rotate_left(1);
            self.recent_costs[2] = cost;
            if weight == 0 {
                self.debt_s += self.usual_cost_s();
            }
        }
        self.debt_s = (self.debt_s - SHARE / 2.0 * time_s).max(0.0);
        self.steps += 1;
    }

    fn start_block(&mut self, length: u64) {
        self.place = (self.place + GOLDEN_RATIO).fract();
        let offset = (self.place * length as f64) as u64;
        self.block = Block {
            end: self.steps.saturating_add(length),
            detailed_step: self.steps.saturating_add(offset),
            weight: length,
            sized_for_s: self.mean_step_s,
            repeats: 1,
        };
    }

    /// So many steps pay for the detail of one. Half of the share goes to any debt.
    fn start_affordable_block(&mut self) {
        let share = if self.debt_s > 0.0 {
            SHARE / 2.0
        } else {
            SHARE
        };
        let steps = self.usual_cost_s() / (share * self.mean_step_s).max(1e-12);
        let block = &mut self.block;
        let ratio = steps / block.weight as f64;
        let still_fits = self.steps == block.end && ratio.max(1.0 / ratio) < LENGTH_TOLERANCE;
        if steps < LEAST_REPEATED {
            let steps = steps.max(1.0) + self.shortfall;
            self.shortfall = steps.fract();
            self.start_block(steps as u64);
        } else if still_fits && block.repeats < REPEATS && has_no_usual_factor(block.weight) {
            block.end += block.weight;
            block.detailed_step += block.weight;
            block.repeats += 1;
        } else {
            let length = (steps as u64..u64::MAX).find(|&length| has_no_usual_factor(length));
            self.start_block(length.unwrap_or(u64::MAX));
        }
    }

    /// The median, as a step that was descheduled did not cost more than the others.
    fn usual_cost_s(&self) -> f64 {
        let mut costs = self.recent_costs;
        costs.sort_unstable();
        costs[1].as_secs_f64()
    }

    /// The first steps, and the first after the warm-up.
    fn is_free(&self, warmup_steps: u64) -> bool {
        self.steps <= FREE_STEPS || self.steps.wrapping_sub(warmup_steps) < FREE_STEPS
    }
}

fn has_no_usual_factor(length: u64) -> bool {
    USUAL_FACTORS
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
        let mut budget = Budget {
            place: 0.3,
            ..Budget::default()
        };
        let run_step = |step: u64| {
            let weight = budget.next_weight(detail, 3);
            let detail = weight.map(|weight| (Duration::from_micros(cost_us(step)), weight));
            budget.settle(Duration::from_micros(step_us(step)), detail, 3);
            Some((step, weight?))
        };
        (0..10_000).filter_map(run_step).collect()
    }

    #[test]
    fn auto_spends_its_share_of_a_fast_run() {
        let detailed = detailed_steps(Detail::Auto, |_| 3000, |_| 420);
        assert_eq!(detailed[..5], [0, 1, 2, 3, 4].map(|step| (step, 1)));
        assert!((240..=260).contains(&detailed.len()), "{}", detailed.len());
    }

    #[test]
    fn auto_details_every_slow_step_even_if_some_are_interrupted() {
        let cost_us = |step| if step % 10 == 0 { 50_000 } else { 300 };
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
    fn a_fixed_setting_takes_one_step_of_each_block_at_any_cost() {
        let detailed = detailed_steps(Detail::Every(2500), |_| 1, |_| 1000);
        let blocks: Vec<_> = detailed.iter().map(|(step, _)| step / 2500).collect();
        assert_eq!((detailed[0], blocks), ((0, 1), vec![0, 1, 2, 3]));
        assert_eq!(detailed_steps(Detail::All, |_| 1, |_| 1000).len(), 10_000);
    }

    #[test]
    fn a_few_long_blocks_take_each_turn_of_a_period_once() {
        let detailed = detailed_steps(Detail::Auto, |_| 1000, |_| 112);
        for period in 2..=10 {
            let steps = detailed[5..][..period].iter();
            let mut turns: Vec<_> = steps.map(|&(step, _)| step as usize % period).collect();
            turns.sort_unstable();
            assert_eq!(turns, (0..period).collect::<Vec<_>>());
        }
    }

    #[test]
    fn every_turn_of_a_rhythm_has_its_share_of_the_weight() {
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
