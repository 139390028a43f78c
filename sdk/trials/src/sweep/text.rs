//! A sweep's results in words: the conclusion, and what could make it misleading. The HTML page shows the same.

use candle_meter_analysis::cell;
use candle_meter_record::Basis;

use super::estimate::Estimate;
use super::objective::Objective;
use super::results::{Row, SweepResults, WorkUnit};
use super::training::main_loss;
use crate::statistics::median;

/// A trial's idle power has shifted if it differs from the median by this fraction, and by at least
/// [`IDLE_SHIFT_W`].
const IDLE_SHIFT: f64 = 0.15;
const IDLE_SHIFT_W: f64 = 2.0;
/// Losses that differ by less than this fraction are not remarked on.
const SAME_LOSS: f64 = 0.01;

impl SweepResults {
    /// Names the best setting, and compares it with the fastest.
    pub(super) fn conclusion(&self) -> String {
        let Some((best, fastest)) = self.best.zip(self.fastest) else {
            return match self.objective.target_loss() {
                Some(loss) => format!("No setting reached a loss of {loss} in all its trials."),
                None => "No setting has a result.".to_owned(),
            };
        };
        let (best, fastest) = (&self.rows[best], &self.rows[fastest]);
        let limit = match self.max_slowdown {
            Some(slowdown) => format!(" at a slowdown of at most {}", cell::share(slowdown, 1.0)),
            None => String::new(),
        };
        if let Some((name, sign)) = self.objective.value() {
            let (extreme, value) = (
                if sign > 0.0 { "lowest" } else { "highest" },
                cell::value(best.value(name).map(|value| value.mean)),
            );
            return format!(
                "`{}` has the {extreme} `{name}`{limit}: {value}. It uses {}.",
                best.setting,
                self.energy_of(best)
            );
        }
        let ratio = |get: fn(&Row) -> Option<Estimate>| Some(get(best)?.mean / get(fastest)?.mean);
        let comparison = match ratio(|row| row.energy_j).zip(ratio(|row| row.time_s)) {
            Some((energy, time)) if self.best != self.fastest => format!(
                "That is {} less than the fastest, `{}`, for {} more time.",
                cell::share(1.0 - energy, 1.0),
                fastest.setting,
                cell::share(time - 1.0, 1.0)
            ),
            _ => "It is also the fastest.".to_owned(),
        };
        format!(
            "`{}` uses the least energy{limit}: {}. {comparison}",
            best.setting,
            self.energy_of(best)
        )
    }

    /// What the time and the energy of a row are for, such as `per sample`.
    pub(super) fn work(&self) -> String {
        match self.objective.target_loss() {
            Some(loss) => format!(
                "to reach a {} of {loss}",
                self.loss_name().unwrap_or_default().replace('/', " ")
            ),
            None => format!("per {}", self.unit),
        }
    }

    fn loss_name(&self) -> Option<&str> {
        main_loss(self.values.iter().map(String::as_str))
    }

    fn energy_of(&self, row: &Row) -> String {
        format!(
            "{} {}",
            cell::metric(row.energy_j.map(|energy| energy.mean), "J"),
            self.work()
        )
    }

    /// Says so if another setting ends at a clearly lower loss than the one that uses the least energy.
    fn lower_loss(&self) -> Option<String> {
        let name = self
            .loss_name()
            .filter(|_| self.objective == Objective::Energy)?;
        let own = self.rows[self.best?].value(name)?;
        let losses = self
            .rows
            .iter()
            .filter_map(|row| Some((row, row.value(name)?)));
        let (row, lowest) = losses.min_by(|a, b| a.1.mean.total_cmp(&b.1.mean))?;
        let is_lower = own.mean - lowest.mean > SAME_LOSS * own.mean.abs()
            && own.differs_from(lowest, self.rows.len() - 1) != Some(false);
        let [own, lowest] = [own, lowest].map(|loss| cell::value(Some(loss.mean)));
        is_lower.then(|| format!(
            "`{}` learns more: its `{name}` ends at {lowest}, against {own}. `--target-loss` compares the energy to reach the same loss.",
            row.setting
        ))
    }

