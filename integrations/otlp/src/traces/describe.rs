//! The names, times and attributes of a trace's spans.

use std::sync::Arc;
use std::time::Duration;

use candle_meter_analysis::{LayerCall, Span};
use candle_meter_record::{Basis, Clock, Interval, Nanos, Number, Run};
use jiff::Timestamp;
use opentelemetry::trace::SpanContext;
use opentelemetry::{Array, KeyValue, Value};

use super::StepTrace;
use crate::attributes::{self, BASIS, PART, PHASE, STEP_KIND, count, text};

/// A step has no more of the run's tags, nor of the program's own numbers. Stores and SDKs keep 128
/// attributes of a span.
pub(super) const MAX_LABELS: usize = 32;

pub(crate) struct Described {
    pub(crate) name: String,
    /// By its place in the trace. The step is the first, and has none.
    pub(crate) parent: Option<usize>,
    pub(crate) start: Timestamp,
    pub(crate) end: Timestamp,
    pub(crate) attributes: Vec<KeyValue>,
    pub(crate) links: Vec<SpanContext>,
}

pub(crate) struct Describer {
    started: Timestamp,
    of_every_step: Vec<KeyValue>,
    link: Option<SpanContext>,
}

impl Describer {
    pub(crate) fn new(run: &Run, started: Timestamp, link: Option<SpanContext>) -> Self {
        let clock = if run.clock == Clock::Device {
            "device"
        } else {
            "host"
        };
        let mut of_every_step = attributes::identity(run).to_vec();
        of_every_step.push(text("candle_meter.device", &run.device));
        of_every_step.push(KeyValue::new("candle_meter.clock", clock));
        of_every_step.extend(run.job.id.as_ref().map(|id| text("candle_meter.job", id)));
        of_every_step.extend(
            run.job
                .local_rank
                .map(|rank| count("candle_meter.local_rank", rank)),
        );
        for (key, value) in run.tags.iter().take(MAX_LABELS) {
            let key = Arc::<str>::from(format!("candle_meter.tag.{key}"));
            of_every_step.push(KeyValue::new(key, Arc::<str>::from(&**value)));
        }
        Self {
            started,
            of_every_step,
            link,
        }
    }

    /// The step, and then each span after its parent.
    pub(crate) fn describe<'a>(&'a self, trace: &'a StepTrace) -> impl Iterator<Item = Described> {
        let current = trace.step.traceparent.as_ref();
        let current = current.and_then(|parent| crate::links::parse(parent, String::new()));
        let step = Described {
            links: current.into_iter().chain(self.link.clone()).collect(),
            ..self.span("step", None, trace.step.extent(), self.of_step(trace))
        };
        let mut enclosing = vec![0];
        let inside = trace.spans.iter().zip(1..).map(move |(span, index)| {
            enclosing.truncate(span.depth + 1);
            let parent = enclosing.last().copied();
            enclosing.push(index);
            self.span(span.name(), parent, span.ran, of_span(span, trace))
        });
        std::iter::once(step).chain(inside)
    }

    fn span(
        &self,
        name: &str,
        parent: Option<usize>,
        ran: Interval,
        attributes: Vec<KeyValue>,
    ) -> Described {
        let at = |time: Nanos| {
            self.started
                .checked_add(Duration::from_nanos(time.0))
                .unwrap_or(Timestamp::MAX)
        };
        Described {
            name: name.to_owned(),
            parent,
            start: at(ran.start_ns),
            end: at(ran.end_ns),
            attributes,
            links: Vec::new(),
        }
    }

    fn of_step(&self, trace: &StepTrace) -> Vec<KeyValue> {
        let (step, values) = (&trace.step, &trace.step.values);
        let mut all = self.of_every_step.clone();
        all.extend([
            KeyValue::new(PHASE, step.phase.clone()),
            count("candle_meter.step.index", step.index),
            KeyValue::new(STEP_KIND, step.sort().kind()),
            KeyValue::new("candle_meter.step.slow", step.slow),
            KeyValue::new("candle_meter.step.detailed", !step.calls.is_empty()),
        ]);
        all.extend(step.parts.each().into_iter().filter_map(|(part, time)| {
            Some(KeyValue::new(
                format!("candle_meter.step.{}_ms", part.name()),
                time?.as_millis(),
            ))
        }));
        all.extend(trace.energy.into_iter().flat_map(energy));
        all.extend(
            values
                .samples
                .map(|samples| count("candle_meter.samples", samples)),
        );
        all.extend(
            values
                .tokens
                .map(|tokens| count("candle_meter.tokens", tokens)),
        );
        all.extend(
            values
                .loss
                .map(|Number(loss)| KeyValue::new("candle_meter.loss", loss)),
        );
        all.extend(
            (values.named.iter())
                .map(|(name, value)| KeyValue::new(format!("candle_meter.value.{name}"), value.0)),
        );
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

fn of_span(span: &Span, trace: &StepTrace) -> Vec<KeyValue> {
    let mut all = Vec::with_capacity(10);
    all.push(KeyValue::new(PART, span.part.name()));
    all.extend(
        span.joules
            .into_iter()
            .flat_map(|joules| energy((joules, Basis::Apportioned))),
    );
    all.extend(
        span.host
            .map(|host| KeyValue::new("candle_meter.host_ms", host.duration().as_millis())),
    );
    let Some(LayerCall {
        layer,
        index,
        activation_bytes,
    }) = &span.call
    else {
        return all;
    };

    all.push(KeyValue::new("candle_meter.layer.kind", layer.kind.clone()));
    all.extend(
        layer
            .parameters
            .map(|own| count("candle_meter.self_parameters", own)),
    );
    all.extend(activation_bytes.map(|bytes| count("candle_meter.activation_bytes", bytes)));
    if let Some(graph) = trace.step.calls[*index]
        .graph
        .as_ref()
        .filter(|graph| !graph.dtype.is_empty())
    {
        let shape = graph.shape.iter().map(|&size| size as i64).collect();
        all.push(KeyValue::new(
            "candle_meter.shape",
            Value::Array(Array::I64(shape)),
        ));
        all.push(KeyValue::new("candle_meter.dtype", graph.dtype.clone()));
    }
    all
}
