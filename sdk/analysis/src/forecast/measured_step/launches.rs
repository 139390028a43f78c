//! Takes a GPU's waits for the host out of a step's measured times.

use super::{MeasuredStep, Part};
use crate::cost_model::{Cost, Overlap, Rates, outlasts_launches};
use crate::forecast::StepCost;

/// No launch takes so many times its nominal time.
const SLOWEST_HOST: f64 = 10.0;

impl MeasuredStep<'_> {
    /// Leaves only the kernels' times, and notes the host's speed if the step shows it.
    pub(super) fn separate_launches(&mut self) {
        let sum = |figure: &dyn Fn(&Part<'_>) -> f64| self.parts().map(|part| figure(&part)).sum();
        let launches_s: f64 = sum(&|part| self.launches_of(part));
        // Time that the model cannot explain may be a frozen model's kernels, or a custom operation's. But if the GPU
        // has time to spare even with it, it is mostly waiting.
        let is_busy = outlasts_launches(sum(&|part| part.kernels_s(true)), launches_s);
        let kernels_s = |part: &Part<'_>| part.kernels_s(is_busy);
        let [host_s, gpu_s] =
            Overlap::split(sum(&|part| part.seconds), [launches_s, sum(&kernels_s)]);
        let parts = self
            .parts()
            .map(|part| (part.group, part.direction, kernels_s(&part)));
        for (group, direction, seconds) in parts.collect::<Vec<_>>() {
            self.groups[group].seconds[direction] = seconds;
        }
        self.busy_share = gpu_s / Overlap::total(host_s, gpu_s);
        self.launch_factor = (host_s > gpu_s).then(|| host_s / launches_s);
    }

    /// Work outside the graph is taken to launch a kernel for each tensor that it makes, in the forward pass.
    fn launches_of(&self, part: &Part<'_>) -> f64 {
        match (part.is_tracked(), part.direction) {
            (false, 0) => Cost::of_launches(self.groups[part.group].calls).launches_s,
            _ => part.cost.launches_s,
        }
    }

    /// The nominal seconds of each row's launches in a step of this `cost`, forward and backward.
    pub fn launches_s(&self, cost: &StepCost) -> Vec<[f64; 2]> {
        self.by_row(|part| part.of(&cost.groups).launches_s)
    }
}

impl Part<'_> {
    /// The measured time of short kernels may be that of their launches, so the modelled time stands in for it.
    fn kernels_s(&self, with_unexplained: bool) -> f64 {
        let (modelled_s, launches_s) = (Rates::default().seconds(self.cost), self.cost.launches_s);
        let is_unexplained = self.seconds > SLOWEST_HOST * launches_s;
        match outlasts_launches(modelled_s, launches_s) || (with_unexplained && is_unexplained) {
            true => self.seconds,
            false => modelled_s,
        }
    }
}
