//! A GPU's two accounts of its energy: a counter for the total, and power for the shape.

use std::time::Duration;

use candle_meter_record::{Nanos, Reading};

use super::{Elapsed, reading};
use crate::Notice;

/// The longest time that a card takes to update its counter and its instant power.
pub(super) const UPDATE_PERIOD: Duration = Duration::from_millis(100);
/// No card draws this much, so a counter that says so is not to be believed.
const MAX_WATTS: f64 = 10_000.0;
/// A working counter moves at least once in this time.
const MOVES_WITHIN_SECONDS: f64 = 0.5;
/// One reading of power says nothing about a longer tick, as after the process was stopped.
const LONGEST_TICK: Nanos = Nanos(3_000_000_000);
/// The two accounts are compared from this long on, when the counter's steps no longer matter,
const COMPARE_OVER_SECONDS: f64 = 5.0;
/// and may differ by this much, as the power of some cards covers only a part of each period.
const TOLERANCE: f64 = 0.15;

#[derive(Default)]
pub(super) struct Reconciler {
    count_j: Option<f64>,
    /// Energy that has been reported, and that the counter has yet to show.
    lead_j: f64,
    watts: Vec<Option<f64>>,
    compared: Compared,
}

#[derive(Default)]
struct Compared {
    seconds: f64,
    counted_j: f64,
    integrated_j: f64,
}

impl Reconciler {
    pub(super) fn begin(&mut self, count_j: Option<f64>) {
        self.count_j = count_j;
    }

    pub(super) fn tick(&mut self, watts: Option<f64>) {
        self.watts.push(watts.filter(|&watts| watts <= MAX_WATTS));
    }

    /// `None` if neither account covers the window.
    pub(super) fn close(
        &mut self,
        name: &str,
        window: &Elapsed<'_>,
        count_j: Option<f64>,
        notices: &mut Vec<Notice>,
    ) -> Option<Reading> {
        let (seconds, was_watched) = (
            window.seconds(),
            window.ticks.iter().all(|&tick| tick <= LONGEST_TICK),
        );
        let watts = self.take_watts().filter(|_| was_watched);
        let integrated_j = watts.as_deref().map(|watts| window.integrate(watts));
        let before = std::mem::replace(&mut self.count_j, count_j);
        let rise_j = count_j.zip(before).map(|(now, before)| now - before);

        let is_long = seconds >= MOVES_WITHIN_SECONDS;
        let counted_j = rise_j.filter(|&rise_j| {
            let stood_still = rise_j == 0.0 && integrated_j > Some(0.0);
            let most_j = MAX_WATTS * (seconds + MOVES_WITHIN_SECONDS);
            (0.0..=most_j).contains(&rise_j) && !stood_still
        });
        if is_long && rise_j.is_some() && counted_j.is_none() {
            notices.push(Notice::CounterFault(name.to_owned()));
        }
        if let Some((counted_j, integrated_j)) = counted_j.zip(integrated_j) {
            notices.extend(self.compare(name, seconds, counted_j, integrated_j));
        }
        let watts = watts.unwrap_or_default();
        // The run's last count is not out of date, so the total is the counter's.
        let latest_w = watts.last().copied().filter(|_| !window.is_last);
        let joules = counted_j.map(|rise_j| self.freshen(rise_j, integrated_j, latest_w));
        Some(Reading {
            integrated: counted_j.is_none(),
            ..reading(joules.or(integrated_j)?, &watts)
        })
    }

    /// A count is up to a period out of date, which is a tenth of a window. Within what that can
    /// hide, the power decides which window the energy belongs to.
    fn freshen(&mut self, rise_j: f64, integrated_j: Option<f64>, latest_w: Option<f64>) -> f64 {
        let least_j = rise_j - self.lead_j;
        let most_j = least_j + latest_w.unwrap_or(0.0) * UPDATE_PERIOD.as_secs_f64();
        let joules = integrated_j
            .unwrap_or(least_j)
            .min(most_j)
            .max(least_j)
            .max(0.0);
        self.lead_j = joules - least_j;
        joules
    }

