//! Collects a run's curves, for the charts of the HTML report and of `watch`.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_meter_analysis::{VisitMeans, headline};
use candle_meter_record::{
    DEFAULT_PHASE, Finding, FindingCode, Forecast, LEARNING_RATE, Nanos, Phase, Record, RecordSink,
    Step, Window,
};
use serde::Serialize;

use crate::curve::{Curve, Position};

/// Further values are not drawn.
const MAX_VALUES: usize = 32;
/// Nor are further phases and sensors.
const MAX_LINES: usize = 12;
const MAX_VISITS: usize = 1000;

/// A run's curves.
#[derive(Clone, Default, Serialize)]
pub struct History {
    /// The time of the training steps or, in a run that has none, of the default phase's steps.
    pub step_ms: Curve,
    /// For the loss and each other value: that of each training step under the default phase, and its mean in
    /// each visit to another phase.
    pub values: BTreeMap<String, BTreeMap<Arc<str>, Curve>>,
    /// The power of each sensor, with its label.
    pub power_w: Vec<(String, Curve)>,
    /// The memory in use on the GPUs, or else the process's resident memory.
    pub memory_bytes: Curve,
    /// Which of those it is.
    pub is_gpu_memory: bool,
    predicted_step_ms: Curve,
    /// The forecasts of the whole run's length, each with its interval.
    predicted_s: Curve,
    /// The start and end of each visit to each phase.
    phases: BTreeMap<Arc<str>, Vec<[f64; 2]>>,
    #[serde(skip)]
    now: Position,
    #[serde(skip)]
    trains: bool,
    #[serde(skip)]
    first_non_finite_step: Option<f64>,
    /// The meter records it only when it changes.
    #[serde(skip)]
    learning_rate: Option<f64>,
    #[serde(skip)]
    open_visits: BTreeMap<Arc<str>, VisitMeans>,
    /// Where each code of a problem first came.
    #[serde(skip)]
    problems: BTreeMap<String, Position>,
}

impl RecordSink for History {
    fn record(&mut self, record: &Record) {
        match record {
            Record::Run(run) => self.now.step = run.first_step as f64,
            Record::Step(step) => self.add_step(step),
            Record::Sensor(sensor) if self.power_w.len() < MAX_LINES => {
                let name = format!("{}, {}", sensor.name, sensor.basis.name());
                self.power_w.push((name, Curve::default()));
            }
            Record::Window(window) => self.add_window(window),
            Record::Forecast(forecast) => self.add_forecast(forecast),
            Record::Phase(visit) => self.add_visit(visit),
            Record::Finding(finding) if headline(&finding.code).is_some() => {
                self.problems
                    .entry(finding.code.clone())
                    .or_insert(self.now);
            }
            _ => {}
        }
    }
}

impl History {
    /// Where a problem began, if that is known, or else where it was found.
    pub fn position_of(&self, finding: &Finding) -> Option<Position> {
        headline(&finding.code)?;
        let found = self.problems.get(&finding.code).copied();
        // A validation's steps have numbers of their own.
        let is_of_a_phase = finding.code == FindingCode::NonFiniteLoss
            && found.is_some_and(|found| {
                self.first_non_finite_step
                    .is_none_or(|step| step > found.step)
            });
        let Some(step) = finding
            .step
            .filter(|_| !is_of_a_phase)
            .map(|step| step as f64)
        else {
            return found;
        };
        let points = self.step_ms.points();
        let first_after = points
            .iter()
            .find(|point| point.at.step >= step)
            .or(points.last())?;
        Some(Position {
            step,
            ..first_after.at
        })
    }

    /// Only the step's time and the values, with so many `points` each.
    pub(crate) fn overview(&self, points: usize) -> Self {
        let mut overview = Self {
            step_ms: self.step_ms.clone(),
            values: self.values.clone(),
            ..Self::default()
        };
        let values = overview.values.values_mut().flat_map(BTreeMap::values_mut);
        values
            .chain([&mut overview.step_ms])
            .for_each(|curve| curve.shorten(points));
        overview
    }

    fn at(&self, time: Nanos) -> Position {
        Position {
            seconds: time.as_secs(),
            ..self.now
        }
    }

