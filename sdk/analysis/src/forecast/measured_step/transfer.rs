//! Gives each row's seconds on another device or in another dtype, from the modelled seconds of each group
//! there. Untracked work keeps its share of the step.

use super::{MeasuredStep, Part};

impl MeasuredStep<'_> {
    /// Takes the modelled times as they are.
    pub fn modelled(&self, on_target: &[[f64; 2]]) -> Vec<[f64; 2]> {
        self.with_untracked(|part| part.of(on_target))
    }

    /// Multiplies each measured time by the ratio of its modelled times, so that the model's errors cancel.
    pub fn transferred(&self, on_target: &[[f64; 2]], on_source: &[[f64; 2]]) -> Vec<[f64; 2]> {
        self.with_untracked(|part| {
            let correction = Some(part.seconds / part.of(on_source));
            correction.filter(|ratio| ratio.is_finite()).unwrap_or(1.0) * part.of(on_target)
        })
    }

    fn with_untracked(&self, tracked_s: impl Fn(&Part<'_>) -> f64) -> Vec<[f64; 2]> {
        let (mut before_s, mut after_s) = (f64::MIN_POSITIVE, 0.0);
        for part in self.parts().filter(Part::is_tracked) {
            before_s += part.seconds;
            after_s += tracked_s(&part);
        }
        self.by_row(|part| match part.is_tracked() {
            true => tracked_s(part),
            false => part.seconds * after_s / before_s,
        })
    }
}
