//! Pairs single steps with their layers, their operators and their energy, for the exporters.

mod operators;
mod spans;

use std::collections::VecDeque;
use std::sync::Arc;

use candle_meter_record::{Basis, DetailSums, Nanos, Record, RecordSink, Run, Step};

pub use self::operators::OperatorCall;
pub use self::spans::{LayerCall, Span};
use crate::energy::{EnergyTracker, StepPower};
use crate::layer_rows::{self, Layers};
use crate::{LayerSummary, OperatorSummary, operator_rows};

/// A step stops waiting for the sensors once the run has gone on without them for this long, plus
/// twice the longest window.
const SENSOR_TIMEOUT: Nanos = Nanos(5_000_000_000);
/// Steps also stop waiting once they hold this many entries in total, of about 100 bytes each.
const MAX_WAITING: usize = 1 << 18;

/// Holds each step back until the sensors' readings cover it, which takes one window.
#[derive(Default)]
pub struct Tracer {
    run: Run,
    layers: Layers,
    energy: EnergyTracker,
    waiting: VecDeque<Step>,
    waiting_entries: usize,
    latest: Nanos,
    longest_window: Nanos,
    ended: bool,
}

impl RecordSink for Tracer {
    fn record(&mut self, record: &Record) {
        match record {
            Record::Run(run) => self.run = Run::clone(run),
            Record::Layer(layer) => drop(self.layers.insert(layer.id, Arc::new(layer.clone()))),
            Record::Sensor(sensor) => self.energy.declare(sensor),
            Record::Window(window) => {
                self.longest_window = self.longest_window.max(window.duration());
                self.energy.add(window, &self.run);
            }
            Record::Phase(phase) => self.energy.add_reference_phase(phase),
            Record::Step(step) => {
                self.latest = self.latest.max(step.extent().end_ns);
                self.waiting_entries += entries(step);
                self.waiting.push_back(step.clone());
            }
            _ => {}
        }
    }
}

impl Tracer {
    /// Marks the end of the records, so that no step waits any longer.
    pub fn end(&mut self) {
        self.ended = true;
    }

    /// The oldest step, if it has nothing more to wait for.
    pub fn next_ready(&mut self) -> Option<Traced<'_>> {
        let should_not_wait =
            self.ended || self.run.grid.is_none() || self.waiting_entries > MAX_WAITING;
        let timeout = SENSOR_TIMEOUT + self.longest_window + self.longest_window;
        let read_until = self.energy.read_until().max(self.latest - timeout);
        let is_ready = |step: &mut Step| should_not_wait || step.extent().end_ns <= read_until;
        let step = self.waiting.pop_front_if(is_ready)?;
        self.waiting_entries -= entries(&step);
        Some(Traced {
            power: self.energy.step_power(&step),
            layers: &self.layers,
            step,
        })
    }
}

fn entries(step: &Step) -> usize {
    let operators = step.operators.as_ref();
    let operators = operators.map_or(0, |all| all.sums.entries() + all.spans.len() / 6);
    4 + step.calls.len() + step.timeline.len() + step.values.named.len() + operators
}

/// A step, with what is known of its layers and its energy.
pub struct Traced<'a> {
    /// The step's own record.
    pub step: Step,
    layers: &'a Layers,
    power: StepPower<'a>,
}

impl Traced<'_> {
    /// Its joules, and how they are known.
    pub fn energy(&self) -> Option<(f64, Basis)> {
        self.power.energy()
    }

    /// The spans in the step, each before the spans inside it. Empty if the step has no timeline.
    pub fn spans(&self) -> Vec<Span> {
        spans::nest(&self.step, self.layers, &self.power)
    }

    /// The operator calls in the step, in order. They are not among its spans, because there are
    /// too many for a tracing backend.
    pub fn operator_calls(&self) -> Vec<OperatorCall<'_>> {
        operators::calls(&self.step)
    }

    /// The layer table of this step alone. Empty if it has no detail.
    pub fn rows(&self) -> Vec<LayerSummary> {
        self.tables().0
    }

    /// The operator table of this step alone, with shapes. Empty if it has no operators.
    pub fn operators(&self) -> Vec<OperatorSummary> {
        self.tables().1
    }

    fn tables(&self) -> (Vec<LayerSummary>, Vec<OperatorSummary>) {
        let mut sums = DetailSums::default();
        sums.add_weighted(&self.step, 1);
        if sums.steps == 0 {
            return Default::default();
        }
        let mut rows = layer_rows::layers(self.layers, &sums.costs, 1, sums.split_steps);
        rows.extend(layer_rows::reserved(&sums.parts, 1, sums.split_steps > 0));
        let operators = operator_rows::add_to(&mut rows, self.layers, &sums.operators);
        self.power.share_among(&mut rows);
        (rows, operators)
    }
}
