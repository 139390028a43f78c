//! Builds the spans of a step's trace: their names, times and attributes.

use std::sync::Arc;
use std::time::Duration;

use candle_meter_analysis::Span;
use candle_meter_record::{Basis, Clock, Interval, Nanos, Number, Run};
use jiff::Timestamp;
use opentelemetry::trace::SpanContext;
use opentelemetry::{Array, KeyValue, Value};

use super::step_trace::StepTrace;
use crate::attributes::{self, BASIS, PART, PHASE, STEP_KIND, count, text};

/// The most run tags, and the most recorded values, that a step's span carries. Backends and SDKs
/// keep only 128 attributes per span.
pub(super) const MAX_LABELS: usize = 32;

/// One span, before it is encoded for a collector or passed to a provider.
pub(crate) struct SpanData {
    pub(crate) name: String,
    /// The parent's index in the trace. The step's own span is first, and has no parent.
    pub(crate) parent: Option<usize>,
    pub(crate) start: Timestamp,
    pub(crate) end: Timestamp,
    pub(crate) attributes: Vec<KeyValue>,
    pub(crate) links: Vec<SpanContext>,
}

pub(crate) struct SpanFactory {
    started: Timestamp,
    /// The attributes of every step's span.
    common: Vec<KeyValue>,
    link: Option<SpanContext>,
}

impl SpanFactory {
    pub(crate) fn new(run: &Run, started: Timestamp, link: Option<SpanContext>) -> Self {
        let clock = if run.clock == Clock::Device {
            "device"
        } else {
            "host"
        };
        let mut common = attributes::identity(run).to_vec();
        common.push(text("candle_meter.device", &run.device));
        common.push(KeyValue::new("candle_meter.clock", clock));
        common.extend(run.job.id.as_ref().map(|id| text("candle_meter.job", id)));
        if let Some(rank) = run.job.local_rank {
            common.push(count("candle_meter.local_rank", rank));
        }
        for (key, value) in run.tags.iter().take(MAX_LABELS) {
            let key = Arc::<str>::from(format!("candle_meter.tag.{key}"));
            common.push(KeyValue::new(key, Arc::<str>::from(&**value)));
        }
        Self {
            started,
            common,
            link,
        }
    }

    /// The step's span, and then each span inside it, after its parent.
    pub(crate) fn spans<'a>(&'a self, trace: &'a StepTrace) -> impl Iterator<Item = SpanData> {
        let current = trace.step.traceparent.as_ref();
        let current = current.and_then(|parent| crate::links::parse(parent, String::new()));
        let step = SpanData {
            links: current.into_iter().chain(self.link.clone()).collect(),
            ..self.span(
                "step",
                None,
                trace.step.extent(),
                self.step_attributes(trace),
            )
        };
        let mut enclosing = vec![0];
        let inside = trace.spans.iter().zip(1..).map(move |(span, index)| {
            enclosing.truncate(span.depth + 1);
            let parent = enclosing.last().copied();
            enclosing.push(index);
            self.span(span.name(), parent, span.ran, span_attributes(span, trace))
        });
        std::iter::once(step).chain(inside)
    }

    fn span(
        &self,
        name: &str,
        parent: Option<usize>,
        ran: Interval,
        attributes: Vec<KeyValue>,
    ) -> SpanData {
        let at = |time: Nanos| {
            self.started
                .checked_add(Duration::from_nanos(time.0))
                .unwrap_or(Timestamp::MAX)
        };
        SpanData {
            name: name.to_owned(),
            parent,
            start: at(ran.start_ns),
            end: at(ran.end_ns),
            attributes,
            links: Vec::new(),
        }
    }

    fn step_attributes(&self, trace: &StepTrace) -> Vec<KeyValue> {
        let (step, values) = (&trace.step, &trace.step.values);
        let mut all = self.common.clone();
        all.extend([
            KeyValue::new(PHASE, step.phase.clone()),
            count("candle_meter.step.index", step.index),
            KeyValue::new(STEP_KIND, step.group().kind()),
            KeyValue::new("candle_meter.step.slow", step.slow),
            KeyValue::new("candle_meter.step.detailed", !step.calls.is_empty()),
        ]);
        for (part, time) in step.parts.each() {
            let key = format!("candle_meter.step.{}_ms", part.name());
            all.extend(time.map(|time| KeyValue::new(key, time.as_millis())));
        }
        all.extend(trace.energy.into_iter().flat_map(energy));
        if let Some(samples) = values.samples {
            all.push(count("candle_meter.samples", samples));
        }
        if let Some(tokens) = values.tokens {
            all.push(count("candle_meter.tokens", tokens));
        }
        if let Some(Number(loss)) = values.loss {
            all.push(KeyValue::new("candle_meter.loss", loss));
        }
        for (name, &Number(value)) in &values.named {
            all.push(KeyValue::new(format!("candle_meter.value.{name}"), value));
        }
        if trace.pruned_spans > 0 {
            all.push(count("candle_meter.pruned_spans", trace.pruned_spans));
        }
        all
    }
}

fn energy((joules, basis): (f64, Basis)) -> [KeyValue; 2] {
    [
        KeyValue::new("candle_meter.energy_j", joules),
        KeyValue::new(BASIS, basis.name()),
    ]
}

fn span_attributes(span: &Span, trace: &StepTrace) -> Vec<KeyValue> {
    let mut all = Vec::with_capacity(10);
    all.push(KeyValue::new(PART, span.part.name()));
    if let Some(joules) = span.joules {
        all.extend(energy((joules, Basis::Apportioned)));
    }
    if let Some(host) = span.host {
        let host_ms = host.duration().as_millis();
        all.push(KeyValue::new("candle_meter.host_ms", host_ms));
    }
    let Some(call) = &span.call else {
        return all;
    };

    let kind = call.layer.kind.clone();
    all.push(KeyValue::new("candle_meter.layer.kind", kind));
    if let Some(parameters) = call.layer.parameters {
        all.push(count("candle_meter.self_parameters", parameters));
    }
    if let Some(bytes) = call.activation_bytes {
        all.push(count("candle_meter.activation_bytes", bytes));
    }
    let graph = trace.step.calls[call.index].graph.as_ref();
    if let Some(graph) = graph.filter(|graph| !graph.dtype.is_empty()) {
        let shape = Array::I64(graph.shape.iter().map(|&size| size as i64).collect());
        all.push(KeyValue::new("candle_meter.shape", Value::Array(shape)));
        all.push(KeyValue::new("candle_meter.dtype", graph.dtype.clone()));
    }
    all
}
