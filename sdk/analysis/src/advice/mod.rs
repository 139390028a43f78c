//! Works out what would make a run's step faster, and by how much.
//!
//! A rule's saving is the measured time of what the change removes, less an estimate of what it adds.
//! Every rule has a case in the benchmark `advice`, and the code that it prints is in `recipes/`, from
//! where the tests and that benchmark compile it.

mod allocator;
mod build;
mod evidence;
mod gpu;
mod optimizer;
mod patterns;
mod rules;
mod threads;
mod timed_graph;

use candle_meter_record::sort;

pub use self::allocator::allocator_variables;
pub(crate) use self::evidence::Evidence;
use crate::Advice;

/// A smaller saving is lost in the noise of a benchmark, and is not worth a change.
const MIN_SAVING_PERCENT: f64 = 3.0;

/// The largest saving comes first, and advice with no figure last.
pub(crate) fn advise(evidence: &Evidence<'_>) -> Vec<Advice> {
    if evidence.runtime.training.steps == 0 || !evidence.step_ms.is_normal() {
        return Vec::new();
    }
    let mut all = rules::advise(evidence);
    if evidence.is_on_cpu() {
        let rules = [
            allocator::advise,
            allocator::advise_on_evaluation,
            threads::advise,
            optimizer::advise,
        ];
        all.extend(rules.iter().filter_map(|rule| rule(evidence)));
        all.extend(build::advise(evidence));
    } else {
        all.extend(gpu::advise(evidence));
    }
    all.retain(|advice| {
        advice
            .saving_percent
            .is_none_or(|saving| saving >= MIN_SAVING_PERCENT)
    });
    sort::by(&mut all, |a, b| {
        b.saving_percent
            .unwrap_or(0.0)
            .total_cmp(&a.saving_percent.unwrap_or(0.0))
    });
    if !evidence.is_on_cpu() {
        for advice in &mut all {
            advice.saving_percent = None;
            advice.message += " What this saves on a GPU is not predicted.";
        }
    }
    all
}
