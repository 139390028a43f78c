//! Detects a step that is unusually slow for its phase, from a running mean and deviation.

use std::time::Duration;

/// The weight of each new step in the running means.
const GAIN: f64 = 1.0 / 8.0;
/// A slow step exceeds the mean by this many mean deviations, so that a periodic long step is not
/// slow.
const DEVIATIONS: f64 = 4.0;
/// A slow step also exceeds the mean by at least this fraction of it.
const MIN_EXCESS_SHARE: f64 = 0.5;
/// A slow step also exceeds the mean by more than the scheduler's usual noise.
const MIN_EXCESS_S: f64 = 0.001;

#[derive(Default)]
pub(crate) struct SlowStepDetector {
    mean_s: Option<f64>,
    deviation_s: f64,
}

impl SlowStepDetector {
    /// Adds the time of the next step after the warm-up, and returns whether it is slow.
    pub(crate) fn is_slow(&mut self, time: Duration) -> bool {
        let time_s = time.as_secs_f64();
        let Some(mean_s) = &mut self.mean_s else {
            (self.mean_s, self.deviation_s) = (Some(time_s), time_s / DEVIATIONS);
            return false;
        };
        let allowed_s = (DEVIATIONS * self.deviation_s)
            .max(MIN_EXCESS_SHARE * *mean_s)
            .max(MIN_EXCESS_S);
        // Capped, so that one very long stall does not hide the slow steps after it.
        let excess_s = (time_s - *mean_s).min(2.0 * allowed_s);
        *mean_s += GAIN * excess_s;
        self.deviation_s += GAIN * (excess_s.abs() - self.deviation_s);
        excess_s > allowed_s
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slow_steps(millis: impl Fn(u64) -> u64) -> Vec<u64> {
        let mut detector = SlowStepDetector::default();
        let is_slow = |&step: &u64| detector.is_slow(Duration::from_millis(millis(step)));
        (0..300).filter(is_slow).collect()
    }

    #[test]
    fn a_stall_is_slow_and_does_not_hide_the_next() {
        let millis = |step| match step {
            100 => 600_000,
            105 => 250,
            _ => 95 + step % 11,
        };
        assert_eq!(slow_steps(millis), [100, 105]);
    }

    #[test]
    fn a_periodic_or_lasting_change_soon_becomes_usual() {
        let periodic = slow_steps(|step| if step % 3 == 2 { 300 } else { 100 });
        assert!(periodic.iter().all(|&step| step < 20), "{periodic:?}");
        let slower = slow_steps(|step| if step < 100 { 100 } else { 500 });
        assert!(slower[0] == 100 && slower.len() < 6, "{slower:?}");
    }
}
