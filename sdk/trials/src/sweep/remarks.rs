//! What a sweep's figures mean, and what could make them mislead.

use candle_meter_analysis::{cell, quantile};
use candle_meter_record::Basis;

use super::Study;
use super::analysis::Row;

/// Idle power has shifted if a trial's is this far from the usual, and by this many watts.
const IDLE_SHIFT: f64 = 0.15;
const IDLE_SHIFT_W: f64 = 2.0;

impl Study {
    pub(super) fn verdict(&self) -> String {
        let [Some(best), Some(fastest)] =
            [self.best, self.fastest].map(|it| it.map(|index| &self.rows[index]))
        else {
            return "No setting has a result.".to_owned();
        };
        let limit = self
            .slowdown
            .map(|it| format!(" at a slowdown of at most {}", cell::share(it, 1.0)));
        let mut verdict = format!(
            "`{}` takes the fewest joules{}: {} a {}.",
            best.setting,
            limit.unwrap_or_default(),
            cell::metric(best.energy_j.map(|it| it.mean), "J"),
            self.unit
        );
        let ratio = |figure: fn(&Row) -> Option<super::sample::Sample>| {
            Some(figure(best)?.mean / figure(fastest)?.mean)
        };
        match ratio(|it| it.energy_j).zip(ratio(|it| it.time_s)) {
            Some((energy, time)) if self.best != self.fastest => {
                let (saved, lost) = (cell::share(1.0 - energy, 1.0), cell::share(time - 1.0, 1.0));
                verdict += &format!(
                    " That is {saved} less than the fastest, `{}`, for {lost} more time.",
                    fastest.setting
                );
            }
            _ => verdict += " It is also the fastest.",
        }
        verdict
    }

    /// About the whole sweep.
    pub(super) fn remarks(&self) -> Vec<String> {
        let rivals = self
            .rows
            .iter()
            .enumerate()
            .filter(|(index, row)| Some(*index) != self.best && row.energy_j.is_some());
        let rivals: Vec<_> = rivals.map(|(_, row)| row.is_within_noise).collect();
        let close = rivals.iter().filter(|it| **it == Some(true)).count();
        let noise = match close {
            _ if rivals.is_empty() => None,
            _ if rivals.contains(&None) => Some(
                "A setting that ran only once cannot be told from noise. Raise --repeats."
                    .to_owned(),
            ),
            0 => {
                Some("Every other setting's energy differs from it by more than noise.".to_owned())
            }
            _ => Some(format!(
                "The difference is within noise for {close} of the {} other settings. More repeats may settle it.",
                rivals.len()
            )),
        };
        let any = |holds: fn(&Row) -> bool| self.rows.iter().any(holds);
        let others = [
            (self.unit != "run").then(|| format!("The settings do different amounts of work, so they are compared per {0}. A {0} may not teach as much in each.", self.unit)),
            any(|it| it.basis() == Some(Basis::Modelled)).then(|| "Energy is only modelled, as no sensor could be read. It follows processor time, and shows no change of power.".to_owned()),
            self.usual_idle_w().filter(|_| self.rows.iter().any(|it| self.shifted_idle_w(it).is_some())).map(|usual| {
                format!("Idle power shifted between trials from its usual {}, so the machine was not in one state.", cell::metric(Some(usual), "W"))
            }),
        ];
        noise
            .into_iter()
            .chain(others.into_iter().flatten())
            .collect()
    }

    /// About one setting.
    pub(super) fn notes(&self, row: &Row) -> Vec<String> {
        let watts = |watts| cell::metric(watts, "W");
        let notes = [
            (row.failures > 0).then(|| {
                format!(
                    "{} of {} trials failed",
                    row.failures,
                    row.failures + row.trials.len()
                )
            }),
            (row.is_within_noise == Some(true)).then(|| "within noise of the best".to_owned()),
            (row.cap_bound() == Some(false)).then(|| {
                format!(
                    "the cap never bound, as the GPU peaked at {}",
                    watts(row.gpu_peak_w())
                )
            }),
            self.shifted_idle_w(row)
                .map(|idle| format!("idle power shifted to {}", watts(Some(idle)))),
            row.in_phase(None)
                .any(|it| it.too_short)
                .then(|| "too short for the sensors".to_owned()),
        ];
        notes.into_iter().flatten().collect()
    }

    fn usual_idle_w(&self) -> Option<f64> {
        let trials = self.rows.iter().flat_map(|row| &row.trials);
        quantile(trials.filter_map(|it| it.idle_w).collect(), 0.5)
    }

    fn shifted_idle_w(&self, row: &Row) -> Option<f64> {
        let usual = self.usual_idle_w()?;
        let mut idle = row.trials.iter().filter_map(|it| it.idle_w);
        idle.find(|watts| (watts - usual).abs() > (IDLE_SHIFT * usual).max(IDLE_SHIFT_W))
    }
}
