//! Compares a sweep's settings: averages each one's trials, finds the Pareto front of time against
//! energy, and picks the best setting.

use std::collections::BTreeSet;

use candle_meter_record::{Basis, LOSS, is_learning_rate};
use strum::Display;

use super::design::{Ramp, Setting};
use super::estimate::Estimate;
use super::measurement::{Measurement, Metrics};
use super::objective::Objective;

/// If the trials' work differs by more than this fraction, settings are compared per unit of work.
const SAME_WORK: f64 = 0.01;
/// A GPU that reached this fraction of its power cap was limited by it.
const NEAR_THE_CAP: f64 = 0.97;
/// The most phases, and the most recorded values, that get columns in the results.
const MAX_NAMES: usize = 32;

/// The results of a sweep. `Display` prints them as text.
pub struct SweepResults {
    /// One for each setting.
    pub(super) rows: Vec<Row>,
    pub(super) unit: WorkUnit,
    pub(super) phases: Vec<String>,
    /// The names of the recorded values: that of the objective, the losses, and the others.
    pub(super) values: Vec<String>,
    pub(super) objective: Objective,
    /// Whether the user left the objective to the sweep.
    pub(super) is_default_objective: bool,
    /// How much slower than the fastest setting the best may be, as a fraction.
    pub(super) max_slowdown: Option<f64>,
    /// The index of the row that is best at the objective within that limit.
    pub(super) best: Option<usize>,
    pub(super) fastest: Option<usize>,
}

/// The results of one setting.
pub(super) struct Row {
    pub(super) setting: Setting,
    pub(super) trials: Vec<Measurement>,
    pub(super) failures: usize,
    /// The time per [`WorkUnit`].
    pub(super) time_s: Option<Estimate>,
    /// The energy per [`WorkUnit`].
    pub(super) energy_j: Option<Estimate>,
    /// Whether it is on the Pareto front: no other setting is both faster and uses less energy.
    pub(super) is_on_front: bool,
    /// Whether noise could explain how it differs from the best in the objective. It needs repeats.
    pub(super) is_within_noise: Option<bool>,
}

/// The amount of work per which time and energy are compared.
#[derive(Clone, Copy, Display, PartialEq)]
#[strum(serialize_all = "lowercase")]
pub(super) enum WorkUnit {
    Run,
    Sample,
    Token,
    /// The training until the target loss.
    Target,
}

impl WorkUnit {
    /// Whole runs if the trials did the same work. Otherwise tokens are preferred to samples, whose
    /// sequences may differ in length.
    fn for_trials(trials: &[Vec<Measurement>]) -> Self {
        let varies = |unit: Self| {
            let count = |trial| unit.count_in(trial).filter(|&count| count > 0);
            // A trial whose training failed may have stopped early.
            let healthy = trials
                .iter()
                .flatten()
                .filter(|trial| trial.training.failure.is_none());
            let counts: Vec<_> = healthy.map(count).collect::<Option<_>>()?;
            Some(*counts.iter().max()? as f64 > (1.0 + SAME_WORK) * *counts.iter().min()? as f64)
        };
        match (varies(Self::Token), varies(Self::Sample)) {
            (Some(true), _) => Self::Token,
            (None, Some(true)) => Self::Sample,
            _ => Self::Run,
        }
    }

    fn count_in(self, trial: &Measurement) -> Option<u64> {
        match self {
            Self::Run => Some(1),
            Self::Sample => trial.samples,
            Self::Token => trial.tokens,
            Self::Target => None,
        }
    }

    /// The seconds and the joules of one unit.
    fn cost_in(self, trial: &Measurement) -> Option<[f64; 2]> {
        if self == Self::Target {
            return trial.training.to_target;
        }
        let count = self.count_in(trial)? as f64;
        Some([
            trial.whole.duration_s / count,
            trial.whole.energy_j? / count,
        ])
    }
}

impl SweepResults {
    /// `trials` and `failures` have one entry for each of `settings`.
    pub(super) fn new(
        settings: Vec<Setting>,
        trials: &[Vec<Measurement>],
        failures: Vec<usize>,
        objective: Option<Objective>,
        max_slowdown: Option<f64>,
    ) -> Self {
        let trainings = trials.iter().flatten().map(|trial| &trial.training);
        let is_default_objective = objective.is_none();
        let objective = objective.unwrap_or_else(|| Objective::default_for(trainings.clone()));
        let unit = objective
            .target_loss()
            .map_or_else(|| WorkUnit::for_trials(trials), |_| WorkUnit::Target);
        let names = trainings.flat_map(|trial| trial.values.keys());
        let is_objective = |name: &str| objective.value().is_some_and(|(own, _)| own == name);
        let names = names.filter(|name| is_objective(name) || !is_learning_rate(name));
        let names: BTreeSet<_> = names
            .map(|name| (!is_objective(name), !name.ends_with(LOSS), name))
            .collect();
        let values = names
            .into_iter()
            .take(MAX_NAMES)
            .map(|(.., name)| name.clone())
            .collect();
        let mut rows = Vec::new();
        for ((setting, trials), failures) in settings.into_iter().zip(trials).zip(failures) {
            // A mean over only the trials that reached a target would flatter their setting.
            let costs: Option<Vec<_>> = trials.iter().map(|trial| unit.cost_in(trial)).collect();
            let per_unit =
                |index: usize| Estimate::of(costs.iter().flatten().map(|cost| Some(cost[index])));
            rows.push(Row {
                setting,
                trials: trials.clone(),
                failures,
                time_s: per_unit(0),
                energy_j: per_unit(1),
                is_on_front: false,
                is_within_noise: None,
            });
        }
        let mut phases = Vec::new();
        for (name, _) in trials.iter().flatten().flat_map(|trial| &trial.phases) {
            if phases.len() < MAX_NAMES && !phases.contains(name) {
                phases.push(name.clone());
            }
        }
        let mut results = Self {
            rows,
            unit,
            phases,
            values,
            objective,
            is_default_objective,
            max_slowdown,
            best: None,
            fastest: None,
        };
        results.rank();
        results
    }

