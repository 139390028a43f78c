//! Carries a step's measured times over to a step of another size on the same device.

use super::{MeasuredStep, Part};
use crate::cost_model::{Heap, Rates};
use crate::forecast::StepCost;

/// The share of untracked work that grows with the tokens.
const UNTRACKED_GROWTH: f64 = 0.9;

impl MeasuredStep<'_> {
    /// Each row's forward and backward seconds in a step of the `new` cost. Each operator's measured time
    /// grows as its modelled time does, so that the model's own errors cancel.
    pub fn scaled(&self, new: &StepCost, rates: &Rates) -> Vec<[f64; 2]> {
        let (untracked, faults_s) = (self.untracked_growth(new), self.faults_in(new));
        self.by_row(|part| {
            let growth = match rates.seconds(part.cost) {
                before if before > 0.0 => rates.seconds(&part.of(&new.groups)) / before,
                _ => untracked[part.row],
            };
            growth * part.seconds + faults_s(part)
        })
    }

    /// That of each row. Such work, as in drawing a mask, grows at least as its layer's tensors do.
    fn untracked_growth(&self, new: &StepCost) -> Vec<f64> {
        let by_tokens = 1.0 + UNTRACKED_GROWTH * (new.tokens / self.cost.tokens - 1.0);
        let [before, after] = [self.cost, new]
            .map(|step| self.by_row(|part| part.of(&step.groups).allocations.bytes()));
        let growth = |([before, _], [after, _]): ([f64; 2], [f64; 2])| match after / before {
            by_bytes if by_tokens > 1.0 && by_bytes.is_finite() => by_tokens.max(by_bytes),
            _ => by_tokens,
        };
        before.into_iter().zip(after).map(growth).collect()
    }

    /// The time of each part's page faults in the `new` step. Further faults go to the operators that
    /// allocate. Fewer are taken from those that had them.
    fn faults_in(&self, new: &StepCost) -> impl Fn(&Part<'_>) -> f64 {
        let old = self.cost;
        let heap = self
            .heap
            .for_other_step(old.tokens.min(new.tokens) / old.tokens.max(new.tokens));
        let step_s = |heap: Heap, step: &StepCost| {
            heap.step_seconds(step.total.allocations, step.peak_bytes)
        };
        let new_s = step_s(heap, new);
        let more_s = new_s - step_s(self.heap, old);
        let measured_s: f64 = self.parts().map(|part| part.faults_s).sum();
        move |part| {
            if more_s <= 0.0 {
                return part.faults_s * (1.0 + more_s / measured_s.max(f64::MIN_POSITIVE)).max(0.0);
            }
            let own = part.of(&new.groups).allocations;
            let share = heap.seconds(own, new.total.allocations, new.peak_bytes) / new_s;
            part.faults_s + share * more_s
        }
    }
}
