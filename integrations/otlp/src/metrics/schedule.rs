//! When metrics are sent.

use std::time::Duration;

use candle_meter_record::Nanos;

/// The specification's default. Hosted stores bill a series again for each further point in a minute.
const DEFAULT: Nanos = Nanos(60_000_000_000);
/// So that a short run has a few points too, the default starts at this and doubles.
const FIRST: Nanos = Nanos(5_000_000_000);
const LEAST: Duration = Duration::from_millis(100);
/// For a request that has to be tried again, and for the store to take it in.
const SLACK: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(crate) struct Schedule {
    chosen: Option<Nanos>,
    /// A program's own provider sends when it likes, and costs nothing to keep up to date.
    has_provider: bool,
}

impl Schedule {
    pub(crate) fn new(chosen: Option<Duration>, has_provider: bool) -> Self {
        let chosen = chosen.map(|interval| interval.max(LEAST).into());
        Self {
            chosen,
            has_provider,
        }
    }

    /// The time of the first snapshot after one at `elapsed`.
    pub(crate) fn next(self, elapsed: Nanos) -> Nanos {
        let gap = match self.chosen {
            Some(chosen) => chosen,
            None if self.has_provider => FIRST,
            None if elapsed < DEFAULT => return (elapsed + elapsed).clamp(FIRST, DEFAULT),
            None => DEFAULT,
        };
        elapsed - Nanos(elapsed.0 % gap.0) + gap
    }

    /// The longest gap between a store's points, up to `elapsed`.
    pub(super) fn interval(self, elapsed: Nanos) -> Nanos {
        match self.chosen {
            Some(chosen) => chosen,
            None if self.has_provider => DEFAULT,
            None => Nanos(elapsed.0 / 2).clamp(FIRST, DEFAULT),
        }
    }

    /// How long after a snapshot a store that has had no other may take the process for dead.
    pub(super) fn silence_s(self) -> f64 {
        2.0 * self.chosen.unwrap_or(DEFAULT).as_secs() + SLACK.as_secs_f64()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_a_long_run_sends_once_a_minute_and_a_short_one_a_few_times() {
        let seconds = |schedule: Schedule| {
            let times = std::iter::successors(Some(Nanos::ZERO), |&time| Some(schedule.next(time)));
            times
                .take(8)
                .map(|time| time.as_secs() as u64)
                .collect::<Vec<_>>()
        };
        assert_eq!(
            seconds(Schedule::new(None, false)),
            [0, 5, 10, 20, 40, 60, 120, 180]
        );
        let chosen = Schedule::new(Some(Duration::from_secs(7)), false);
        assert_eq!(seconds(chosen), [0, 7, 14, 21, 28, 35, 42, 49]);
    }
}
