//! [`MeasuredStep`], the measured time of a step's operators beside their cost. It fits the device's rates,
//! and carries each time over to a step of another size (`scale`), or on another device (`transfer`).

mod launches;
mod pool_faults;
mod scale;
mod transfer;

use super::profile::Profile;
use super::shape::TOKENS;
use super::step_cost::StepCost;
use crate::cost_model::{Cost, Heap, RateFit, Rates};

/// At most this share of an operator's time is taken to be its page faults, whose counts are rough.
const MAX_FAULT_SHARE: f64 = 0.9;

/// The mean times of one group of a [`ScalableStep`](super::ScalableStep).
struct Group {
    row: usize,
    calls: f64,
    /// Forward and backward, without page faults or a GPU's waits for the host.
    seconds: [f64; 2],
    faults_s: [f64; 2],
}

/// The forward or the backward pass of one group.
struct Part<'a> {
    group: usize,
    direction: usize,
    row: usize,
    seconds: f64,
    faults_s: f64,
    cost: &'a Cost,
}

impl Part<'_> {
    /// Whether the graph has kernels for it.
    fn is_tracked(&self) -> bool {
        Rates::default().seconds(self.cost) > 0.0
    }

    /// Its entry in a list that has one for each group.
    fn of<T: Copy + Default>(&self, groups: &[[T; 2]]) -> T {
        groups
            .get(self.group)
            .map_or_else(T::default, |group| group[self.direction])
    }
}

/// A profile's step as it was measured.
pub struct MeasuredStep<'a> {
    groups: Vec<Group>,
    cost: &'a StepCost,
    rows: usize,
    /// The page faults of its process.
    pub heap: Heap,
    /// If a GPU waited for the host: the real time of the launches, divided by their nominal time.
    pub launch_factor: Option<f64>,
    /// The share of its time in which the device ran kernels.
    pub busy_share: f64,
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
                        calls: times.calls / sample.steps,
                        seconds: part(1.0 - share),
                        faults_s: part(share),
                    }
                })
                .collect(),
            None => (profile.rows.iter().enumerate())
                .map(|(row, own)| Group {
                    row,
                    calls: 1.0,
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
            launch_factor: None,
            busy_share: 1.0,
        };
        if cost.total.launches_s > 0.0 {
            step.separate_launches();
        }
        if usual.page_faults.is_some() && profile.samples.main().is_some() {
            step.separate_faults_in_pool();
        }
        step
    }

    /// Adds each operator's time to a fit. The step as a whole has the weight 1.
    pub fn teach(&self, fit: &mut RateFit) {
        let weight = 1.0 / self.parts().map(|part| part.seconds).sum::<f64>();
        for part in self.parts() {
            fit.observe(part.cost, part.seconds, weight);
        }
    }

    /// The share of its time that is no operator's in the graph.
    pub fn untracked_share(&self) -> f64 {
        let untracked = self.parts().filter(|part| !part.is_tracked());
        let all_s: f64 = self.parts().map(|part| part.seconds).sum();
        untracked.map(|part| part.seconds).sum::<f64>() / all_s.max(f64::MIN_POSITIVE)
    }

    /// A damaged predictor file may have a group in no row, which is left out.
    fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        let groups = self.groups.iter().zip(&self.cost.groups).enumerate();
        groups
            .filter(|(_, (group, _))| group.row < self.rows)
            .flat_map(|(index, (group, costs))| {
                [0, 1].map(|direction| Part {
                    group: index,
                    direction,
                    row: group.row,
                    seconds: group.seconds[direction],
                    faults_s: group.faults_s[direction],
                    cost: &costs[direction],
                })
            })
    }

    /// Sums a figure over the parts of each row, forward and backward.
    fn by_row(&self, figure: impl Fn(&Part<'_>) -> f64) -> Vec<[f64; 2]> {
        let mut rows = vec![[0.0; 2]; self.rows];
        for part in self.parts() {
            rows[part.row][part.direction] += figure(&part);
        }
        rows
    }
}
