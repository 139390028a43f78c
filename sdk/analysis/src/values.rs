//! The numbers that a program records with its steps: their means over a visit to a phase, and their names
//! in a report.

use std::collections::BTreeMap;

use candle_meter_record::{DEFAULT_PHASE, LOSS, Values};

use crate::{Series, Summary};

/// The most named values that a summary tracks. The run file has them all.
const MAX_NAMES: usize = 256;

/// The entry of this name, unless there are too many.
pub(crate) fn entry<'a, T: Default>(
    map: &'a mut BTreeMap<String, T>,
    name: &str,
) -> Option<&'a mut T> {
    if map.len() < MAX_NAMES && !map.contains_key(name) {
        map.insert(name.to_owned(), T::default());
    }
    map.get_mut(name)
}

/// The values of the steps in one visit to a phase, such as the batches of a validation.
#[derive(Clone, Default)]
pub struct VisitMeans(BTreeMap<String, [f64; 2]>);

impl VisitMeans {
    /// Adds a step, with the weight of its samples.
    pub fn add(&mut self, values: &Values) {
        let weight = values.samples.unwrap_or(1).max(1) as f64;
        for (name, value) in values.each() {
            if let Some([sum, weights]) = entry(&mut self.0, name) {
                (*sum, *weights) = (*sum + weight * value, *weights + weight);
            }
        }
    }

    /// Each value's mean.
    pub fn each(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0
            .iter()
            .map(|(name, [sum, weights])| (name.as_str(), sum / weights))
    }

    pub(crate) fn add_to(&self, series: &mut BTreeMap<String, Series>) {
        for (name, mean) in self.each() {
            if let Some(series) = entry(series, name) {
                series.add(mean);
            }
        }
    }
}

/// The name of a value of a phase that does not train, such as `validation/loss`.
pub fn value_name(phase: &str, name: &str) -> String {
    match phase {
        DEFAULT_PHASE => name.to_owned(),
        _ => format!("{phase}/{name}"),
    }
}

/// All that the program recorded: the losses first, and then the other values. Each has its [`value_name`].
pub fn recorded_values(summary: &Summary) -> Vec<(String, Series)> {
    let training = &summary.training;
    let own = training
        .values
        .iter()
        .filter(|(name, _)| *name != LOSS || training.loss.last.is_none());
    let loss = training
        .loss
        .last
        .map(|_| (DEFAULT_PHASE, LOSS, training.loss));
    let of_phases = summary.phases.iter().flat_map(|phase| {
        let means = phase.visit_means.iter();
        means.map(|(name, series)| (&*phase.path, name.as_str(), *series))
    });
    let all = (loss.into_iter())
        .chain(own.map(|(name, series)| (DEFAULT_PHASE, name.as_str(), *series)))
        .chain(of_phases);
    let (losses, others): (Vec<_>, Vec<_>) = all.partition(|&(_, name, _)| name == LOSS);
    (losses.into_iter().chain(others))
        .map(|(phase, name, series)| (value_name(phase, name), series))
        .collect()
}

/// The one of `names` that a user means by `typed`: in any letter case, and with its phase left out if only
/// one has it.
pub fn find_name<'a>(names: impl Iterator<Item = &'a str> + Clone, typed: &str) -> Option<&'a str> {
    let simplified = |name: &str| name.trim().to_lowercase().replace([' ', '-'], "_");
    let (wanted, mut names) = (simplified(typed), names);
    let suffix = format!("/{wanted}");
    let mut in_a_phase = names
        .clone()
        .filter(|name| simplified(name).ends_with(&suffix));
    (names.clone().find(|name| *name == typed))
        .or_else(|| names.find(|name| simplified(name) == wanted))
        .or_else(|| in_a_phase.next().filter(|_| in_a_phase.next().is_none()))
}
