use candle_meter_tests::collector::{Behaviour, Collector, Seen};
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::number_data_point::Value;
use serde_json::Value as Json;

use super::{attribute, train};
use crate::support::{Bench, assert_close, nap, on_manual_clock};

/// Each series of a counter or a gauge, with its value of one attribute.
fn series(seen: &Seen, name: &str, by: &str) -> Vec<(Json, f64)> {
    let metrics = seen.metrics.iter().filter(|metric| metric.name == name);
    let points = metrics.flat_map(|metric| match &metric.data {
        Some(Data::Sum(sum)) => &sum.data_points,
        Some(Data::Gauge(gauge)) => &gauge.data_points,
        other => panic!("{other:?}"),
    });
    let figures = points.map(|point| match point.value {
        Some(Value::AsDouble(value)) => (attribute(&point.attributes, by), value),
        other => panic!("{other:?}"),
    });
    figures.collect()
}

pub(super) fn total(seen: &Seen, name: &str) -> Option<f64> {
    series(seen, name, "")
        .iter()
        .map(|(_, value)| *value)
        .reduce(|a, b| a + b)
}

#[test]
fn the_last_export_has_the_summarys_totals() {
    on_manual_clock(|| {
        let (bench, collector) = (Bench::new(), Collector::new(Behaviour::Keeps).unwrap());
        let meter = bench
            .builder()
            .otlp_endpoint(collector.url())
            .pue(1.5)
            .start()
            .unwrap();
        train(&bench, &meter, 5);
        nap(150);
        let summary = meter.finish().unwrap();

        let seen = collector.seen();
        assert!(summary.energy.total_j > Some(0.0));
        for (name, truth) in [
            ("hw.energy", summary.energy.total_j.unwrap()),
            (
                "candle_meter.emissions",
                1e3 * summary.emissions.kg_co2e.unwrap(),
            ),
            ("candle_meter.step.time", 5.0 * 0.015),
            ("candle_meter.layer.time", 5.0 * 0.014),
            ("candle_meter.operator.time", 5.0 * 0.014),
            ("candle_meter.operator.steps", 5.0),
            ("candle_meter.samples", 10.0),
            ("candle_meter.loss", 1.5),
            ("candle_meter.run.steps_done", 5.0),
            ("candle_meter.run.active", 0.0),
        ] {
            assert_close(total(&seen, name), truth, 1e-9);
        }
        let by_operator = series(&seen, "candle_meter.operator.time", "operator");
        let of_hook = by_operator.iter().filter(|(name, _)| name == "hook");
        let hook_ms = summary.training.operator("hook").unwrap().total_ms();
        assert!(hook_ms >= 9.0);
        assert_close(
            Some(of_hook.map(|(_, seconds)| seconds).sum()),
            5e-3 * hook_ms,
            1e-6,
        );
    });
}

#[test]
fn names_beyond_a_limit_share_one_series() {
    let (bench, collector) = (Bench::new(), Collector::new(Behaviour::Keeps).unwrap());
    let meter = bench
        .builder()
        .otlp_endpoint(collector.url())
        .start()
        .unwrap();
    for epoch in 0..40 {
        let _phase = meter.phase(format!("epoch {epoch}"));
        let step = meter.step();
        step.samples(1).record(format!("value {epoch}"), 1.0);
        (0..20).for_each(|index| candle_meter::layer(format!("l{epoch}-{index}"), || ()));
    }
    meter.finish().unwrap();

    let seen = collector.seen();
    let by_phase = series(&seen, "candle_meter.samples", "phase");
    assert_eq!(by_phase.len(), 17);
    assert!(by_phase.contains(&("(more)".into(), 24.0)));
    assert_eq!(series(&seen, "candle_meter.layer.time", "layer").len(), 601);
    assert_eq!(series(&seen, "candle_meter.value", "name").len(), 32);
}
