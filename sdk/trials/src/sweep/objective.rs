//! What a sweep's best setting is best at.

use candle_meter_analysis::find_name;
use candle_meter_record::LOSS;

use super::training::{Training, main_loss};
use crate::Error;

/// Peaks of the learning rate that differ by less than this fraction are one setting, as a schedule's depends on its steps.
const SAME_RATE: f64 = 0.01;

/// What a sweep optimises.
#[derive(Clone, Debug, PartialEq)]
pub enum Objective {
    /// The least energy for the same work.
    Energy,
    /// The least energy until the loss is at most this.
    EnergyToLoss(f64),
    /// The lowest last value of this name.
    Lowest(String),
    /// The highest one.
    Highest(String),
}

impl Objective {
    /// Energy, unless the trials differ in their learning rate. That changes what is learnt, and not the work.
    pub(super) fn default_for<'a>(trials: impl Iterator<Item = &'a Training> + Clone) -> Self {
        // A trial that failed may have stopped before its rate peaked.
        let healthy = trials.clone().filter(|trial| trial.failure.is_none());
        let mut rates = healthy.filter_map(|trial| trial.learning_rate);
        let is_varied = rates
            .next()
            .is_some_and(|first| rates.any(|rate| (rate - first).abs() > SAME_RATE * first));
        let loss = main_loss(
            trials
                .flat_map(|trial| trial.values.keys())
                .map(String::as_str),
        );
        loss.filter(|_| is_varied)
            .map_or(Self::Energy, |name| Self::Lowest(name.to_owned()))
    }

    /// The same, with its value's name as the trials have it. Fails if none has.
    pub(super) fn resolve<'a>(
        &self,
        trials: impl Iterator<Item = &'a Training> + Clone,
    ) -> Result<Self, Error> {
        let mut names: Vec<_> = trials
            .flat_map(|trial| trial.values.keys())
            .map(String::as_str)
            .collect();
        names.sort_unstable();
        names.dedup();
        let missing = |name: &str| {
            let known = if names.is_empty() {
                "none".to_owned()
            } else {
                names.join(", ")
            };
            Error::InvalidSweep(format!(
                "the runs record no value {name:?}. They record {known}. `--minimize` also takes energy"
            ))
        };
        let find = |name: &str| {
            find_name(names.iter().copied(), name)
                .map(String::from)
                .ok_or_else(|| missing(name))
        };
        match self {
            Self::Lowest(name) => find(name).map(Self::Lowest),
            Self::Highest(name) => find(name).map(Self::Highest),
            Self::EnergyToLoss(_) if main_loss(names.iter().copied()).is_none() => {
                Err(missing(LOSS))
            }
            _ => Ok(self.clone()),
        }
    }

    /// The name of its value, and the sign that makes less of it better.
    pub(super) fn value(&self) -> Option<(&str, f64)> {
        match self {
            Self::Lowest(name) => Some((name, 1.0)),
            Self::Highest(name) => Some((name, -1.0)),
            _ => None,
        }
    }

    pub(super) fn target_loss(&self) -> Option<f64> {
        match self {
            Self::EnergyToLoss(loss) => Some(*loss),
            _ => None,
        }
    }
}
