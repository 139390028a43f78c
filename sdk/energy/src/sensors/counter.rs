//! Combines a GPU's energy counter with its power samples. The counter gives the total, and the
//! samples say how it is spread over time.

use std::time::Duration;

use candle_meter_record::{Nanos, Reading};

use super::reader::{FinishedWindow, rounded_reading};
use crate::warning::SensorWarning;

/// The longest time between updates of a GPU's energy counter and instant power.
pub(super) const UPDATE_PERIOD: Duration = Duration::from_millis(100);
/// No GPU draws this much, so a reading that implies it is discarded.
const MAX_WATTS: f64 = 10_000.0;
/// A working counter advances at least once in this time.
const MAX_STALL_SECONDS: f64 = 0.5;
/// One power sample cannot represent a longer tick, such as one in which the process was suspended.
const MAX_TICK: Nanos = Nanos(3_000_000_000);
/// The counter and the samples are compared only after this long, when the counter's lag is
/// negligible.
const MIN_COMPARED_SECONDS: f64 = 5.0;
/// How far the counter and the samples may differ. Some GPUs measure power for only part of each
/// period.
const TOLERANCE: f64 = 0.15;

/// Turns one GPU's counter values and power samples into a reading for each window.
#[derive(Default)]
pub(super) struct Reconciler {
    /// The counter at the end of the previous window.
    count_j: Option<f64>,
    /// Energy that has already been reported, but that the counter does not show yet.
    lead_j: f64,
    /// The power sample of each tick in the current window.
    watts: Vec<Option<f64>>,
    compared: ComparedTotals,
}

/// Sums over the windows in which both the counter and the samples were available.
#[derive(Default)]
struct ComparedTotals {
    seconds: f64,
    counted_j: f64,
    integrated_j: f64,
}

impl Reconciler {
    pub(super) fn start(&mut self, count_j: Option<f64>) {
        self.count_j = count_j;
    }

    pub(super) fn tick(&mut self, watts: Option<f64>) {
        self.watts.push(watts.filter(|&watts| watts <= MAX_WATTS));
    }

    /// Returns `None` if neither the counter nor the samples cover the window.
    pub(super) fn end_window(
        &mut self,
        name: &str,
        window: &FinishedWindow<'_>,
        count_j: Option<f64>,
        warnings: &mut Vec<SensorWarning>,
    ) -> Option<Reading> {
        let seconds = window.seconds();
        let is_fully_sampled = window.ticks.iter().all(|&tick| tick <= MAX_TICK);
        let watts = self.take_watts().filter(|_| is_fully_sampled);
        let integrated_j = watts.as_deref().map(|watts| window.integrate(watts));
        let before = std::mem::replace(&mut self.count_j, count_j);
        let increase_j = count_j.zip(before).map(|(now, before)| now - before);

        let is_long = seconds >= MAX_STALL_SECONDS;
        let counted_j = increase_j.filter(|&increase_j| {
            let is_stalled = increase_j == 0.0 && integrated_j > Some(0.0);
            let max_j = MAX_WATTS * (seconds + MAX_STALL_SECONDS);
            (0.0..=max_j).contains(&increase_j) && !is_stalled
        });
        if is_long && increase_j.is_some() && counted_j.is_none() {
            warnings.push(SensorWarning::CounterFault(name.to_owned()));
        }
        if let Some((counted_j, integrated_j)) = counted_j.zip(integrated_j) {
            warnings.extend(self.compare(name, seconds, counted_j, integrated_j));
        }
        let watts = watts.unwrap_or_default();
        // The last count of a run is corrected for lag already, so the run's total equals the
        // counter's.
        let latest_w = watts.last().copied().filter(|_| !window.is_last);
        let joules =
            counted_j.map(|increase_j| self.correct_for_lag(increase_j, integrated_j, latest_w));
        Some(Reading {
            integrated: counted_j.is_none(),
            ..rounded_reading(joules.or(integrated_j)?, &watts)
        })
    }

    /// The counter lags by up to one update period, a tenth of a window. Within the energy that
    /// this lag can hide, the power samples decide which window gets it.
    fn correct_for_lag(
        &mut self,
        increase_j: f64,
        integrated_j: Option<f64>,
        latest_w: Option<f64>,
    ) -> f64 {
        let min_j = increase_j - self.lead_j;
        let max_j = min_j + latest_w.unwrap_or(0.0) * UPDATE_PERIOD.as_secs_f64();
        let joules = integrated_j.unwrap_or(min_j).min(max_j).max(min_j).max(0.0);
        self.lead_j = joules - min_j;
        joules
    }

    /// Takes the window's samples, filling each missing one from its neighbour. Returns `None`
    /// unless most are present.
    fn take_watts(&mut self) -> Option<Vec<f64>> {
        let ticks = std::mem::take(&mut self.watts);
        let mut previous = *ticks.iter().flatten().next()?;
        (2 * ticks.iter().flatten().count() > ticks.len()).then(|| {
            let fill = |watts: Option<f64>| {
                previous = watts.unwrap_or(previous);
                previous
            };
            ticks.into_iter().map(fill).collect()
        })
    }

    /// Adds a window to the totals, and returns a warning if the counter and the samples disagree.
    fn compare(
        &mut self,
        name: &str,
        seconds: f64,
        counted_j: f64,
        integrated_j: f64,
    ) -> Option<SensorWarning> {
        let totals = &mut self.compared;
        totals.seconds += seconds;
        totals.counted_j += counted_j;
        totals.integrated_j += integrated_j;
        let difference_j = (totals.counted_j - totals.integrated_j).abs();
        let disagree = difference_j > TOLERANCE * totals.integrated_j;
        (totals.seconds >= MIN_COMPARED_SECONDS && disagree).then(|| SensorWarning::Mismatch {
            sensor: name.to_owned(),
            counted_j: totals.counted_j,
            integrated_j: totals.integrated_j,
        })
    }
}

#[cfg(test)]
mod tests {
    use candle_meter_record::FindingCode;
    use candle_meter_record::clock::Instant;

    use super::*;

    /// The joules of one-second windows at 100 W that end at these counts, and the warnings' codes.
    fn reconcile(counts: &[Option<f64>], tick: Nanos) -> (Vec<Option<f64>>, Vec<FindingCode>) {
        let (mut reconciler, mut warnings) = (Reconciler::default(), Vec::new());
        reconciler.start(Some(1000.0));
        let end_window = |(index, &count)| {
            let window = FinishedWindow {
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
                    .end_window("gpu0", &window, count, &mut warnings)?
                    .joules,
            )
        };
        let joules = counts.iter().enumerate().map(end_window).collect();
        (joules, warnings.iter().map(SensorWarning::code).collect())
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
