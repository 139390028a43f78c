//! Estimates the page faults of candle's pool of threads, which no counter gives.

use super::MeasuredStep;
use crate::cost_model::{Cost, Rates};
use crate::least_squares::add_scaled;

/// They take at most this many times as long as the training thread's. Any further lag has another cause.
const MAX_POOL_FAULTS: f64 = 2.0;

impl MeasuredStep<'_> {
    /// Only the training thread's faults are counted, but the result of a parallel kernel is first written by
    /// candle's pool of threads. Those faults show as the time by which such a kernel lags behind the others.
    pub(super) fn separate_faults_in_pool(&mut self) {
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
}

#[cfg(test)]
mod tests {
    use candle_meter_record::{Function, Host, Kernel};

    use super::super::Group;
    use super::*;
    use crate::Dtype;
    use crate::cost_model::{CostModel, Cpu, Heap};
    use crate::forecast::StepCost;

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
            .map(|function| model.cost(&Kernel::map(function, elements, 4.0), Dtype::F32));
        let mut total = Cost::default();
        costs.iter().for_each(|cost| total.add(cost, 1.0));
        let cost = StepCost {
            groups: costs.map(|cost| [cost, Cost::default()]).into(),
            total,
            peak_bytes: 8.0 * elements,
            tokens: 1.0,
        };
        let group = |row: usize| Group {
            calls: 1.0,
            row,
            seconds: [factors[row] * Rates::default().seconds(&costs[row]), 0.0],
            faults_s: [0.0; 2],
        };
        let mut step = MeasuredStep {
            launch_factor: None,
            busy_share: 1.0,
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
