//! Encodes spans and metric points as OTLP requests, each small enough for common servers.

use jiff::Timestamp;
use opentelemetry::KeyValue;
use opentelemetry::trace::SpanContext;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1 as common;
use opentelemetry_proto::tonic::metrics::v1::{
    self as metrics, AggregationTemporality, metric::Data, number_data_point,
};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{self as trace, SpanFlags, span};
use opentelemetry_proto::transform::common::tonic::Attributes;
use prost::Message;

use super::transport::{Body, Request};
use crate::attributes;
use crate::metrics::{BUCKETS_S, Kind, Point, Snapshot, Value};
use crate::traces::{SpanFactory, StepTrace};

/// gRPC servers accept 4 MiB by default, and some HTTP proxies only 1 MiB.
const MAX_REQUEST_BYTES: usize = 900_000;
/// An instrument with more points is split, so that each piece fits in a request.
const MAX_METRIC_POINTS: usize = 500;
const SAMPLED: u32 = 1;

pub(crate) struct Encoder {
    resource: Resource,
    scope: common::InstrumentationScope,
}

impl Encoder {
    pub(crate) fn new(resource: Vec<KeyValue>) -> Self {
        Self {
            resource: Resource {
                attributes: Attributes::from(resource).0,
                ..Resource::default()
            },
            scope: (attributes::scope(), None).into(),
        }
    }

    /// A trace may be split over several requests. The backend joins the pieces.
    pub(crate) fn traces(
        &self,
        traces: &[StepTrace],
        factory: &SpanFactory,
        max_spans: usize,
    ) -> Vec<Request> {
        let spans = traces.iter().flat_map(|trace| spans(trace, factory));
        let request = |spans: Vec<trace::Span>| Request {
            count: spans.len() as u64,
            body: Body::Traces(ExportTraceServiceRequest {
                resource_spans: vec![trace::ResourceSpans {
                    resource: Some(self.resource.clone()),
                    scope_spans: vec![trace::ScopeSpans {
                        scope: Some(self.scope.clone()),
                        spans,
                        ..Default::default()
                    }],
                    ..Default::default()
                }],
            }),
        };
        chunks(spans, max_spans).into_iter().map(request).collect()
    }

    /// Encodes one snapshot, as some backends accept only one timestamp per series in a request. If
    /// counters and histograms are deltas, `deltas_since` is the time that they count from.
    pub(crate) fn metrics(
        &self,
        snapshot: &Snapshot,
        started: Timestamp,
        deltas_since: Option<Timestamp>,
    ) -> Vec<Request> {
        let series = (snapshot.points).chunk_by(|a, b| a.instrument.name == b.instrument.name);
        let metrics = series
            .flat_map(|points| points.chunks(MAX_METRIC_POINTS))
            .map(|points| {
                let is_cumulative = points[0].instrument.kind.is_cumulative();
                let (since, temporality) = match deltas_since.filter(|_| is_cumulative) {
                    Some(since) => (since, AggregationTemporality::Delta),
                    None => (started, AggregationTemporality::Cumulative),
                };
                metric(points, [since, snapshot.time].map(nanos), temporality)
            });
        let request = |metrics: Vec<metrics::Metric>| Request {
            count: metrics.iter().map(points_in).sum::<usize>() as u64,
            body: Body::Metrics(ExportMetricsServiceRequest {
                resource_metrics: vec![metrics::ResourceMetrics {
                    resource: Some(self.resource.clone()),
                    scope_metrics: vec![metrics::ScopeMetrics {
                        scope: Some(self.scope.clone()),
                        metrics,
                        ..Default::default()
                    }],
                    ..Default::default()
                }],
            }),
        };
        chunks(metrics, usize::MAX)
            .into_iter()
            .map(request)
            .collect()
    }
}

fn chunks<M: Message>(messages: impl Iterator<Item = M>, max_len: usize) -> Vec<Vec<M>> {
    let (mut chunks, mut bytes) = (Vec::<Vec<M>>::new(), 0);
    for message in messages {
        let size = message.encoded_len();
        bytes += size;
        match chunks.last_mut() {
            Some(chunk) if chunk.len() < max_len && bytes <= MAX_REQUEST_BYTES => {
                chunk.push(message)
            }
            _ => {
                chunks.push(vec![message]);
                bytes = size;
            }
        }
    }
    chunks
}

