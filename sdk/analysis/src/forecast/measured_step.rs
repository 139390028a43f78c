//! [`MeasuredStep`], the measured time of a step's operators beside their cost. It fits the device's rates,
//! and carries each time over to a step of another cost.

use super::profile::Profile;
use super::shape::TOKENS;
use super::step_cost::StepCost;
use crate::cost_model::{Cost, Heap, RateFit, Rates};
use crate::least_squares::add_scaled;

/// At most this share of an operator's time is taken to be its page faults, whose counts are rough.
const MAX_FAULT_SHARE: f64 = 0.9;
/// The faults of candle's pool of threads take at most this many times as long as the training thread's. Any
/// further lag has another cause.
const MAX_POOL_FAULTS: f64 = 2.0;
/// The share of untracked work that grows with the tokens.
const UNTRACKED_GROWTH: f64 = 0.9;

/// The mean times of one group of a [`ScalableStep`](super::ScalableStep).
struct Group {
    row: usize,
    /// Forward and backward, without page faults.
    seconds: [f64; 2],
    faults_s: [f64; 2],
}

/// A profile's step as it was measured.
pub struct MeasuredStep<'a> {
    groups: Vec<Group>,
    cost: &'a StepCost,
    rows: usize,
    /// The page faults of its process.
    pub heap: Heap,
}

impl<'a> MeasuredStep<'a> {
    /// `cost` is that of the profile's step in its own shape, on its own device.
    pub fn new(profile: &Profile, cost: &'a StepCost) -> Self {
        let expected = profile.cpu.as_ref().map(Heap::expected);
        let usual = &profile.latest_run;
        let heap = match (expected, usual.page_faults) {
            (Some(heap), Some(faults)) if cost.peak_bytes > 0.0 => {
                let of_mean_step =
                    Some(usual.sizes[TOKENS] / cost.tokens).filter(|share| share.is_normal());
                let mut mean_step = Cost::default();
                mean_step.add(&cost.total, of_mean_step.unwrap_or(1.0));
                heap.fitted(
                    faults,
                    &mean_step,
                    of_mean_step.unwrap_or(1.0) * cost.peak_bytes,
                )
            }
            (expected, _) => expected
                .filter(|_| cost.peak_bytes > 0.0)
                .unwrap_or_default(),
        };
        let groups = match profile.samples.main() {
            Some(sample) => (sample.operators.iter())
                .map(|times| {
                    let all_s: f64 = times.seconds.iter().sum();
                    let share = (times.page_faults * heap.fault_s / all_s.max(f64::MIN_POSITIVE))
                        .min(MAX_FAULT_SHARE);
                    let part =
                        |share: f64| times.seconds.map(|seconds| share * seconds / sample.steps);
                    Group {
                        row: times.row,
                        seconds: part(1.0 - share),
                        faults_s: part(share),
                    }
                })
                .collect(),
            None => (profile.rows.iter().enumerate())
                .map(|(row, own)| Group {
                    row,
                    seconds: own.seconds(&own.sizes),
                    faults_s: [0.0; 2],
                })
                .collect(),
        };
        let mut step = Self {
            groups,
            cost,
            rows: profile.rows.len(),
            heap,
        };
        if usual.page_faults.is_some() && profile.samples.main().is_some() {
            step.separate_faults_in_pool();
        }
        step
    }

    /// Only the training thread's faults are counted, but the result of a parallel kernel is first written by
    /// candle's pool of threads. Those faults show as the time by which such a kernel lags behind the others.
    fn separate_faults_in_pool(&mut self) {
        let (cost, lags) = (self.cost, self.lags_in_pool());
        let counted_s = self
            .heap
            .step_seconds(cost.total.allocations, cost.peak_bytes);
        let lag_s: f64 = lags.as_flattened().iter().sum();
        let pool_s = lag_s.min(MAX_POOL_FAULTS * counted_s);
        if !pool_s.is_normal() {
            return;
        }
        self.heap.fault_s *= 1.0 + pool_s / counted_s;
        for (group, lags) in self.groups.iter_mut().zip(lags) {
            add_scaled(&mut group.seconds, &lags, -pool_s / lag_s);
            add_scaled(&mut group.faults_s, &lags, pool_s / lag_s);
        }
    }

