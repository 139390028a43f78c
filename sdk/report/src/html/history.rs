//! A run over time, thinned to what a chart can show.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_meter_record::{DEFAULT_PHASE, Nanos, Number, Phase, Record, Sink};
use serde::Serialize;

/// A series has between half this many points and this many, however long the run.
const MAX_POINTS: usize = 1000;
/// Steps of further phases, and further sensors, are not drawn.
const MAX_SERIES: usize = 12;

/// Times are seconds from the start of the run.
#[derive(Default, Serialize)]
pub(super) struct History {
    /// Of the training steps or, in a run that has none, of the default phase's.
    step_ms: Series,
    predicted_step_ms: Series,
    /// The forecasts of the whole run's length, each with its interval.
    predicted_s: Series,
    /// Of the training steps, and the mean of each stay in another phase.
    loss: BTreeMap<Arc<str>, Series>,
    /// By sensor.
    power_w: Vec<(String, Series)>,
    /// The start and the end of the stays in each phase.
    phases: BTreeMap<Arc<str>, Vec<[f64; 2]>>,
    #[serde(skip)]
    trains: bool,
    /// The sum and the number of the losses in each open stay that does not train.
    #[serde(skip)]
    unfinished: BTreeMap<Arc<str>, (f64, f64)>,
}

/// Each point stands for `stride` values, which doubles whenever there are too many.
#[derive(Clone, Default, Serialize)]
#[serde(into = "[Vec<f32>; 4]")]
struct Series {
    points: Vec<Point>,
    stride: u64,
}

#[derive(Clone, Copy)]
struct Point {
    count: u64,
    sum_s: f64,
    sum: f64,
    low: f64,
    high: f64,
}

impl Sink for History {
    fn record(&mut self, record: &Record) {
        match record {
            Record::Step(step) => {
                let end = step.extent().end_ns;
                if step.training && !std::mem::replace(&mut self.trains, true) {
                    self.step_ms = Series::default();
                }
                if step.training || (!self.trains && *step.phase == *DEFAULT_PHASE) {
                    self.step_ms.add(end, [step.parts.total().as_millis(); 3]);
                }
                if let Some(Number(loss)) = step.values.loss {
                    match step.training || *step.phase == *DEFAULT_PHASE {
                        true => self.add_loss(DEFAULT_PHASE, end, loss),
                        false => {
                            let (sum, steps) =
                                self.unfinished.entry(step.phase.clone()).or_default();
                            (*sum, *steps) = (*sum + loss, *steps + 1.0);
                        }
                    }
                }
            }
            Record::Sensor(sensor) if self.power_w.len() < MAX_SERIES => {
                let name = format!("{}, {}", sensor.name, sensor.basis.name());
                self.power_w.push((name, Series::default()));
            }
            Record::Window(window) => {
                let (start, duration) = (window.start_ns, window.duration());
                for ((_, series), reading) in self.power_w.iter_mut().zip(&window.readings) {
                    let watts = reading
                        .as_ref()
                        .map_or(f64::NAN, |it| it.joules / duration.as_secs());
                    series.add(start + Nanos(duration.0 / 2), [watts; 3]);
                }
            }
            Record::Forecast(forecast) => {
                let step_ms = forecast.step_s.map(|it| it.map(|seconds| 1e3 * seconds));
                for (series, estimate) in [
                    (&mut self.predicted_step_ms, step_ms),
                    (&mut self.predicted_s, forecast.duration_s),
                ] {
                    if let Some(it) = estimate {
                        series.add(forecast.at_ns, [it.value, it.low, it.high]);
                    }
                }
            }
            Record::Phase(stay) => self.add_stay(stay),
            _ => {}
        }
    }
}

impl History {
    fn add_loss(&mut self, phase: &str, time: Nanos, loss: f64) {
        if self.loss.len() < MAX_SERIES || self.loss.contains_key(phase) {
            self.loss
                .entry(phase.into())
                .or_default()
                .add(time, [loss; 3]);
        }
    }

    fn add_stay(&mut self, stay: &Phase) {
        let ran = stay.interval();
        if let Some((sum, steps)) = self.unfinished.remove(&stay.path) {
            self.add_loss(&stay.path, ran.end_ns, sum / steps);
        }
        if self.phases.len() < MAX_SERIES || self.phases.contains_key(&stay.path) {
            let stays = self.phases.entry(stay.path.clone()).or_default();
            stays.push([ran.start_ns, ran.end_ns].map(Nanos::as_secs));
            if stays.len() > MAX_POINTS {
                // The longest are the ones that can be seen.
                stays.sort_by(|a, b| (b[1] - b[0]).total_cmp(&(a[1] - a[0])));
                stays.truncate(MAX_POINTS / 2);
            }
        }
    }
}

impl Series {
    /// A value that is not finite makes a gap.
    fn add(&mut self, time: Nanos, [sum, low, high]: [f64; 3]) {
        let point = Point {
            count: 1,
            sum_s: time.as_secs(),
            sum,
            low,
            high,
        };
        match self.points.last_mut() {
            Some(last) if last.count < self.stride => *last = last.with(point),
            _ => self.points.push(point),
        }
        if self.points.len() > MAX_POINTS {
            let pairs = self.points.chunks(2);
            self.points = pairs
                .filter_map(|it| it.iter().copied().reduce(Point::with))
                .collect();
            self.stride = 2 * self.stride.max(1);
        }
    }
}

impl Point {
    fn with(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            sum_s: self.sum_s + other.sum_s,
            sum: self.sum + other.sum,
            low: self.low.min(other.low),
            high: self.high.max(other.high),
        }
    }
}

/// Times, means, least and most, in order of time.
impl From<Series> for [Vec<f32>; 4] {
    fn from(Series { points, .. }: Series) -> Self {
        let mut rows: Vec<_> = points
            .iter()
            .map(|it| {
                let count = it.count as f64;
                [it.sum_s / count, it.sum / count, it.low, it.high]
            })
            .collect();
        rows.sort_by(|a, b| a[0].total_cmp(&b[0]));
        std::array::from_fn(|column| rows.iter().map(|row| row[column] as f32).collect())
    }
}
