//! Beside a program's own runtime and providers.

use candle_meter::opentelemetry::trace::{Span, Tracer};
use candle_meter::opentelemetry::{SpanId, global};
use candle_meter_tests::collector::{Behaviour, Collector};
use opentelemetry_sdk::metrics::data::{AggregatedMetrics, MetricData};
use opentelemetry_sdk::metrics::{InMemoryMetricExporter, SdkMeterProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider};

use super::{SPANS_PER_STEP, train};
use crate::support::{Bench, warnings};

#[test]
fn it_exports_from_inside_a_runtime_and_sets_no_global() {
    let (bench, collector) = (Bench::new(), Collector::new(Behaviour::Keeps).unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    let summary = runtime.block_on(async {
        let meter = bench
            .builder()
            .otlp_endpoint(collector.url())
            .start()
            .unwrap();
        train(&bench, &meter, 2);
        assert!(!global::tracer("program").start("own").is_recording());
        meter.finish().unwrap()
    });
    assert_eq!(warnings(&summary), [""; 0]);
    assert_eq!(collector.seen().span_count, 2 * SPANS_PER_STEP);
}

#[test]
fn a_programs_own_providers_take_the_collectors_place() {
    let (bench, collector) = (Bench::new(), Collector::new(Behaviour::Keeps).unwrap());
    let (spans, metrics) = (
        InMemorySpanExporter::default(),
        InMemoryMetricExporter::default(),
    );
    let tracers = SdkTracerProvider::builder()
        .with_simple_exporter(spans.clone())
        .build();
    let meters = SdkMeterProvider::builder()
        .with_periodic_exporter(metrics.clone())
        .build();
    let builder = bench.builder().otlp_endpoint(collector.url());
    let meter = builder
        .tracer_provider(&tracers)
        .meter_provider(&meters)
        .start()
        .unwrap();
    train(&bench, &meter, 2);
    meter.finish().unwrap();
    assert_eq!(collector.seen().requests, 0);

    let (spans, step) = (
        spans.get_finished_spans().unwrap(),
        &bench.stored_steps()[0],
    );
    let id = |index: usize| spans[index].span_context.span_id();
    let parents = Vec::from_iter(
        spans[..SPANS_PER_STEP]
            .iter()
            .map(|span| span.parent_span_id),
    );
    assert_eq!(
        parents,
        [
            SpanId::INVALID,
            id(0),
            id(0),
            id(2),
            id(3),
            id(0),
            id(5),
            id(6)
        ]
    );
    let length = spans[0]
        .end_time
        .duration_since(spans[0].start_time)
        .unwrap();
    assert_eq!(
        (spans.len(), length.into()),
        (2 * SPANS_PER_STEP, step.extent().duration())
    );

    meters.force_flush().unwrap();
    let exported = metrics.get_finished_metrics().unwrap();
    let mut all = exported[0]
        .scope_metrics()
        .flat_map(|scope| scope.metrics());
    let samples = all
        .find(|metric| metric.name() == "candle_meter.samples")
        .unwrap();
    let AggregatedMetrics::F64(MetricData::Sum(samples)) = samples.data() else {
        panic!("{samples:?}");
    };
    assert_eq!(
        samples
            .data_points()
            .map(|point| point.value())
            .sum::<f64>(),
        4.0
    );
}
