//! Decides when metrics are exported.

use std::time::Duration;

use candle_meter_record::Nanos;

/// The specification's default. Hosted backends charge extra for more than one point a minute.
const DEFAULT_INTERVAL: Nanos = Nanos(60_000_000_000);
/// The default interval starts at this and doubles, so that a short run has a few points too.
const FIRST_INTERVAL: Nanos = Nanos(5_000_000_000);
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// Time for a request to be retried, and for the backend to ingest it.
const SLACK: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(crate) struct Schedule {
    /// The interval that the user set.
    chosen: Option<Nanos>,
    /// A program's own provider exports on its own schedule, so updating it often costs nothing.
    has_provider: bool,
}

impl Schedule {
    pub(crate) fn new(chosen: Option<Duration>, has_provider: bool) -> Self {
        let chosen = chosen.map(|interval| interval.max(MIN_INTERVAL).into());
        Self {
            chosen,
            has_provider,
        }
    }

    /// The time of the first snapshot after one at `elapsed`.
    pub(crate) fn next(self, elapsed: Nanos) -> Nanos {
        let gap = match self.chosen {
            Some(chosen) => chosen,
            None if self.has_provider => FIRST_INTERVAL,
            None if elapsed < DEFAULT_INTERVAL => {
                return (elapsed + elapsed).clamp(FIRST_INTERVAL, DEFAULT_INTERVAL);
            }
            None => DEFAULT_INTERVAL,
        };
        elapsed - Nanos(elapsed.0 % gap.0) + gap
    }

    /// The longest gap between the points that a backend has received, up to `elapsed`.
    pub(super) fn interval(self, elapsed: Nanos) -> Nanos {
        match self.chosen {
            Some(chosen) => chosen,
            None if self.has_provider => DEFAULT_INTERVAL,
            None => Nanos(elapsed.0 / 2).clamp(FIRST_INTERVAL, DEFAULT_INTERVAL),
        }
    }

    /// How long a backend should wait for the next snapshot before it assumes that the process
    /// died.
    pub(super) fn silence_s(self) -> f64 {
        2.0 * self.chosen.unwrap_or(DEFAULT_INTERVAL).as_secs() + SLACK.as_secs_f64()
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
