//! Beside a program's own runtime and providers.

use std::sync::Arc;

use candle_meter::opentelemetry::metrics::{
    self, Counter, InstrumentBuilder, InstrumentProvider, MeterProvider,
};
use candle_meter::opentelemetry::trace::{Span, TraceContextExt, Tracer, TracerProvider};
use candle_meter::opentelemetry::{InstrumentationScope, SpanId, global};
use candle_meter_tests::collector::{Behaviour, Collector};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::data::{AggregatedMetrics, MetricData};
use opentelemetry_sdk::metrics::{InMemoryMetricExporter, SdkMeterProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData, SpanExporter};

use super::{SPANS_PER_STEP, train};
use crate::support::{Bench, on_manual_clock, warnings};

#[test]
fn it_exports_from_inside_a_runtime_and_sets_no_global() {
    on_manual_clock(|| {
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
    });
}

#[test]
fn a_programs_own_providers_take_the_collectors_place() {
    on_manual_clock(|| {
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
        let parents: Vec<_> = spans[..SPANS_PER_STEP]
            .iter()
            .map(|span| span.parent_span_id)
            .collect();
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
    });
}

#[test]
fn a_provider_that_panics_costs_a_warning_and_nothing_of_the_run_file() {
    on_manual_clock(|| {
        #[derive(Debug)]
        struct Panics;
        impl SpanExporter for Panics {
            async fn export(&self, _: Vec<SpanData>) -> OTelSdkResult {
                panic!("in an exporter")
            }
        }
        impl InstrumentProvider for Panics {
            fn f64_counter(&self, _: InstrumentBuilder<'_, Counter<f64>>) -> Counter<f64> {
                panic!("in a provider")
            }
        }
        impl MeterProvider for Panics {
            fn meter_with_scope(&self, _: InstrumentationScope) -> metrics::Meter {
                metrics::Meter::new(Arc::new(Panics))
            }
        }

        let tracers = SdkTracerProvider::builder()
            .with_simple_exporter(Panics)
            .build();
        for code in ["export", "meter-thread"] {
            let bench = Bench::new();
            let builder = match code {
                "export" => bench.builder().tracer_provider(&tracers),
                _ => bench.builder().meter_provider(&Panics),
            };
            let meter = builder.start().unwrap();
            train(&bench, &meter, 5);
            let summary = meter.finish().unwrap();
            assert_eq!(warnings(&summary), [code]);
            assert!(summary.finding(code).unwrap().message.contains("panicked"));
            assert_eq!((summary.complete, bench.stored_steps().len()), (true, 5));
        }
    });
}

#[test]
fn each_step_links_to_the_span_that_the_program_is_in() {
    on_manual_clock(|| {
        let (bench, collector) = (Bench::new(), Collector::new(Behaviour::Keeps).unwrap());
        let tracer = SdkTracerProvider::builder().build().tracer("program");
        let meter = bench
            .builder()
            .otlp_endpoint(collector.url())
            .start()
            .unwrap();
        let epochs = ["first", "second"].map(|name| {
            tracer.in_span(name, |context| {
                train(&bench, &meter, 1);
                vec![context.span().span_context().span_id().to_bytes().to_vec()]
            })
        });
        train(&bench, &meter, 1);
        meter.finish().unwrap();
        let seen = collector.seen();
        let steps = seen.spans.iter().filter(|span| span.name == "step");
        let links: Vec<Vec<_>> = steps
            .map(|step| step.links.iter().map(|link| link.span_id.clone()).collect())
            .collect();
        assert_eq!(links, [&epochs[..], &[vec![]]].concat());
    });
}
