//! [`Curve`], a series of any length that is downsampled to what a chart can show.

use serde::{Serialize, Serializer};

/// A curve has between half this many points and this many, however long the run.
const MAX_POINTS: usize = 1000;

/// A moment of a run.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Position {
    /// The time since its start.
    pub seconds: f64,
    /// The number of the latest training step.
    pub step: f64,
}

/// The mean of some values that follow each other.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    /// Their mean position.
    pub at: Position,
    /// If it is not finite, the curve has a gap here.
    pub mean: f64,
    low: f64,
    high: f64,
}

/// Each of its points stands for `stride` values, which doubles whenever there are too many points.
#[derive(Clone, Debug, Default)]
pub struct Curve {
    sums: Vec<Sum>,
    stride: u64,
    latest: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
struct Sum {
    count: u64,
    seconds: f64,
    steps: f64,
    values: f64,
    low: f64,
    high: f64,
}

impl Curve {
    pub(crate) fn add(&mut self, at: Position, value: f64) {
        self.add_interval(at, [value; 3]);
    }

    pub(crate) fn add_interval(&mut self, at: Position, [value, low, high]: [f64; 3]) {
        let sum = Sum {
            count: 1,
            seconds: at.seconds,
            steps: at.step,
            values: value,
            low,
            high,
        };
        self.latest = Some(value);
        match self.sums.last_mut() {
            Some(last) if last.count < self.stride => *last = last.with(sum),
            _ => self.sums.push(sum),
        }
        self.shorten(MAX_POINTS);
    }

    /// Merges neighbours until there are at most so many `points`.
    pub(crate) fn shorten(&mut self, points: usize) {
        while self.sums.len() > points.max(1) {
            let pairs = self.sums.chunks(2);
            self.sums = pairs
                .filter_map(|pair| pair.iter().copied().reduce(Sum::with))
                .collect();
            self.stride = 2 * self.stride.max(1);
        }
    }

    /// The last value, which is no mean.
    pub fn latest(&self) -> Option<f64> {
        self.latest
    }

    /// In order of time.
    pub fn points(&self) -> Vec<Point> {
        let mut points: Vec<_> = self.sums.iter().map(Sum::mean).collect();
        points.sort_by(|a, b| a.at.seconds.total_cmp(&b.at.seconds));
        points
    }
}

impl Sum {
    fn with(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            seconds: self.seconds + other.seconds,
            steps: self.steps + other.steps,
            values: self.values + other.values,
            low: self.low.min(other.low),
            high: self.high.max(other.high),
        }
    }

    fn mean(&self) -> Point {
        let count = self.count as f64;
        Point {
            at: Position {
                seconds: self.seconds / count,
                step: self.steps / count,
            },
            mean: self.values / count,
            low: self.low,
            high: self.high,
        }
    }
}

/// As the columns of a chart. The bounds are left out if they are the means.
impl Serialize for Curve {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Columns {
            seconds: Vec<f32>,
            step: Vec<f32>,
            mean: Vec<f32>,
            bounds: Option<[Vec<f32>; 2]>,
        }

        let points = self.points();
        let column =
            |figure: fn(&Point) -> f64| points.iter().map(|point| figure(point) as f32).collect();
        let has_bounds = points.iter().any(|point| point.low < point.high);
        Columns {
            seconds: column(|point| point.at.seconds),
            step: column(|point| point.at.step),
            mean: column(|point| point.mean),
            bounds: has_bounds.then(|| [column(|point| point.low), column(|point| point.high)]),
        }
        .serialize(serializer)
    }
}