    /// A tick whose power was not ready takes its neighbour's, if most of the others have theirs.
    fn take_watts(&mut self) -> Option<Vec<f64>> {
        let ticks = std::mem::take(&mut self.watts);
        let mut held = *ticks.iter().flatten().next()?;
        (2 * ticks.iter().flatten().count() > ticks.len()).then(|| {
            let hold = |watts: Option<f64>| {
                held = watts.unwrap_or(held);
                held
            };
            ticks.into_iter().map(hold).collect()
        })
    }

    fn compare(
        &mut self,
        name: &str,
        seconds: f64,
        counted_j: f64,
        integrated_j: f64,
    ) -> Option<Notice> {
        self.compared.seconds += seconds;
        self.compared.counted_j += counted_j;
        self.compared.integrated_j += integrated_j;
        let Compared {
            seconds,
            counted_j,
            integrated_j,
        } = self.compared;
        let disagree = (counted_j - integrated_j).abs() > TOLERANCE * integrated_j;
        (seconds >= COMPARE_OVER_SECONDS && disagree).then(|| Notice::Mismatch {
            sensor: name.to_owned(),
            counted_j,
            integrated_j,
        })
    }
}

#[cfg(test)]
mod tests {
    use candle_meter_record::FindingCode;
    use quanta::Instant;

    use super::*;

    /// The joules of one-second windows at 100 W that end at these counts, and the notices' codes.
    fn reconcile(counts: &[Option<f64>], tick: Nanos) -> (Vec<Option<f64>>, Vec<FindingCode>) {
        let (mut reconciler, mut notices) = (Reconciler::default(), Vec::new());
        reconciler.begin(Some(1000.0));
        let close = |(index, &count)| {
            let window = Elapsed {
                ticks: &[tick; 4],
                end: Instant::now(),
                is_last: index + 1 == counts.len(),
                process_cpu: None,
                resident_bytes: None,
            };
            for watts in [None, Some(100.0), Some(100.0), Some(100.0)] {
                reconciler.tick(watts);
            }
            Some(
                reconciler
                    .close("gpu0", &window, count, &mut notices)?
                    .joules,
            )
        };
        let joules = counts.iter().enumerate().map(close).collect();
        (joules, notices.iter().map(Notice::code).collect())
    }

    const TICK: Nanos = Nanos(250_000_000);

    #[test]
    fn power_stands_in_while_the_counter_is_missing_reset_stuck_or_absurd() {
        let counts = [
            Some(1103.0),
            None,
            Some(1290.0),
            Some(40.0),
            Some(40.0),
            Some(1e15),
            Some(1e15 + 102.0),
        ];
        let (joules, codes) = reconcile(&counts, TICK);
        assert_eq!(
            joules,
            [103.0, 100.0, 100.0, 100.0, 100.0, 100.0, 102.0].map(Some)
        );
        assert_eq!(codes, [FindingCode::EnergyCounter; 3]);
    }

    #[test]
    fn a_count_that_is_out_of_date_moves_no_energy_between_windows() {
        let counts = [1091.0, 1199.0, 1292.0, 1400.0].map(Some);
        assert_eq!(reconcile(&counts, TICK).0, [Some(100.0); 4]);
    }

    #[test]
    fn a_counter_that_falls_short_of_the_power_is_followed_and_reported() {
        let rising_by = |joules: f64| [1.0, 2.0, 3.0, 4.0, 5.0].map(|n| Some(1000.0 + n * joules));
        assert_eq!(
            reconcile(&rising_by(24.0), TICK),
            (
                [34.0, 24.0, 24.0, 24.0, 14.0].map(Some).into(),
                vec![FindingCode::EnergyMismatch]
            )
        );
        assert_eq!(reconcile(&rising_by(91.0), TICK).1, []);
    }

    #[test]
    fn only_the_counter_knows_what_happened_while_the_process_was_stopped() {
        let minute = Nanos(60_000_000_000);
        assert_eq!(
            reconcile(&[Some(9000.0), None], minute).0,
            [Some(8000.0), None]
        );
    }
}
