//! The schedules on which a benchmark's requests arrive.

use std::time::Duration;

use candle_meter_analysis::cell;

#[derive(Clone, Copy, Debug)]
pub(super) enum Arrivals {
    BackToBack,
    /// This many requests at once, at this interval. Bursts of one are a fixed rate.
    Bursts(usize, Duration),
    /// A Poisson process with this mean interval.
    Random(Duration),
}

impl Arrivals {
    /// Each request's arrival after the first's, or `None` if they are back to back. The times are
    /// the same in every run, so that runs can be compared.
    pub(super) fn times(self) -> impl Iterator<Item = Option<Duration>> {
        let (mut random, mut now) = (fastrand::Rng::with_seed(0), Duration::ZERO);
        (0..).map(move |index: usize| {
            now += match self {
                Self::BackToBack => return None,
                _ if index == 0 => Duration::ZERO,
                Self::Bursts(size, interval) if index.is_multiple_of(size) => interval,
                Self::Bursts(..) => Duration::ZERO,
                Self::Random(mean) => mean.mul_f64(-(1.0 - random.f64()).ln()),
            };
            Some(now)
        })
    }

    pub(super) fn describe(self) -> Option<String> {
        let time = |interval: Duration| cell::duration(interval.as_secs_f64());
        match self {
            Self::BackToBack => None,
            Self::Bursts(1, interval) => Some(format!("one every {}", time(interval))),
            Self::Bursts(size, interval) => {
                Some(format!("{size} at once every {}", time(interval)))
            }
            Self::Random(mean) => Some(format!("at random, {} apart on average", time(mean))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bursts_come_together_and_random_gaps_are_exponential() {
        let second = Duration::from_secs(1);
        let bursts = Arrivals::Bursts(2, second).times().take(5).flatten();
        assert_eq!(
            bursts.map(|time| time.as_secs()).collect::<Vec<_>>(),
            [0, 0, 1, 1, 2]
        );

        let times: Vec<_> = Arrivals::Random(second)
            .times()
            .take(10_001)
            .flatten()
            .collect();
        let long_gaps = times
            .windows(2)
            .filter(|pair| pair[1] - pair[0] > second)
            .count();
        assert!((times[10_000].as_secs_f64() / 1e4 - 1.0).abs() < 0.03);
        assert!((long_gaps as f64 / 1e4 - (-1f64).exp()).abs() < 0.02);
    }
}
