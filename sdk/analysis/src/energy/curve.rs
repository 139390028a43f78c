//! Each sensor's energy over time, in memory that grows only with the logarithm of the run.

use candle_meter_record::{Interval, Nanos, Reading, Window};

/// Neighbouring segments are merged once their age is this many times their length. Only a phase
/// that began back then reads them, so the error at its edge is at most its length divided by this.
const AGE_TO_LENGTH: u64 = 1000;
/// A list of segments is first downsampled at this length, and then whenever it has doubled.
pub(super) const MIN_SEGMENTS_TO_DOWNSAMPLE: usize = 1 << 12;

/// Whether `span` is old enough to be merged into one segment.
pub(super) fn is_old(span: Interval, now: Nanos) -> bool {
    span.duration().0 <= (now - span.end_ns).0 / AGE_TO_LENGTH
}

/// One sensor's energy, and the time that its readings cover.
#[derive(Clone, Copy, Default)]
pub(super) struct SensorEnergy {
    pub(super) joules: f64,
    pub(super) seconds: f64,
}

impl SensorEnergy {
    pub(super) fn known_j(self) -> Option<f64> {
        (self.seconds > 0.0).then_some(self.joules)
    }

    pub(super) fn watts(self) -> Option<f64> {
        Some(self.known_j()? / self.seconds)
    }
}

/// The energy that all sensors measured in some time.
#[derive(Clone, Default)]
pub(super) struct Consumption {
    /// One entry for each sensor, in order of declaration.
    pub(super) amounts: Vec<SensorEnergy>,
    /// The highest reading of all sensors together.
    pub(super) peak_w: Option<f64>,
}

impl Consumption {
    pub(super) fn of(&self, sensor: usize) -> SensorEnergy {
        self.amounts.get(sensor).copied().unwrap_or_default()
    }

    pub(super) fn joules(&self) -> Option<f64> {
        self.sum(SensorEnergy::known_j)
    }

    pub(super) fn watts(&self) -> Option<f64> {
        self.sum(SensorEnergy::watts)
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.add_part(other, 1.0);
        self.peak_w = higher(self.peak_w, other.peak_w);
    }

    pub(super) fn add_part(&mut self, other: &Self, part: f64) {
        let sensors = self.amounts.len().max(other.amounts.len());
        self.amounts.resize(sensors, SensorEnergy::default());
        for (sum, amount) in self.amounts.iter_mut().zip(&other.amounts) {
            sum.joules += part * amount.joules;
            sum.seconds += part * amount.seconds;
        }
    }

    fn sum(&self, figure: impl Fn(SensorEnergy) -> Option<f64>) -> Option<f64> {
        let known = self.amounts.iter().copied().filter_map(figure);
        known.reduce(|a, b| a + b)
    }
}

pub(super) fn higher(a: Option<f64>, b: Option<f64>) -> Option<f64> {
    a.into_iter().chain(b).reduce(f64::max)
}

/// The peak reading, raised to the mean if that is higher. All readings can be below the mean: an
/// energy counter also sees what happens between them, and readings at a phase's edges do not count
/// towards its peak.
pub(super) fn peak_at_least(reading_w: Option<f64>, mean_w: Option<f64>) -> Option<f64> {
    reading_w.and(higher(reading_w, mean_w))
}

/// Consecutive segments of time, each with its energy. Old segments are longer than recent ones.
#[derive(Default)]
pub(super) struct EnergyCurve {
    segments: Vec<(Interval, Consumption)>,
    length_after_downsampling: usize,
}

impl EnergyCurve {
    pub(super) fn end(&self) -> Nanos {
        self.segments
            .last()
            .map_or(Nanos::ZERO, |(span, _)| span.end_ns)
    }

