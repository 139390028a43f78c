//! From trials to a comparison of their settings.

use candle_meter_record::Basis;

use super::measurement::Figures;
use super::sample::Sample;
use super::{Measurement, Setting};

/// Settings whose work differs by more than this are compared per unit of it.
const SAME_WORK: f64 = 0.01;
/// A card that came this near to its limit was held by it.
const NEAR_THE_CAP: f64 = 0.97;
/// Results have columns for only so many phases.
const MAX_PHASES: usize = 32;

/// The outcome of a sweep. It prints as text.
pub struct Study {
    pub(super) rows: Vec<Row>,
    /// What `time_s` and `energy_j` are for: a `run`, a `sample` or a `token`.
    pub(super) unit: &'static str,
    pub(super) phases: Vec<String>,
    pub(super) slowdown: Option<f64>,
    pub(super) best: Option<usize>,
    pub(super) fastest: Option<usize>,
}

pub(super) struct Row {
    pub(super) setting: Setting,
    pub(super) trials: Vec<Measurement>,
    pub(super) failures: usize,
    pub(super) time_s: Option<Sample>,
    pub(super) energy_j: Option<Sample>,
    /// Whether no other setting is both faster and thriftier.
    pub(super) is_on_front: bool,
    /// Whether chance could explain how its energy differs from the best's. Unknown without repeats.
    pub(super) is_within_noise: Option<bool>,
}

type Work = fn(&Measurement) -> Option<u64>;

impl Study {
    pub(super) fn new(
        settings: Vec<Setting>,
        trials: &[Vec<Measurement>],
        failures: Vec<usize>,
        slowdown: Option<f64>,
    ) -> Self {
        let all = || trials.iter().flatten();
        let varies = |work: Work| {
            let amounts: Vec<_> = all()
                .map(|it| work(it).filter(|&work| work > 0))
                .collect::<Option<_>>()?;
            Some(*amounts.iter().max()? as f64 > (1.0 + SAME_WORK) * *amounts.iter().min()? as f64)
        };
        // Where both vary, tokens are the truer measure: sequences may differ in length.
        let (samples, tokens): (Work, Work) = (|it| it.samples, |it| it.tokens);
        let (unit, work): (_, Work) = match (varies(tokens), varies(samples)) {
            (Some(true), _) => ("token", tokens),
            (None, Some(true)) => ("sample", samples),
            _ => ("run", |_| Some(1)),
        };
        let row = |((setting, trials), failures): ((Setting, &Vec<Measurement>), usize)| {
            let each = |figure: fn(&Figures) -> Option<f64>| {
                Sample::of(
                    trials
                        .iter()
                        .map(|it| Some(figure(&it.whole)? / work(it)? as f64)),
                )
            };
            Row {
                time_s: each(|it| Some(it.duration_s)),
                energy_j: each(|it| it.energy_j),
                trials: trials.clone(),
                setting,
                failures,
                is_on_front: false,
                is_within_noise: None,
            }
        };
        let mut phases = Vec::new();
        for (name, _) in all().flat_map(|it| &it.phases) {
            if phases.len() < MAX_PHASES && !phases.contains(name) {
                phases.push(name.clone());
            }
        }
        let mut study = Self {
            rows: settings
                .into_iter()
                .zip(trials)
                .zip(failures)
                .map(row)
                .collect(),
            unit,
            phases,
            slowdown,
            best: None,
            fastest: None,
        };
        study.judge();
        study
    }

    fn judge(&mut self) {
        let points = self
            .rows
            .iter()
            .enumerate()
            .filter_map(|(index, row)| Some((index, row.time_s?.mean, row.energy_j?.mean)));
        let mut points: Vec<_> = points.collect();
        points.sort_by(|a, b| a.1.total_cmp(&b.1).then(a.2.total_cmp(&b.2)));
        let Some(&(fastest, least_s, _)) = points.first() else {
            return;
        };
        let allowed_s = self
            .slowdown
            .map_or(f64::INFINITY, |slowdown| least_s * (1.0 + slowdown));
        let (mut least_j, mut best) = (f64::INFINITY, fastest);
        for &(index, time_s, energy_j) in &points {
            if energy_j < least_j {
                (least_j, self.rows[index].is_on_front) = (energy_j, true);
                best = if time_s <= allowed_s { index } else { best };
            }
        }
        (self.best, self.fastest) = (Some(best), Some(fastest));
        let thriftiest = self.rows[best].energy_j;
        for (_, row) in self
            .rows
            .iter_mut()
            .enumerate()
            .filter(|(index, _)| *index != best)
        {
            let differs = row
                .energy_j
                .zip(thriftiest)
                .and_then(|(own, best)| own.differs_from(best, points.len() - 1));
            row.is_within_noise = differs.map(|differs| !differs);
        }
    }
}

impl Row {
    /// Each figure of a phase, or with none of the whole run.
    pub(super) fn figures(&self, phase: Option<&str>) -> [(&'static str, Option<Sample>); 7] {
        let each: Vec<_> = self.in_phase(phase).map(Figures::named).collect();
        let names = Figures::default().named().map(|(name, _)| name);
        std::array::from_fn(|index| (names[index], Sample::of(each.iter().map(|it| it[index].1))))
    }

    pub(super) fn in_phase(&self, phase: Option<&str>) -> impl Iterator<Item = &Figures> {
        self.trials.iter().filter_map(move |trial| match phase {
            Some(phase) => trial
                .phases
                .iter()
                .find(|(name, _)| name == phase)
                .map(|it| &it.1),
            None => Some(&trial.whole),
        })
    }

    /// That of the best sensor in its worst trial.
    pub(super) fn basis(&self) -> Option<Basis> {
        self.trials.iter().map(|it| it.basis).max()
    }

    pub(super) fn gpu_peak_w(&self) -> Option<f64> {
        self.trials
            .iter()
            .filter_map(|it| it.gpu_peak_w)
            .reduce(f64::max)
    }

    /// Unknown with no cap, or no reading of the GPU.
    pub(super) fn cap_bound(&self) -> Option<bool> {
        let lowest_w = self
            .setting
            .power_cap
            .or(self.setting.ramp.map(|ramp| ramp.0[0].min(ramp.0[1])))?;
        Some(
            self.gpu_peak_w()? >= NEAR_THE_CAP * f64::from(lowest_w)
                || self.trials.iter().any(|it| it.was_capped),
        )
    }
}
