//! `export --to otlp`, to a collector of the tests' own.

use std::process::Command;

use candle_meter_tests::collector::{Behaviour, Collector};
use jiff::Timestamp;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::number_data_point::Value;
use opentelemetry_proto::tonic::metrics::v1::{AggregationTemporality, Metric};

use crate::invented::{ALONE, Rank};

/// Sends two ranks of five seconds, with metrics each second. Returns the status and the messages.
fn export(url: &str, variables: &[(&str, &str)]) -> (Option<i32>, String) {
    let folder = tempfile::tempdir().unwrap();
    (0..2).for_each(|rank| {
        Rank {
            rank,
            ranks: 2,
            ..ALONE
        }
        .store(folder.path())
    });
    let mut program = Command::new(env!("CARGO_BIN_EXE_candle-meter"));
    program
        .current_dir(&folder)
        .env("OTEL_METRIC_EXPORT_INTERVAL", "1000");
    program.args(["export", "run", "--to", "otlp", "--endpoint", url]);
    let output = program.envs(variables.iter().copied()).output().unwrap();
    (
        output.status.code(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

fn data<'a>(metrics: &'a [Metric], name: &str) -> Option<&'a Data> {
    metrics
        .iter()
        .find(|metric| metric.name == name)?
        .data
        .as_ref()
}

#[test]
fn what_is_inside_a_stores_window_arrives_although_the_start_is_refused() {
    let started: Timestamp = "2026-01-02T03:04:05Z".parse().unwrap();
    let collector = Collector::new(Behaviour::KeepsSince(started.as_second() as u64 + 3)).unwrap();
    let (status, said) = export(&collector.url(), &[]);
    assert!(
        status == Some(2) && said.contains("It said: the sample is too old"),
        "{said}"
    );
    // Of each rank, the seconds 3, 4 and 5, and its end.
    assert_eq!(collector.seen().metric_history.len(), 8);
}

#[test]
fn a_servers_explanation_is_shown_without_our_credentials() {
    let collector = Collector::new(Behaviour::TakesOnlyTraces).unwrap();
    let url = collector.url() + "/s3cret-path?k=s3cret-query";
    let (status, said) = export(
        &url,
        &[("OTEL_EXPORTER_OTLP_HEADERS", "dd-team=s3cret-header")],
    );
    assert!(
        status == Some(2) && said.contains("no such route: POST /***/v1/metrics"),
        "{said}"
    );
    assert!(
        said.contains("OTEL_METRICS_EXPORTER=none") && !said.contains("s3cret"),
        "{said}"
    );
    let spans = collector.seen().span_count;
    assert_eq!(
        export(&url, &[("OTEL_METRICS_EXPORTER", "none")]).0,
        Some(0)
    );
    assert!(spans > 0 && collector.seen().span_count == 2 * spans);
}

#[test]
fn deltas_follow_one_another_and_add_up_to_the_totals() {
    let collector = Collector::new(Behaviour::Keeps).unwrap();
    let delta = ("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "Delta");
    assert_eq!(export(&collector.url(), &[delta]).0, Some(0));
    let seen = collector.seen();
    let of_first_rank = &seen.metric_history[..seen.metric_history.len() / 2];
    let (mut samples, mut steps, mut end) = (0.0, 0, None);
    for metrics in of_first_rank {
        let (Some(Data::Sum(sum)), Some(Data::Histogram(histogram))) = (
            data(metrics, "candle_meter.samples"),
            data(metrics, "candle_meter.step.duration"),
        ) else {
            continue;
        };
        let temporalities = [
            sum.aggregation_temporality(),
            histogram.aggregation_temporality(),
        ];
        assert_eq!(temporalities, [AggregationTemporality::Delta; 2]);
        let point = &sum.data_points[0];
        assert!(
            end.replace(point.time_unix_nano)
                .is_none_or(|end| end == point.start_time_unix_nano)
        );
        let Some(Value::AsDouble(more)) = point.value else {
            panic!("{point:?}")
        };
        (samples, steps) = (samples + more, steps + histogram.data_points[0].count);
    }
    assert_eq!((samples, steps), (32.0, 4));
}
