//! Compares a sweep's settings: averages each one's trials, finds the Pareto front of time against
//! energy, and picks the best setting.

use candle_meter_record::Basis;
use strum::Display;

use super::design::{Ramp, Setting};
use super::estimate::Estimate;
use super::measurement::{Measurement, Metrics};

/// If the trials' work differs by more than this fraction, settings are compared per unit of work.
const SAME_WORK: f64 = 0.01;
/// A GPU that reached this fraction of its power cap was limited by it.
const NEAR_THE_CAP: f64 = 0.97;
/// The most phases that get columns in the results.
const MAX_PHASES: usize = 32;

/// The results of a sweep. `Display` prints them as text.
pub struct SweepResults {
    /// One for each setting.
    pub(super) rows: Vec<Row>,
    pub(super) unit: WorkUnit,
    pub(super) phases: Vec<String>,
    /// How much slower than the fastest setting the best may be, as a fraction.
    pub(super) max_slowdown: Option<f64>,
    /// The index of the row that uses the least energy within that limit.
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
    /// Whether noise could explain how its energy differs from the best's. It needs repeats.
    pub(super) is_within_noise: Option<bool>,
}

/// The amount of work per which time and energy are compared.
#[derive(Clone, Copy, Display, PartialEq)]
#[strum(serialize_all = "lowercase")]
pub(super) enum WorkUnit {
    Run,
    Sample,
    Token,
}

impl WorkUnit {
    /// Whole runs if the trials did the same work. Otherwise tokens are preferred to samples, whose
    /// sequences may differ in length.
    fn for_trials(trials: &[Vec<Measurement>]) -> Self {
        let varies = |unit: Self| {
            let count = |trial| unit.count_in(trial).filter(|&count| count > 0);
            let counts: Vec<_> = trials.iter().flatten().map(count).collect::<Option<_>>()?;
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
        }
    }
}

impl SweepResults {
    /// `trials` and `failures` have one entry for each of `settings`.
    pub(super) fn new(
        settings: Vec<Setting>,
        trials: &[Vec<Measurement>],
        failures: Vec<usize>,
        max_slowdown: Option<f64>,
    ) -> Self {
        let unit = WorkUnit::for_trials(trials);
        let mut rows = Vec::new();
        for ((setting, trials), failures) in settings.into_iter().zip(trials).zip(failures) {
            let per_unit = |metric: fn(&Metrics) -> Option<f64>| {
                let value = |trial: &Measurement| {
                    Some(metric(&trial.whole)? / unit.count_in(trial)? as f64)
                };
                Estimate::of(trials.iter().map(value))
            };
            rows.push(Row {
                setting,
                trials: trials.clone(),
                failures,
                time_s: per_unit(|metrics| Some(metrics.duration_s)),
                energy_j: per_unit(|metrics| metrics.energy_j),
                is_on_front: false,
                is_within_noise: None,
            });
        }
        let mut phases = Vec::new();
        for (name, _) in trials.iter().flatten().flat_map(|trial| &trial.phases) {
            if phases.len() < MAX_PHASES && !phases.contains(name) {
                phases.push(name.clone());
            }
        }
        let mut results = Self {
            rows,
            unit,
            phases,
            max_slowdown,
            best: None,
            fastest: None,
        };
        results.rank();
        results
    }

    /// Marks the Pareto front, picks the best setting, and tests the others against it.
    fn rank(&mut self) {
        let point = |(index, row): (_, &Row)| Some((index, row.time_s?.mean, row.energy_j?.mean));
        let mut points: Vec<_> = self.rows.iter().enumerate().filter_map(point).collect();
        points.sort_by(|a, b| a.1.total_cmp(&b.1).then(a.2.total_cmp(&b.2)));
        let Some(&(fastest, fastest_s, _)) = points.first() else {
            return;
        };
        let is_fast_enough = |time_s| match self.max_slowdown {
            Some(slowdown) => time_s <= fastest_s * (1.0 + slowdown),
            None => true,
        };
        let (mut lowest_j, mut best) = (f64::INFINITY, fastest);
        for &(index, time_s, energy_j) in &points {
            if energy_j < lowest_j {
                lowest_j = energy_j;
                self.rows[index].is_on_front = true;
                best = if is_fast_enough(time_s) { index } else { best };
            }
        }
        (self.best, self.fastest) = (Some(best), Some(fastest));
        let best_j = self.rows[best].energy_j;
        for (index, row) in self.rows.iter_mut().enumerate() {
            if let Some((energy_j, best_j)) = row.energy_j.zip(best_j).filter(|_| index != best) {
                let differs = energy_j.differs_from(best_j, points.len() - 1);
                row.is_within_noise = differs.map(|differs| !differs);
            }
        }
    }
}

impl Row {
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