    /// Appends a window, and returns its sum. A tick under `shortest_tick` is too noisy for a peak.
    pub(super) fn extend(&mut self, window: &Window, shortest_tick: Nanos) -> Consumption {
        let power = |reading: &Option<Reading>| Some(TickPower::new(reading.as_ref()?, window));
        let powers: Vec<_> = window.readings.iter().map(power).collect();
        let (mut start, mut whole) = (window.start_ns, Consumption::default());
        for (index, &tick) in window.ticks_ns.iter().enumerate() {
            let amount = |power: &Option<TickPower>| match power {
                Some(power) => SensorEnergy {
                    joules: power.watts[index] * power.gain * tick.as_secs(),
                    seconds: tick.as_secs(),
                },
                None => SensorEnergy::default(),
            };
            let readings = powers.iter().flatten().map(|power| power.watts[index]);
            let consumption = Consumption {
                amounts: powers.iter().map(amount).collect(),
                peak_w: readings
                    .reduce(|a, b| a + b)
                    .filter(|_| tick >= shortest_tick),
            };
            whole.add(&consumption);
            self.segments
                .push((Interval::lasting(start, tick), consumption));
            start += tick;
        }
        if self.segments.len() > MIN_SEGMENTS_TO_DOWNSAMPLE.max(2 * self.length_after_downsampling)
        {
            self.downsample();
        }
        whole
    }

    /// Adds the energy of `interval` to `sum`. Readings that began before `peak_from` may still
    /// show the earlier load, so they do not count towards the peak.
    pub(super) fn read(&self, interval: Interval, peak_from: Nanos, sum: &mut Consumption) {
        let first = (self.segments).partition_point(|(span, _)| span.end_ns <= interval.start_ns);
        let segments = self.segments[first..].iter();
        for (span, consumption) in segments.take_while(|(span, _)| span.start_ns < interval.end_ns)
        {
            let part =
                span.overlap(interval).as_secs() / span.duration().as_secs().max(f64::EPSILON);
            sum.add_part(consumption, part);
            if span.start_ns >= peak_from && span.end_ns <= interval.end_ns {
                sum.peak_w = higher(sum.peak_w, consumption.peak_w);
            }
        }
    }

    fn downsample(&mut self) {
        let now = self.end();
        self.segments
            .dedup_by(|(next, next_consumption), (span, consumption)| {
                let both = Interval {
                    end_ns: next.end_ns,
                    ..*span
                };
                let merges = is_old(both, now);
                if merges {
                    *span = both;
                    consumption.add(next_consumption);
                }
                merges
            });
        self.length_after_downsampling = self.segments.len();
    }
}

/// A sensor's power in each tick of a window, and the factor that scales it to the window's energy.
struct TickPower {
    watts: Vec<f64>,
    gain: f64,
}

impl TickPower {
    fn new(reading: &Reading, window: &Window) -> Self {
        match reading.integral(&window.ticks_ns) {
            Some(integral) if integral > 0.0 => Self {
                watts: reading.watts.iter().copied().map(f64::from).collect(),
                gain: reading.joules / integral,
            },
            _ => {
                let watts = reading.joules / window.duration().as_secs().max(f64::EPSILON);
                Self {
                    watts: vec![watts; window.ticks_ns.len()],
                    gain: 1.0,
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_takes_little_memory_and_an_old_edge_stays_sharp() {
        const SECONDS: u64 = 40_000;
        let (second, edge) = (1_000_000_000, 12_345);
        let mut curve = EnergyCurve::default();
        for start in 0..SECONDS {
            let window = Window {
                start_ns: Nanos(start * second),
                ticks_ns: vec![Nanos(second / 10); 10],
                readings: vec![Some(Reading {
                    joules: if start < edge { 400.0 } else { 100.0 },
                    ..Reading::default()
                })],
                ..Window::default()
            };
            curve.extend(&window, Nanos::ZERO);
        }
        assert!(curve.segments.len() < 25_000, "{}", curve.segments.len());

        let (mut phase, since_edge) = (Consumption::default(), Nanos((SECONDS - edge) * second));
        let interval = Interval::lasting(Nanos(edge * second), since_edge);
        curve.read(interval, interval.start_ns, &mut phase);
        assert!((phase.watts().unwrap() - 100.0).abs() < 0.1);
        assert_eq!(phase.peak_w, Some(100.0));
    }
}
