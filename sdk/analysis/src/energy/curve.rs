//! Each sensor's energy over time, in memory that grows only with the logarithm of the run.

use candle_meter_record::{Interval, Nanos, Reading, Window};

/// Neighbours are merged once they are this many times as old as they are long. What asks about
/// the distant past is a phase that began then, so its edge is off by this part of its length.
const AGE_OVER_LENGTH: u64 = 1000;
pub(super) const FIRST_THINNING_AT: usize = 1 << 12;

/// Whether `span` is so far in the past that what is inside it need not be told apart.
pub(super) fn is_old(span: Interval, now: Nanos) -> bool {
    span.duration().0 <= (now - span.end_ns).0 / AGE_OVER_LENGTH
}

/// One sensor's energy, with the time in which it was read.
#[derive(Clone, Copy, Default)]
pub(super) struct Amount {
    pub(super) joules: f64,
    pub(super) seconds: f64,
}

impl Amount {
    pub(super) fn known_j(self) -> Option<f64> {
        (self.seconds > 0.0).then_some(self.joules)
    }

    pub(super) fn watts(self) -> Option<f64> {
        Some(self.known_j()? / self.seconds)
    }
}

/// What was drawn in some time.
#[derive(Clone, Default)]
pub(super) struct Draw {
    /// By sensor.
    pub(super) amounts: Vec<Amount>,
    /// The highest reading of all sensors together.
    pub(super) peak_w: Option<f64>,
}

impl Draw {
    pub(super) fn of(&self, sensor: usize) -> Amount {
        self.amounts.get(sensor).copied().unwrap_or_default()
    }

    pub(super) fn joules(&self) -> Option<f64> {
        self.sum(Amount::known_j)
    }

    pub(super) fn watts(&self) -> Option<f64> {
        self.sum(Amount::watts)
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.add_part(other, 1.0);
        self.peak_w = higher(self.peak_w, other.peak_w);
    }

    pub(super) fn add_part(&mut self, other: &Self, part: f64) {
        let sensors = self.amounts.len().max(other.amounts.len());
        self.amounts.resize(sensors, Amount::default());
        for (sum, amount) in self.amounts.iter_mut().zip(&other.amounts) {
            sum.joules += part * amount.joules;
            sum.seconds += part * amount.seconds;
        }
    }

    fn sum(&self, figure: impl Fn(Amount) -> Option<f64>) -> Option<f64> {
        self.amounts
            .iter()
            .copied()
            .filter_map(figure)
            .reduce(|a, b| a + b)
    }
}

pub(super) fn higher(a: Option<f64>, b: Option<f64>) -> Option<f64> {
    a.into_iter().chain(b).reduce(f64::max)
}

/// The readings can all be below a mean: a counter also sees what falls between them, and those at
/// a phase's edges do not count as its peak. The power has still been as high as the mean.
pub(super) fn peak_at_least(reading_w: Option<f64>, mean_w: Option<f64>) -> Option<f64> {
    reading_w.and(higher(reading_w, mean_w))
}

#[derive(Default)]
pub(super) struct Curve {
    segments: Vec<(Interval, Draw)>,
    length_when_thinned: usize,
}

impl Curve {
    pub(super) fn end(&self) -> Nanos {
        self.segments
            .last()
            .map_or(Nanos::ZERO, |(span, _)| span.end_ns)
    }

    /// Appends a window, and returns its sum. A tick under `shortest_tick` is too noisy for a peak.
    pub(super) fn extend(&mut self, window: &Window, shortest_tick: Nanos) -> Draw {
        let shape = |reading: &Option<Reading>| Some(Shape::new(reading.as_ref()?, window));
        let shapes: Vec<_> = window.readings.iter().map(shape).collect();
        let (mut start, mut whole) = (window.start_ns, Draw::default());
        for (index, &tick) in window.ticks_ns.iter().enumerate() {
            let amount = |shape: &Option<Shape>| match shape {
                Some(shape) => Amount {
                    joules: shape.watts[index] * shape.gain * tick.as_secs(),
                    seconds: tick.as_secs(),
                },
                None => Amount::default(),
            };
            let readings = shapes.iter().flatten().map(|shape| shape.watts[index]);
            let draw = Draw {
                amounts: shapes.iter().map(amount).collect(),
                peak_w: readings
                    .reduce(|a, b| a + b)
                    .filter(|_| tick >= shortest_tick),
            };
            whole.add(&draw);
            self.segments.push((Interval::lasting(start, tick), draw));
            start += tick;
        }
        if self.segments.len() > FIRST_THINNING_AT.max(2 * self.length_when_thinned) {
            self.thin();
        }
        whole
    }

    /// Adds what was drawn in `interval` to `sum`. Readings that began before `peak_from` may still
    /// show the load before it, so they do not count as its peak.
    pub(super) fn read(&self, interval: Interval, peak_from: Nanos, sum: &mut Draw) {
        let first = (self.segments).partition_point(|(span, _)| span.end_ns <= interval.start_ns);
        let segments = self.segments[first..].iter();
        for (span, draw) in segments.take_while(|(span, _)| span.start_ns < interval.end_ns) {
            let part =
                span.overlap(interval).as_secs() / span.duration().as_secs().max(f64::EPSILON);
            sum.add_part(draw, part);
            if span.start_ns >= peak_from && span.end_ns <= interval.end_ns {
                sum.peak_w = higher(sum.peak_w, draw.peak_w);
            }
        }
    }

    fn thin(&mut self) {
        let now = self.end();
        self.segments.dedup_by(|(next, next_draw), (span, draw)| {
            let both = Interval {
                end_ns: next.end_ns,
                ..*span
            };
            let merges = is_old(both, now);
            if merges {
                *span = both;
                draw.add(next_draw);
            }
            merges
        });
        self.length_when_thinned = self.segments.len();
    }
}

/// A window's power in each tick, and what scales it to the window's energy.
struct Shape {
    watts: Vec<f64>,
    gain: f64,
}

impl Shape {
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
        let mut curve = Curve::default();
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

        let (mut phase, since_edge) = (Draw::default(), Nanos((SECONDS - edge) * second));
        let interval = Interval::lasting(Nanos(edge * second), since_edge);
        curve.read(interval, interval.start_ns, &mut phase);
        assert!((phase.watts().unwrap() - 100.0).abs() < 0.1);
        assert_eq!(phase.peak_w, Some(100.0));
    }
}
