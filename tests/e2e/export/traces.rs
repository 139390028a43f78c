use candle_meter::Detail;
use candle_meter_tests::collector::{Behaviour, Collector};
use opentelemetry_proto::tonic::trace::v1::Span;
use serde_json::json;

use super::{SPANS_PER_STEP, attribute, train};
use crate::support::{Bench, nap, on_manual_clock, warnings};

fn length(span: &Span) -> u64 {
    span.end_time_unix_nano - span.start_time_unix_nano
}

#[test]
fn a_step_is_a_tree_of_spans_with_the_run_files_times() {
    on_manual_clock(|| {
        let (bench, collector) = (Bench::new(), Collector::new(Behaviour::Keeps).unwrap());
        let meter = bench
            .builder()
            .otlp_endpoint(collector.url())
            .tag("team", "a")
            .start()
            .unwrap();
        nap(1000);
        train(&bench, &meter, 3);
        let summary = meter.finish().unwrap();
        assert_eq!((warnings(&summary), summary.dropped_spans), (vec![], 0));

        let (seen, steps) = (collector.seen(), bench.stored_steps());
        let traces: Vec<_> = seen
            .spans
            .chunk_by(|a, b| a.trace_id == b.trace_id)
            .collect();
        assert_eq!((traces.len(), steps.len()), (3, 3));
        for (spans, step) in traces.into_iter().zip(&steps) {
            let parent = |span: &Span| {
                spans
                    .iter()
                    .position(|other| other.span_id == span.parent_span_id)
            };
            let tree: Vec<_> = spans
                .iter()
                .map(|span| (&*span.name, parent(span)))
                .collect();
            let expected: [_; SPANS_PER_STEP] = [
                ("step", None),
                ("data", Some(0)),
                ("forward", Some(0)),
                ("block", Some(2)),
                ("block.linear", Some(3)),
                ("backward", Some(0)),
                ("block", Some(5)),
                ("block.linear", Some(6)),
            ];
            assert_eq!(tree, expected);

            let (block, linear) = (step.calls[1].own, step.calls[2].own);
            let lengths = [
                step.extent().duration(),
                step.parts.data_ns,
                step.parts.forward_ns.unwrap(),
                block.forward_ns + linear.forward_ns,
                linear.forward_ns,
                step.parts.backward_ns.unwrap(),
                block.backward_ns.unwrap() + linear.backward_ns.unwrap(),
                linear.backward_ns.unwrap(),
            ];
            assert_eq!(
                spans.iter().map(length).collect::<Vec<_>>(),
                lengths.map(|time| time.0)
            );
            assert_eq!(
                lengths.map(|time| time.as_millis()),
                [15., 1., 5., 5., 3., 9., 9., 4.]
            );

            let of_step = ["run", "rank", "phase", "step.index", "loss", "tag.team"];
            let of_step = of_step.map(|name| attribute(&spans[0].attributes, name));
            assert_eq!(
                json!(of_step),
                json!([summary.run, 0, "train", step.index, 1.5, "a"])
            );
            let of_layer = ["part", "shape", "dtype", "self_parameters", "basis"];
            let of_layer = of_layer.map(|name| attribute(&spans[4].attributes, name));
            assert_eq!(
                json!(of_layer),
                json!(["forward", [2, 4], "f32", 20, "apportioned"])
            );
            let bytes = summary.layer("block").unwrap().activation_bytes.unwrap();
            assert_eq!(
                attribute(&spans[3].attributes, "activation_bytes"),
                json!(bytes)
            );
        }
    });
}

#[test]
fn a_slow_step_goes_whatever_the_budget_and_so_does_a_detailed_one_after_it() {
    on_manual_clock(|| {
        let (bench, collector) = (Bench::new(), Collector::new(Behaviour::Keeps).unwrap());
        let builder = bench.builder().otlp_endpoint(collector.url());
        let meter = builder
            .detail(Detail::Every(1_000_000))
            .spans_per_second(0)
            .start()
            .unwrap();
        for index in 0..24 {
            let _step = meter.step();
            candle_meter::layer("nap", || nap(if index == 20 { 1500 } else { 20 }));
        }
        meter.finish().unwrap();

        let (seen, steps) = (collector.seen(), bench.stored_steps());
        let slow = steps.iter().filter(|step| step.slow).map(|step| step.index);
        assert_eq!(slow.collect::<Vec<_>>(), [20]);
        let roots = seen.spans.iter().filter(|span| span.name == "step");
        let sent: Vec<_> = roots
            .map(|span| attribute(&span.attributes, "step.index"))
            .collect();
        assert_eq!(json!(sent), json!([20, 21]));
        assert!(!steps[21].calls.is_empty());
        assert!(seen.spans.iter().any(|span| span.name == "nap"));
    });
}

#[test]
fn with_the_export_off_the_collector_hears_nothing() {
    on_manual_clock(|| {
        let (bench, collector) = (Bench::new(), Collector::new(Behaviour::Keeps).unwrap());
        let meter = bench
            .builder()
            .otlp_endpoint(collector.url())
            .export(false)
            .start()
            .unwrap();
        train(&bench, &meter, 1);
        assert_eq!(meter.finish().unwrap().training.steps, 1);
        assert_eq!(collector.seen().requests, 0);
    });
}