fn nanos(time: Timestamp) -> u64 {
    time.as_nanosecond().try_into().unwrap_or(0)
}

fn spans<'a>(trace: &'a StepTrace, factory: &'a SpanFactory) -> impl Iterator<Item = trace::Span> {
    // The root id is odd, so that no span gets the invalid id 0.
    let root_id = (trace.id >> 64) as u64 | 1;
    let span_id = move |index: usize| (root_id ^ ((index as u64) << 1)).to_be_bytes().to_vec();
    let spans = factory.spans(trace).enumerate();
    spans.map(move |(index, span_data)| trace::Span {
        trace_id: trace.id.to_be_bytes().to_vec(),
        span_id: span_id(index),
        parent_span_id: span_data.parent.map(span_id).unwrap_or_default(),
        flags: SAMPLED | SpanFlags::ContextHasIsRemoteMask as u32,
        name: span_data.name,
        kind: span::SpanKind::Internal.into(),
        start_time_unix_nano: nanos(span_data.start),
        end_time_unix_nano: nanos(span_data.end),
        attributes: Attributes::from(span_data.attributes).0,
        links: span_data.links.iter().map(link).collect(),
        ..Default::default()
    })
}

fn link(context: &SpanContext) -> span::Link {
    let remote = SpanFlags::ContextHasIsRemoteMask as u32 | SpanFlags::ContextIsRemoteMask as u32;
    span::Link {
        trace_id: context.trace_id().to_bytes().to_vec(),
        span_id: context.span_id().to_bytes().to_vec(),
        trace_state: context.trace_state().header(),
        flags: u32::from(context.trace_flags().to_u8()) | remote,
        ..Default::default()
    }
}

/// Encodes the points of one instrument. There must be at least one.
fn metric(
    points: &[Point],
    [start_time_unix_nano, time_unix_nano]: [u64; 2],
    temporality: AggregationTemporality,
) -> metrics::Metric {
    let (mut numbers, mut histograms) = (Vec::new(), Vec::new());
    for point in points {
        let attributes = Attributes::from(point.attributes.iter().cloned()).0;
        match &point.value {
            Value::Number(number) => numbers.push(metrics::NumberDataPoint {
                attributes,
                start_time_unix_nano,
                time_unix_nano,
                value: Some(number_data_point::Value::AsDouble(*number)),
                ..Default::default()
            }),
            Value::Histogram { counts, sum } => histograms.push(metrics::HistogramDataPoint {
                attributes,
                start_time_unix_nano,
                time_unix_nano,
                count: counts.iter().sum(),
                sum: Some(*sum),
                bucket_counts: counts.clone(),
                explicit_bounds: BUCKETS_S.to_vec(),
                ..Default::default()
            }),
        }
    }
    let instrument = points[0].instrument;
    let aggregation_temporality = temporality.into();
    let data = match instrument.kind {
        Kind::Gauge => Data::Gauge(metrics::Gauge {
            data_points: numbers,
        }),
        Kind::Counter | Kind::UpDownCounter => Data::Sum(metrics::Sum {
            data_points: numbers,
            aggregation_temporality,
            is_monotonic: instrument.kind == Kind::Counter,
        }),
        Kind::Histogram => Data::Histogram(metrics::Histogram {
            data_points: histograms,
            aggregation_temporality,
        }),
    };
    metrics::Metric {
        name: instrument.name.to_owned(),
        description: instrument.description.to_owned(),
        unit: instrument.unit.to_owned(),
        data: Some(data),
        ..Default::default()
    }
}

fn points_in(metric: &metrics::Metric) -> usize {
    match &metric.data {
        Some(Data::Gauge(gauge)) => gauge.data_points.len(),
        Some(Data::Sum(sum)) => sum.data_points.len(),
        Some(Data::Histogram(histogram)) => histogram.data_points.len(),
        _ => 0,
    }
}
