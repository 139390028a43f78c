//! Decides which steps of a phase get layer detail.

use std::time::Duration;

use crate::Detail;

/// The share of training time that `auto` spends on detail. The rest of the promised 0.5% is for step
/// totals, and for what the estimate of a step's cost misses.
const SHARE: f64 = 0.004;
/// Unspent time is saved up to this much, which rides out a few slow measurements.
const MAX_SAVINGS_S: f64 = 0.005;
/// Detail out of turn stops when this much has been overspent.
const MAX_DEBT_S: f64 = 0.05;
/// Steps after the warm-up that are detailed at any cost, so that even a short run has figures.
const FREE_STEPS: u64 = 2;

#[derive(Default)]
pub(super) struct Budget {
    steps: u64,
    savings_s: f64,
    recent_costs: [Duration; 3],
}

impl Budget {
    pub(super) fn allows(&self, detail: Detail, warmup_steps: u64) -> bool {
        match detail {
            Detail::All => true,
            Detail::Every(n) => self.steps.is_multiple_of(n),
            Detail::Auto => self.is_free(warmup_steps) || self.savings_s >= 0.0,
        }
    }

    /// Whether a step may have detail out of turn. Later steps pay it back, and a program whose
    /// slow steps never stop does not get detail on all that follow them.
    pub(super) fn allows_extra(&self) -> bool {
        self.savings_s > -MAX_DEBT_S
    }

    pub(super) fn steps(&self) -> u64 {
        self.steps
    }

    /// Books a finished step, and what its detail cost if it had any.
    pub(super) fn settle(&mut self, time: Duration, cost: Option<Duration>, warmup_steps: u64) {
        self.savings_s += SHARE * time.as_secs_f64();
        if let Some(cost) = cost {
            self.recent_costs.rotate_left(1);
            self.recent_costs[2] = cost;
            if !self.is_free(warmup_steps) {
                // The median, as a step that was descheduled did not cost more than the others.
                let mut costs = self.recent_costs;
                costs.sort_unstable();
                self.savings_s -= costs[1].as_secs_f64();
            }
        }
        self.savings_s = self.savings_s.min(MAX_SAVINGS_S);
        self.steps += 1;
    }

    /// The first steps, and the first after the warm-up.
    fn is_free(&self, warmup_steps: u64) -> bool {
        self.steps <= FREE_STEPS || self.steps.wrapping_sub(warmup_steps) < FREE_STEPS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detailed_steps(detail: Detail, step_us: u64, cost_us: impl Fn(u64) -> u64) -> Vec<u64> {
        let mut budget = Budget::default();
        let run_step = |&step: &u64| {
            let detailed = budget.allows(detail, 3);
            let cost = detailed.then(|| Duration::from_micros(cost_us(step)));
            budget.settle(Duration::from_micros(step_us), cost, 3);
            detailed
        };
        (0..10_000).filter(run_step).collect()
    }

    #[test]
    fn auto_spends_its_share_of_a_fast_run() {
        let detailed = detailed_steps(Detail::Auto, 3000, |_| 420);
        assert_eq!(detailed[..5], [0, 1, 2, 3, 4]);
        assert!((286..=296).contains(&detailed.len()), "{}", detailed.len());
    }

    #[test]
    fn auto_details_every_slow_step_even_if_some_are_interrupted() {
        let cost_us = |step| if step % 10 == 0 { 50_000 } else { 300 };
        assert_eq!(detailed_steps(Detail::Auto, 100_000, cost_us).len(), 10_000);
    }

    #[test]
    fn a_fixed_setting_ignores_the_cost() {
        assert_eq!(
            detailed_steps(Detail::Every(4000), 1, |_| 1000),
            [0, 4000, 8000]
        );
        assert_eq!(detailed_steps(Detail::All, 1, |_| 1000).len(), 10_000);
    }
}