    /// How much longer each group's parallel kernels took than they would at the speed of the serial ones, as
    /// far as faults in their results could explain that.
    fn lags_in_pool(&self) -> Vec<[f64; 2]> {
        let (nominal, groups) = (Rates::default(), self.groups.iter().zip(&self.cost.groups));
        let (mut measured_s, mut nominal_s) = (0.0, 0.0);
        for (cost, seconds) in groups
            .clone()
            .flat_map(|(group, costs)| costs.iter().zip(group.seconds))
        {
            if !cost.uses_pool() && nominal.seconds(cost) > 0.0 {
                measured_s += seconds;
                nominal_s += nominal.seconds(cost);
            }
        }
        let lag = |cost: &Cost, seconds: f64| match cost.uses_pool() && nominal_s > 0.0 {
            true => (seconds - measured_s / nominal_s * nominal.seconds(cost))
                .max(0.0)
                .min(self.heap.max_parallel_seconds(cost.allocations)),
            false => 0.0,
        };
        groups
            .map(|(group, costs)| [0, 1].map(|at| lag(&costs[at], group.seconds[at])))
            .collect()
    }

    /// Adds each operator's time to a fit. The step as a whole has the weight 1.
    pub fn teach(&self, fit: &mut RateFit) {
        let weight = 1.0
            / self
                .groups
                .iter()
                .flat_map(|group| group.seconds)
                .sum::<f64>();
        for (group, costs) in self.groups.iter().zip(&self.cost.groups) {
            for (cost, seconds) in costs.iter().zip(group.seconds) {
                fit.observe(cost, seconds, weight);
            }
        }
    }

    /// The share of its time that is no operator's in the graph.
    pub fn untracked_share(&self) -> f64 {
        let (mut untracked_s, mut all_s) = (0.0, f64::MIN_POSITIVE);
        for (index, group) in self.groups.iter().enumerate() {
            let seconds: f64 = group.seconds.iter().sum();
            all_s += seconds;
            untracked_s +=
                f64::from(self.nominal_s(index, self.cost, &Rates::default()) == [0.0; 2])
                    * seconds;
        }
        untracked_s / all_s
    }

    fn nominal_s(&self, group: usize, step: &StepCost, rates: &Rates) -> [f64; 2] {
        step.groups.get(group).map_or([0.0; 2], |costs| {
            costs.each_ref().map(|cost| rates.seconds(cost))
        })
    }

    /// The bytes that each row's forward pass allocates in a step of this cost.
    fn row_bytes(&self, step: &StepCost) -> Vec<f64> {
        let mut bytes = vec![0.0; self.rows];
        for (group, [forward, _]) in self.groups.iter().zip(&step.groups) {
            bytes
                .get_mut(group.row)
                .into_iter()
                .for_each(|sum| *sum += forward.allocations.bytes());
        }
        bytes
    }

    /// Each row's forward and backward seconds in a step of the `new` cost on the same device. Each operator's
    /// measured time grows as its modelled time does, so that the model's own errors cancel.
    pub fn scaled(&self, new: &StepCost, rates: &Rates) -> Vec<[f64; 2]> {
        let (old, mut rows) = (self.cost, vec![[0.0; 2]; self.rows]);
        let (old_bytes, new_bytes) = (self.row_bytes(old), self.row_bytes(new));
        let by_tokens = 1.0 + UNTRACKED_GROWTH * (new.tokens / old.tokens - 1.0);
        let heap = self
            .heap
            .for_other_step(old.tokens.min(new.tokens) / old.tokens.max(new.tokens));
        let faults_s = |heap: Heap, step: &StepCost| {
            heap.step_seconds(step.total.allocations, step.peak_bytes)
        };
        let (new_faults_s, own_faults_s) = (
            faults_s(heap, new),
            self.groups
                .iter()
                .flat_map(|group| group.faults_s)
                .sum::<f64>(),
        );
        // Further faults go to the operators that allocate. Fewer are taken from those that had them.
        let more_s = new_faults_s - faults_s(self.heap, old);
        let kept = (1.0 + more_s / own_faults_s.max(f64::MIN_POSITIVE)).clamp(0.0, 1.0);
        for (index, group) in self
            .groups
            .iter()
            .enumerate()
            .filter(|(_, group)| group.row < self.rows)
        {
            let (before, after) = (
                self.nominal_s(index, old, rates),
                self.nominal_s(index, new, rates),
            );
            // Untracked work, such as drawing a mask, grows at least as its layer's tensors do.
            let by_bytes = new_bytes[group.row] / old_bytes[group.row];
            let untracked = if by_tokens > 1.0 && by_bytes.is_finite() {
                by_tokens.max(by_bytes)
            } else {
                by_tokens
            };
            for (direction, seconds) in rows[group.row].iter_mut().enumerate() {
                let growth = if before[direction] > 0.0 {
                    after[direction] / before[direction]
                } else {
                    untracked
                };
                *seconds += growth * group.seconds[direction] + kept * group.faults_s[direction];
                if let Some(costs) = new.groups.get(index).filter(|_| more_s > 0.0) {
                    let part_s = heap.seconds(
                        costs[direction].allocations,
                        new.total.allocations,
                        new.peak_bytes,
                    );
                    *seconds += more_s * part_s / new_faults_s;
                }
            }
        }
        rows
    }