    fn add_step(&mut self, step: &Step) {
        if step.training && !std::mem::replace(&mut self.trains, true) {
            self.step_ms = Curve::default();
            self.values
                .values_mut()
                .for_each(|phases| drop(phases.remove(DEFAULT_PHASE)));
        }
        let is_in_default_phase = *step.phase == *DEFAULT_PHASE;
        if !step.training && !is_in_default_phase {
            return self
                .open_visits
                .entry(step.phase.clone())
                .or_default()
                .add(&step.values);
        }
        if !step.training && self.trains {
            return;
        }
        self.now = Position {
            seconds: step.extent().end_ns.as_secs(),
            step: step.index as f64,
        };
        self.step_ms.add(self.now, step.parts.total().as_millis());
        if step.values.loss.is_some_and(|loss| !loss.0.is_finite()) {
            self.first_non_finite_step.get_or_insert(self.now.step);
        }
        for (name, value) in step.values.each() {
            match name {
                LEARNING_RATE => self.learning_rate = Some(value),
                _ => self.add_value(name, DEFAULT_PHASE, self.now, value),
            }
        }
        if let Some(rate) = self.learning_rate {
            self.add_value(LEARNING_RATE, DEFAULT_PHASE, self.now, rate);
        }
    }

    fn add_value(&mut self, name: &str, phase: &str, at: Position, value: f64) {
        if let Some(curve) = self
            .values
            .get_mut(name)
            .and_then(|phases| phases.get_mut(phase))
        {
            return curve.add(at, value);
        }
        if self.values.len() < MAX_VALUES || self.values.contains_key(name) {
            let phases = self.values.entry(name.to_owned()).or_default();
            if phases.len() < MAX_LINES {
                phases.entry(phase.into()).or_default().add(at, value);
            }
        }
    }

    fn add_window(&mut self, window: &Window) {
        let duration = window.duration();
        let at = self.at(window.start_ns + Nanos(duration.0 / 2));
        for ((_, curve), reading) in self.power_w.iter_mut().zip(&window.readings) {
            curve.add(
                at,
                reading
                    .as_ref()
                    .map_or(f64::NAN, |reading| reading.joules / duration.as_secs()),
            );
        }
        let on_gpus = window
            .gpus()
            .filter_map(|gpu| gpu.memory_used_bytes)
            .reduce(u64::saturating_add);
        if on_gpus.is_some() && !std::mem::replace(&mut self.is_gpu_memory, true) {
            self.memory_bytes = Curve::default();
        }
        if let Some(bytes) = if self.is_gpu_memory {
            on_gpus
        } else {
            window.resident_bytes
        } {
            self.memory_bytes.add(at, bytes as f64);
        }
    }

    fn add_forecast(&mut self, forecast: &Forecast) {
        let at = self.at(forecast.at_ns);
        if let Some(step_s) = forecast.step_s {
            self.predicted_step_ms.add(at, 1e3 * step_s.value);
        }
        if let Some(length) = forecast.duration_s {
            self.predicted_s
                .add_interval(at, [length.value, length.low, length.high]);
        }
    }

    fn add_visit(&mut self, visit: &Phase) {
        let ran = visit.interval();
        for (name, mean) in self
            .open_visits
            .remove(&visit.path)
            .iter()
            .flat_map(VisitMeans::each)
        {
            self.add_value(name, &visit.path, self.at(ran.end_ns), mean);
        }
        if self.phases.len() < MAX_LINES || self.phases.contains_key(&visit.path) {
            let visits = self.phases.entry(visit.path.clone()).or_default();
            visits.push([ran.start_ns, ran.end_ns].map(Nanos::as_secs));
            if visits.len() > MAX_VISITS {
                // Keep the longest, which are the ones that can be seen.
                visits.sort_by(|a, b| (b[1] - b[0]).total_cmp(&(a[1] - a[0])));
                visits.truncate(MAX_VISITS / 2);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use candle_meter_record::{Number, Values};

    use super::*;

    #[test]
    fn a_nan_in_a_validation_is_marked_at_the_training_step_before_it() {
        let mut history = History::default();
        for (phase, index, loss) in [
            ("train", 40, 1.0),
            ("train", 41, 1.0),
            ("validation", 2, f64::NAN),
        ] {
            let values = Values {
                loss: Some(Number(loss)),
                ..Values::default()
            };
            history.record(&Record::Step(Step {
                index,
                phase: phase.into(),
                training: phase == "train",
                values,
                ..Step::default()
            }));
        }
        let finding = Finding::new(FindingCode::NonFiniteLoss, "").since(2);
        history.record(&Record::Finding(finding.clone()));
        assert_eq!(history.position_of(&finding).map(|at| at.step), Some(41.0));
    }
}
