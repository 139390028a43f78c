//! `doctor`, on a simulated NVML, an invented RAPL tree and a collector of the test's own.

#![cfg(unix)]

use std::fs;
use std::process::Command;

use candle_meter_tests::collector::{Behaviour, Collector};
use serde_json::Value;
use simulated_nvml::Simulator;

/// Each check as a line: its name, its status, what it found and its advice.
fn doctor(variables: &[(&str, &str)]) -> Vec<String> {
    let output = Command::new(env!("CARGO_BIN_EXE_candle-meter"))
        .args(["doctor", "--format=json"])
        .env_clear()
        .env("CANDLE_METER_NVML_LIB", "/no/such/library")
        .env("CANDLE_METER_POWERCAP_DIR", "/no/such/folder")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
    let line = |check: &Value| {
        let fields = ["name", "status", "found", "advice"];
        fields
            .map(|field| check[field].as_str().unwrap_or(""))
            .join(" | ")
    };
    answer["checks"]
        .as_array()
        .unwrap()
        .iter()
        .map(line)
        .collect()
}

#[track_caller]
fn assert_has(checks: &[String], start: &str, part: &str) {
    let is_it = |check: &String| check.starts_with(start) && check.contains(part);
    assert!(checks.iter().any(is_it), "{checks:#?}");
}

#[test]
fn the_settings_of_a_run_apply() {
    let checks = doctor(&[("CANDLE_METER_CPU_TDP", "200")]);
    assert!(!checks.concat().contains("assumed TDP"), "{checks:#?}");
    assert_has(
        &doctor(&[("CANDLE_METER_ENERGY", "off")]),
        "energy | skipped",
        "off",
    );
}

#[test]
fn a_bare_machine_is_told_what_it_lacks() {
    let checks = doctor(&[]);
    assert_has(&checks, "driver | missing", "--gpus all");
    assert_has(&checks, "cpu energy | limited", "RAPL");
    assert_has(
        &checks,
        "collector | skipped",
        "OTEL_EXPORTER_OTLP_ENDPOINT",
    );
}

#[test]
fn every_card_is_read_and_a_counter_that_cannot_be_is_named() {
    let (nvml, powercap) = (Simulator::new([]).unwrap(), tempfile::tempdir().unwrap());
    let zone = powercap.path().join("intel-rapl:0");
    fs::create_dir_all(zone.join("energy_uj")).unwrap();
    fs::write(zone.join("name"), "package-0").unwrap();
    let checks = doctor(&[
        ("CANDLE_METER_NVML_LIB", nvml.library().to_str().unwrap()),
        (
            "CANDLE_METER_POWERCAP_DIR",
            powercap.path().to_str().unwrap(),
        ),
    ]);
    assert_has(&checks, "driver | ok", "CUDA up to 12.8. GPUs: 2");
    assert_has(&checks, "gpu1 energy | ok", "measured by NVML");
    assert_has(&checks, "cpu energy | limited", "let this user read");
}

#[test]
fn the_collector_is_tried_with_no_data_and_its_password_is_not_shown() {
    for (behaviour, status, part) in [
        (Behaviour::Keeps, "ok", "takes metrics"),
        (Behaviour::Answers(401), "missing", "401"),
        (Behaviour::Absent, "missing", "did not take the traces"),
    ] {
        let collector = Collector::new(behaviour).unwrap();
        let url = collector.url().replace("://", "://me:hunter2222@");
        let checks = doctor(&[("OTEL_EXPORTER_OTLP_ENDPOINT", &url)]);
        assert_has(&checks, &format!("collector | {status}"), part);
        assert!(!checks.concat().contains("hunter2222"));
        assert_eq!(collector.seen().span_count, 0);
    }
}
