//! The settings of a run that may explain why it differs from another: its tags, the shape of its steps, its
//! learning rate and its machine.

use std::collections::{BTreeMap, BTreeSet};

use candle_meter_analysis::{Steps, Summary, cell};
use candle_meter_record::is_learning_rate;

/// Each setting's value, by its name.
pub(crate) type Settings = BTreeMap<String, String>;

/// The samples and the tokens of a mean step, where the program counted them.
pub(crate) fn work_per_step(steps: &Steps) -> [Option<f64>; 2] {
    let per_step =
        |rate: Option<f64>| Some(rate? / steps.steps_per_s?).filter(|work| work.is_normal());
    [steps.samples_per_s, steps.tokens_per_s].map(per_step)
}

/// The peak, which is unknown while the rate of a run that has not finished is still rising.
fn learning_rate(summary: &Summary) -> Option<f64> {
    let peak = summary.training.peak_learning_rate;
    let mut rates = summary
        .training
        .values
        .iter()
        .filter(|(name, _)| is_learning_rate(name));
    let is_rising = rates.any(|(_, rate)| rate.last == peak && rate.first < peak);
    peak.filter(|_| summary.finished || !is_rising)
}

pub(crate) fn settings(summary: &Summary) -> Settings {
    let ([samples, tokens], runtime) = (work_per_step(&summary.training), &summary.runtime);
    let whole = |size: Option<f64>| size.map(|size| format!("{size:.0}"));
    let has_header = runtime.threads > 0;
    let own = [
        ("batch", whole(samples)),
        (
            "seq",
            whole(
                tokens
                    .zip(samples)
                    .map(|(tokens, samples)| tokens / samples),
            ),
        ),
        ("batch_tokens", whole(tokens.filter(|_| samples.is_none()))),
        (
            "lr",
            learning_rate(summary).map(|rate| cell::value(Some(rate))),
        ),
        (
            "parameters",
            summary
                .gradients
                .as_ref()
                .map(|all| all.trained.to_string()),
        ),
        (
            "device",
            Some(
                summary
                    .device_name
                    .as_ref()
                    .unwrap_or(&summary.device)
                    .clone(),
            ),
        ),
        ("ranks", Some(summary.job.size.to_string())),
        ("threads", has_header.then(|| runtime.threads.to_string())),
        (
            "features",
            Some(runtime.candle_features.join("+")).filter(|features| !features.is_empty()),
        ),
        ("avx2", runtime.targets_avx2.map(|is_on| is_on.to_string())),
        ("allocator", runtime.allocator.clone()),
    ];
    // `threads` already shows what the variables that set them did.
    let variables = runtime
        .variables
        .iter()
        .filter(|(name, _)| !name.ends_with("_THREADS"));
    (own.into_iter()
        .filter_map(|(name, value)| Some((name.to_owned(), value?))))
    .chain(variables.map(|(name, value)| (name.clone(), value.to_string())))
    .chain(summary.tags.clone())
    .collect()
}

/// The names of the settings that are not the same in all runs. A run that lacks a tag or a variable differs
/// from one that has it, but one whose batch or model is unknown does not.
pub(crate) fn differing<'a>(all: impl Iterator<Item = &'a Settings> + Clone) -> Vec<&'a str> {
    const MAY_BE_UNKNOWN: [&str; 8] = [
        "batch",
        "seq",
        "batch_tokens",
        "lr",
        "parameters",
        "threads",
        "avx2",
        "allocator",
    ];
    let names: BTreeSet<_> = all
        .clone()
        .flat_map(Settings::keys)
        .map(String::as_str)
        .collect();
    let differs = |name: &&str| {
        let values = all.clone().map(|settings| settings.get(*name));
        let mut values = values.filter(|value| value.is_some() || !MAY_BE_UNKNOWN.contains(name));
        let first = values.next();
        values.any(|value| Some(value) != first)
    };
    names.into_iter().filter(differs).collect()
}
