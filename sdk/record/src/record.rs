//! [`Record`], which is everything that can be known about a run, and [`RecordSink`], which consumes
//! records.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    AggregatedDetail, Checks, DeviceLimits, Finding, Forecast, Gradients, Graph, Health, Inference,
    Interval, Layer, LayerCost, LayerId, Memory, Nanos, Peak, PhasePeak, Run, Runtime, Sensor,
    Step, Window,
};

/// One fact about a run, and one line of its file.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "each variant's type is documented")]
#[allow(
    clippy::large_enum_variant,
    reason = "most records are steps, and a box would cost each an allocation"
)]
pub enum Record {
    Run(Box<Run>),
    Layer(Layer),
    Graph(Graph),
    Step(Step),
    #[serde(rename = "folded")]
    AggregatedDetail(Box<AggregatedDetail>),
    #[serde(rename = "loose_layers")]
    OutOfStepCalls(OutOfStepCalls),
    Phase(Phase),
    Sensor(Sensor),
    Window(Window),
    Forecast(Forecast),
    Finding(Finding),
    Gradients(Gradients),
    Health(Health),
    Checks(Checks),
    #[serde(rename = "account")]
    Memory(Memory),
    Peak(Peak),
    PhasePeak(PhasePeak),
    Limits(DeviceLimits),
    Runtime(Box<Runtime>),
    Inference(Inference),
    Dropped(Dropped),
    End(End),
}

impl Record {
    /// The record of this many dropped steps.
    pub fn dropped_steps(steps: u64) -> Self {
        Self::Dropped(Dropped {
            steps,
            ..Dropped::default()
        })
    }
}

/// A consumer of records, live or stored.
pub trait RecordSink {
    /// Takes the next record of the run.
    fn record(&mut self, record: &Record);
}

impl<F: FnMut(&Record)> RecordSink for F {
    fn record(&mut self, record: &Record) {
        self(record);
    }
}

/// Layer calls that were in a phase but outside its steps, summed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutOfStepCalls {
    /// The phase's path.
    pub phase: Arc<str>,
    /// The summed calls of each layer.
    pub costs: Vec<(LayerId, LayerCost)>,
}

/// One completed visit to a named phase.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Phase {
    /// Its name after those of the enclosing phases, joined by `/`.
    pub path: Arc<str>,
    /// When it began on the host, from the start of the run.
    pub start_ns: Nanos,
    /// How long it lasted on the run's clock, inner phases included.
    pub duration_ns: Nanos,
    /// When the device reached its start, if the run's clock is the device's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device_start_ns: Option<Nanos>,
    /// The reference load that ran in it, if the meter opened the phase to measure one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reference: Option<Reference>,
}

impl Phase {
    /// When its work ran.
    pub fn interval(&self) -> Interval {
        Interval::lasting(
            self.device_start_ns.unwrap_or(self.start_ns),
            self.duration_ns,
        )
    }
}

/// A steady load whose power is measured, as a reference for the rest of the run.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reference {
    /// No work at all.
    Idle,
    /// A layer of this kind, over and over.
    Kind(String),
}

/// Counts of what was lost since the previous such record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dropped {
    /// Whole steps.
    pub steps: u64,
    /// Layer calls on threads that the meter was not watching.
    pub layer_calls: u64,
    /// Spans that did not reach the collector. The run file has their steps regardless.
    #[serde(default)]
    pub spans: u64,
    /// Metric points that did not reach the collector.
    #[serde(default)]
    pub metric_points: u64,
}

impl std::ops::AddAssign for Dropped {
    fn add_assign(&mut self, other: Self) {
        self.steps = self.steps.saturating_add(other.steps);
        self.layer_calls = self.layer_calls.saturating_add(other.layer_calls);
        self.spans = self.spans.saturating_add(other.spans);
        self.metric_points = self.metric_points.saturating_add(other.metric_points);
    }
}

/// The end of a run that was neither killed nor ended by a panic. Only findings can follow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    /// From the start of the run to its end, on the host.
    pub duration_ns: Nanos,
    /// Whether the program called `finish`. One that returns an error only drops its meter.
    pub finished: bool,
}
