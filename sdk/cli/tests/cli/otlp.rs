//! `export --to otlp`, to a collector of the tests' own.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use candle_meter_record::{AggregatedDetail, DetailSums, Record, Step};
use candle_meter_tests::collector::{Behaviour, Collector};
use jiff::Timestamp;
use opentelemetry_proto::tonic::common::v1::any_value::Value::StringValue;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::number_data_point::Value;
use opentelemetry_proto::tonic::metrics::v1::{AggregationTemporality, Metric};
use serde_json::json;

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
    export_from(folder.path(), url, variables)
}

fn export_from(folder: &Path, url: &str, variables: &[(&str, &str)]) -> (Option<i32>, String) {
    let mut program = Command::new(env!("CARGO_BIN_EXE_candle-meter"));
    program
        .current_dir(folder)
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

/// Exports a run whose records `edit` has changed, and returns the last value of each series of
/// each counter of operators, summed by operator.
fn operator_counters(edit: impl Fn(&mut serde_json::Value)) -> [BTreeMap<String, f64>; 2] {
    let (folder, collector) = (
        tempfile::tempdir().unwrap(),
        Collector::new(Behaviour::Keeps).unwrap(),
    );
    let edit_line = |line: &str| {
        let mut record = line.parse().unwrap();
        edit(&mut record);
        format!("{record}\n")
    };
    let lines: String = ALONE.lines().lines().map(edit_line).collect();
    crate::store(folder.path(), "run", lines);
    assert_eq!(export_from(folder.path(), &collector.url(), &[]).0, Some(0));
    let seen = collector.seen();
    ["candle_meter.operator.time", "candle_meter.operator.steps"].map(|name| {
        let mut sums = BTreeMap::<_, f64>::new();
        let Some(Data::Sum(sum)) = data(&seen.metrics, name) else {
            return sums;
        };
        for point in &sum.data_points {
            let find = |key: &str| {
                let pair = point.attributes.iter().find(|pair| pair.key == key)?;
                pair.value.clone()?.value
            };
            assert_eq!(find("candle_meter.layer"), None);
            let name = match find("candle_meter.operator") {
                Some(StringValue(name)) => name,
                _ => String::new(),
            };
            let Some(Value::AsDouble(value)) = point.value else {
                panic!("{point:?}")
            };
            *sums.entry(name).or_default() += value;
        }
        sums.values_mut()
            .for_each(|sum| *sum = (*sum * 1e6).round() / 1e6);
        sums
    })
}

/// Sums over `steps` steps, in which each operator takes so many milliseconds in each direction.
fn operator_sums(
    steps: u64,
    operators: impl IntoIterator<Item = (String, u64)>,
) -> serde_json::Value {
    let entry =
        |(name, ms): (String, u64)| json!([[2, name], [1, ms * 1_000_000, ms * 1_000_000, 0, 0]]);
    let by_layer: Vec<_> = operators.into_iter().map(entry).collect();
    json!({"steps": steps, "by_layer": by_layer, "by_shape": []})
}

#[test]
fn the_costliest_operators_have_series_and_the_rest_share_one() {
    let [times, steps] = operator_counters(|record| {
        let Some(index) = record["step"]["index"].as_u64() else {
            return;
        };
        // The last step has none, and the one before it has a new one that is costly.
        let usual = (1..=100).map(|ms| (format!("op{ms}"), ms));
        let late = (index == 2).then(|| ("é".repeat(5000), 1000));
        let cheap = (format!("only in {index}"), 1);
        if index < 3 {
            let sums = operator_sums(1, usual.chain(late).chain([cheap]));
            record["step"]["operators"] = json!({"sums": sums});
        }
    });
    let costliest = (81..=100).map(|ms| (format!("op{ms}"), f64::from(6 * ms) / 1e3));
    let rest = (
        "(more)".into(),
        f64::from(6 * (1 + (1..=80).sum::<u32>())) / 1e3,
    );
    assert_eq!(
        times,
        costliest.chain([rest, ("é".repeat(100), 2.0)]).collect()
    );
    assert_eq!(steps[""], 3.0);
}

#[test]
fn no_number_of_costly_operators_makes_more_series() {
    let [times, _] = operator_counters(|record| {
        if let Some(index) = record["step"]["index"].as_u64() {
            let operators = (0..10).map(|number| (format!("{index}.{number}"), 10));
            record["step"]["operators"] = json!({"sums": operator_sums(1, operators)});
        }
    });
    assert_eq!((times.len(), times["(more)"]), (33, 0.16));
}

#[test]
fn aggregated_operators_count_once_for_each_detailed_step_and_a_run_without_any_sends_none() {
    let [times, steps] = operator_counters(|record| {
        if record["step"]["index"] == 3 {
            record["step"]["operators"] = json!({"sums": operator_sums(1, [("add".into(), 50)])});
            record["step"]["calls"][2]["graph"]["flops"] = json!(0);
            let step: Step = serde_json::from_value(record["step"].take()).unwrap();
            let (group, mut sums) = (step.group(), DetailSums::default());
            (0..2).for_each(|_| sums.add_weighted(&step, 10));
            *record = json!(Record::AggregatedDetail(
                AggregatedDetail { group, sums }.into()
            ));
        }
    });
    assert_eq!((times["add"], steps[""]), (0.2, 2.0));
    assert!(operator_counters(|_| {}).iter().all(BTreeMap::is_empty));
}