    /// A row's estimate of what is optimised.
    pub(super) fn score(&self, row: &Row) -> Option<Estimate> {
        self.objective
            .value()
            .map_or(row.energy_j, |(name, _)| row.value(name))
    }

    /// Marks the Pareto front, picks the best setting, and tests the others against it. A setting whose
    /// training failed takes part only if all did.
    fn rank(&mut self) {
        let has_healthy = self
            .rows
            .iter()
            .any(|row| !row.trials.is_empty() && row.failure().is_none());
        let sign = self.objective.value().map_or(1.0, |(_, sign)| sign);
        let point = |(index, row): (_, &Row)| {
            Some((
                index,
                row.time_s?.mean,
                row.energy_j?.mean,
                self.score(row)?,
            ))
        };
        let rows = self
            .rows
            .iter()
            .enumerate()
            .filter(|(_, row)| !has_healthy || row.failure().is_none());
        let mut points: Vec<_> = rows.filter_map(point).collect();
        points.sort_by(|a, b| a.1.total_cmp(&b.1).then(a.2.total_cmp(&b.2)));
        let Some(&(fastest, fastest_s, ..)) = points.first() else {
            return;
        };
        let mut lowest_j = f64::INFINITY;
        for &(index, _, energy_j, _) in &points {
            self.rows[index].is_on_front = energy_j < lowest_j;
            lowest_j = lowest_j.min(energy_j);
        }
        let slowest_s = self
            .max_slowdown
            .map_or(f64::INFINITY, |slowdown| fastest_s * (1.0 + slowdown));
        let allowed = points.iter().filter(|point| point.1 <= slowest_s);
        let Some(&(best, .., best_score)) =
            allowed.min_by(|a, b| (sign * a.3.mean).total_cmp(&(sign * b.3.mean)))
        else {
            return;
        };
        (self.best, self.fastest) = (Some(best), Some(fastest));
        for &(index, .., score) in points.iter().filter(|point| point.0 != best) {
            // Repeats with one seed learn the same, which says nothing about other seeds.
            if self.objective.value().is_some() && score.is_constant() && best_score.is_constant() {
                continue;
            }
            self.rows[index].is_within_noise = score
                .differs_from(best_score, points.len() - 1)
                .map(|differs| !differs);
        }
    }
}

impl Row {
    /// The last value of this name, unless some trial has none that is finite.
    pub(super) fn value(&self, name: &str) -> Option<Estimate> {
        let values = self
            .trials
            .iter()
            .map(|trial| trial.training.values.get(name).copied());
        values
            .clone()
            .all(|value| value.is_some_and(f64::is_finite))
            .then(|| Estimate::of(values))?
    }

    /// How the training of one of its trials failed.
    pub(super) fn failure(&self) -> Option<&'static str> {
        self.trials.iter().find_map(|trial| trial.training.failure)
    }

    /// The name and estimate of each metric, for one phase or else for the whole run.
    pub(super) fn estimates(&self, phase: Option<&str>) -> [(&'static str, Option<Estimate>); 7] {
        Metrics::FIELDS.map(|(name, value)| (name, Estimate::of(self.metrics(phase).map(value))))
    }

    /// Each trial's metrics, for one phase or else for the whole run.
    pub(super) fn metrics(&self, phase: Option<&str>) -> impl Iterator<Item = &Metrics> {
        self.trials.iter().filter_map(move |trial| match phase {
            Some(phase) => Some(&trial.phases.iter().find(|(name, _)| name == phase)?.1),
            None => Some(&trial.whole),
        })
    }

    /// How the energy is known in the trial where it is known least well.
    pub(super) fn basis(&self) -> Option<Basis> {
        self.trials.iter().map(|trial| trial.basis).max()
    }

    pub(super) fn gpu_peak_w(&self) -> Option<f64> {
        let peaks = self.trials.iter().filter_map(|trial| trial.gpu_peak_w);
        peaks.reduce(f64::max)
    }

    /// Whether the power cap limited the GPU. Returns `None` with no cap, or no reading of the GPU.
    pub(super) fn reached_cap(&self) -> Option<bool> {
        let ramp_min_w = self.setting.ramp.map(|Ramp([from, to])| from.min(to));
        let cap_w = f64::from(self.setting.power_cap.or(ramp_min_w)?);
        let was_throttled = self.trials.iter().any(|trial| trial.was_capped);
        Some(self.gpu_peak_w()? >= NEAR_THE_CAP * cap_w || was_throttled)
    }
}
