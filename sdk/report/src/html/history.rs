//! Collects the time series for the HTML report's charts, downsampled to what a chart can show.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_meter_record::{DEFAULT_PHASE, Nanos, Number, Phase, Record, RecordSink};
use serde::Serialize;

/// A series has between half this many points and this many, however long the run.
const MAX_POINTS: usize = 1000;
/// Steps of further phases, and further sensors, are not drawn.
const MAX_SERIES: usize = 12;

/// A run's time series. Times are seconds from the start of the run.
#[derive(Default, Serialize)]
pub(super) struct History {
    /// The time of the training steps or, in a run that has none, of the default phase's steps.
    step_ms: Series,
    predicted_step_ms: Series,
    /// The forecasts of the whole run's length, each with its interval.
    predicted_s: Series,
    /// The loss of each training step, and the mean loss of each visit to another phase.
    loss: BTreeMap<Arc<str>, Series>,
    /// The power of each sensor, with its label.
    power_w: Vec<(String, Series)>,
    /// The start and end of each visit to each phase.
    phases: BTreeMap<Arc<str>, Vec<[f64; 2]>>,
    #[serde(skip)]
    trains: bool,
    /// The sum and count of the losses in each open phase that does not train.
    #[serde(skip)]
    unfinished: BTreeMap<Arc<str>, (f64, f64)>,
}

/// A downsampled series. Each point represents `stride` values, which doubles whenever there are
/// too many points.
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

impl RecordSink for History {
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
                        .map_or(f64::NAN, |reading| reading.joules / duration.as_secs());
                    series.add(start + Nanos(duration.0 / 2), [watts; 3]);
                }
            }
            Record::Forecast(forecast) => {
                let step_ms = forecast
                    .step_s
                    .map(|step_s| step_s.map(|seconds| 1e3 * seconds));
                for (series, estimate) in [
                    (&mut self.predicted_step_ms, step_ms),
                    (&mut self.predicted_s, forecast.duration_s),
                ] {
                    if let Some(estimate) = estimate {
                        series.add(
                            forecast.at_ns,
                            [estimate.value, estimate.low, estimate.high],
                        );
                    }
                }
            }
            Record::Phase(visit) => self.add_visit(visit),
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

    fn add_visit(&mut self, visit: &Phase) {
        let ran = visit.interval();
        if let Some((sum, steps)) = self.unfinished.remove(&visit.path) {
            self.add_loss(&visit.path, ran.end_ns, sum / steps);
        }
        if self.phases.len() < MAX_SERIES || self.phases.contains_key(&visit.path) {
            let visits = self.phases.entry(visit.path.clone()).or_default();
            visits.push([ran.start_ns, ran.end_ns].map(Nanos::as_secs));
            if visits.len() > MAX_POINTS {
                // Keep the longest, which are the ones that can be seen.
                visits.sort_by(|a, b| (b[1] - b[0]).total_cmp(&(a[1] - a[0])));
                visits.truncate(MAX_POINTS / 2);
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
                .filter_map(|pair| pair.iter().copied().reduce(Point::with))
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

/// The columns of a chart: times, means, minima and maxima, in order of time.
impl From<Series> for [Vec<f32>; 4] {
    fn from(Series { points, .. }: Series) -> Self {
        let mut rows: Vec<_> = points
            .iter()
            .map(|point| {
                let count = point.count as f64;
                [
                    point.sum_s / count,
                    point.sum / count,
                    point.low,
                    point.high,
                ]
            })
            .collect();
        rows.sort_by(|a, b| a[0].total_cmp(&b[0]));
        std::array::from_fn(|column| rows.iter().map(|row| row[column] as f32).collect())
    }
}
