//! Chooses the steps that a comparison or an HTML report shows for a run that does not train.

use candle_meter_analysis::Summary;

/// If the training steps have no layers, replaces them with the steps of the longest phase that has
/// some, and also returns that phase's path.
pub fn with_main_steps(mut summary: Summary) -> (Summary, Option<String>) {
    let detailed = summary
        .phases
        .iter()
        .filter(|phase| !phase.steps.layers.is_empty());
    let longest = detailed.max_by(|a, b| a.duration_s.total_cmp(&b.duration_s));
    let Some(phase) = longest
        .filter(|_| summary.training.layers.is_empty())
        .cloned()
    else {
        return (summary, None);
    };
    summary.training = phase.steps;
    (summary, Some(phase.path))
}