    /// Each row's seconds on another device, from the modelled seconds of each group there. If the times
    /// `on_source` are given, the measured ones are multiplied by the ratio of the two. Untracked work keeps
    /// its share of the step.
    pub fn transferred(
        &self,
        on_target: &[[f64; 2]],
        on_source: Option<&[[f64; 2]]>,
    ) -> Vec<[f64; 2]> {
        let mut rows = vec![[0.0; 2]; self.rows];
        let (mut untracked, mut tracked_s) = (Vec::new(), f64::MIN_POSITIVE);
        for (index, group) in self
            .groups
            .iter()
            .enumerate()
            .filter(|(_, group)| group.row < self.rows)
        {
            for direction in 0..2 {
                let of =
                    |all: &[[f64; 2]]| all.get(index).map_or(0.0, |seconds| seconds[direction]);
                let (measured_s, modelled_s) = (group.seconds[direction], of(on_target));
                if modelled_s == 0.0 {
                    untracked.push((group.row, direction, measured_s));
                    continue;
                }
                tracked_s += measured_s;
                let correction = on_source
                    .map(|all| measured_s / of(all))
                    .filter(|ratio| ratio.is_finite());
                rows[group.row][direction] += correction.unwrap_or(1.0) * modelled_s;
            }
        }
        let ratio = rows.as_flattened().iter().sum::<f64>() / tracked_s;
        for (row, direction, seconds) in untracked {
            rows[row][direction] += ratio * seconds;
        }
        rows
    }
}

#[cfg(test)]
mod tests {
    use candle_meter_record::{Function, Host, Kernel};

    use super::*;
    use crate::cost_model::{CostModel, Cpu};

    /// A serial and a parallel kernel take these multiples of their nominal times. Returns the faults that each and
    /// the whole step gain, in units of the parallel one's nominal time.
    fn faults(factors: [f64; 2]) -> [f64; 3] {
        let elements = 1e6;
        let cpu = Cpu::of_host(&Host {
            os: "linux".into(),
            threads: 4,
            ..Host::default()
        });
        let (heap, model) = (Heap::expected(&cpu), CostModel::Cpu(cpu));
        let costs = [Function::Pow, Function::Binary]
            .map(|function| model.cost(&Kernel::map(function, elements, 4.0)));
        let mut total = Cost::default();
        costs.iter().for_each(|cost| total.add(cost, 1.0));
        let cost = StepCost {
            groups: costs.map(|cost| [cost, Cost::default()]).into(),
            total,
            peak_bytes: 8.0 * elements,
            tokens: 1.0,
        };
        let group = |row: usize| Group {
            row,
            seconds: [factors[row] * Rates::default().seconds(&costs[row]), 0.0],
            faults_s: [0.0; 2],
        };
        let mut step = MeasuredStep {
            groups: vec![group(0), group(1)],
            cost: &cost,
            rows: 2,
            heap,
        };
        step.separate_faults_in_pool();
        let whole_s = |heap: Heap| heap.step_seconds(total.allocations, cost.peak_bytes);
        let [serial, parallel] = [0, 1].map(|row| step.groups[row].faults_s[0]);
        let unit_s = Rates::default().seconds(&costs[1]);
        [serial, parallel, whole_s(step.heap) - whole_s(heap)].map(|seconds| seconds / unit_s)
    }

    #[test]
    fn only_the_lag_of_a_parallel_kernel_counts_as_faults() {
        for (factors, lag) in [([2.0, 2.0], 0.0), ([2.0, 5.0], 3.0), ([5.0, 2.0], 0.0)] {
            let [serial, parallel, of_step] = faults(factors);
            assert!(serial == 0.0 && (parallel - lag).abs() < 1e-9 && (of_step - lag).abs() < 1e-9);
        }
    }

    #[test]
    fn a_lag_that_faults_cannot_explain_stays_with_its_kernel() {
        let [_, parallel, _] = faults([1.0, 1000.0]);
        assert!((3.0..50.0).contains(&parallel), "{parallel}");
    }
}