    /// How far the conclusion can be trusted.
    pub(super) fn caveats(&self) -> Vec<String> {
        let mut caveats: Vec<_> = self.significance().into_iter().collect();
        let (unit, rows) = (self.unit, &self.rows);
        if self.is_default_objective && self.objective.value().is_some() {
            caveats.push("The settings differ in their learning rate, so they are ranked by what they learn. `--minimize energy` ranks them by energy.".to_owned());
        }
        caveats.extend(self.lower_loss());
        if matches!(unit, WorkUnit::Sample | WorkUnit::Token) {
            caveats.push(match self.objective.value() {
                Some(_) => format!("The settings train on different numbers of {unit}s, which favours the larger. `--target-loss` compares them fairly."),
                None => format!("The settings do different amounts of work, so they are compared per {unit}. The model may not learn as much per {unit} in each."),
            });
        }
        if rows.iter().any(|row| row.basis() == Some(Basis::Modelled)) {
            caveats.push("Energy is only modelled from processor time, because no sensor could be read. It does not reflect changes in power draw.".to_owned());
        }
        if rows.iter().any(|row| self.shifted_idle_w(row).is_some()) {
            let median = cell::metric(self.median_idle_w(), "W");
            caveats.push(format!("Idle power shifted from its median of {median} in some trials, so the machine was not in a steady state."));
        }
        caveats
    }

    /// Whether the other settings differ significantly from the best.
    fn significance(&self) -> Option<String> {
        let others: Vec<_> = (self.rows.iter().enumerate())
            .filter(|(index, row)| {
                Some(*index) != self.best && self.score(row).is_some() && row.failure().is_none()
            })
            .map(|(_, row)| row.is_within_noise)
            .collect();
        let close = others.iter().flatten().filter(|&&within| within).count();
        Some(match (close, others.len()) {
            (_, 0) => return None,
            _ if others.contains(&None) && self.score(&self.rows[self.best?])?.is_constant() && self.objective.value().is_some() => {
                "Every repeat learnt the same, as with a fixed seed, so the noise between seeds is unknown. Vary the seed to see it.".to_owned()
            }
            _ if others.contains(&None) => {
                "A setting ran only once, so its noise is unknown. Raise --repeats.".to_owned()
            }
            (0, _) => format!(
                "Every other setting's {} differs from it by more than noise.",
                self.objective
                    .value()
                    .map_or("energy".to_owned(), |(name, _)| format!("`{name}`"))
            ),
            (_, total) => format!(
                "The difference is within noise for {close} of the {total} other settings. More repeats may settle it."
            ),
        })
    }

    /// The caveats about one setting, joined by semicolons. It is empty if there are none.
    pub(super) fn notes(&self, row: &Row) -> String {
        let (failed, total) = (row.failures, row.failures + row.trials.len());
        let peak = cell::metric(row.gpu_peak_w(), "W");
        let shifted_idle =
            |watts| format!("idle power shifted to {}", cell::metric(Some(watts), "W"));
        let missed = row
            .trials
            .iter()
            .filter(|trial| trial.training.to_target.is_none())
            .count();
        let is_too_short = row.metrics(None).any(|metrics| metrics.too_short);
        let notes = [
            (failed > 0).then(|| format!("{failed} of {total} trials failed")),
            row.failure()
                .map(|headline| headline[..1].to_lowercase() + &headline[1..]),
            (self.unit == WorkUnit::Target && missed > 0).then(|| {
                format!(
                    "{missed} of {} trials did not reach the target",
                    row.trials.len()
                )
            }),
            (row.is_within_noise == Some(true)).then(|| "within noise of the best".to_owned()),
            (row.reached_cap() == Some(false))
                .then(|| format!("the power cap was never reached: the GPU peaked at {peak}")),
            self.shifted_idle_w(row).map(shifted_idle),
            is_too_short.then(|| "too short for the sensors".to_owned()),
        ];
        notes.into_iter().flatten().collect::<Vec<_>>().join("; ")
    }

    fn median_idle_w(&self) -> Option<f64> {
        let trials = self.rows.iter().flat_map(|row| &row.trials);
        median(trials.filter_map(|trial| trial.idle_w))
    }

    /// The idle power of the first trial of `row` in which it was far from the median.
    fn shifted_idle_w(&self, row: &Row) -> Option<f64> {
        let median_w = self.median_idle_w()?;
        let mut idle_w = row.trials.iter().filter_map(|trial| trial.idle_w);
        idle_w.find(|watts| (watts - median_w).abs() > (IDLE_SHIFT * median_w).max(IDLE_SHIFT_W))
    }
}
