//! What earlier releases stored, took and printed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::{assert_figure, run};

fn releases() -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/released");
    let entries = folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let releases: Vec<_> = entries.filter(|path| path.is_dir()).collect();
    assert!(!releases.is_empty());
    releases
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        match entry.path().is_dir() {
            true => copy(&entry.path(), &target),
            false => drop(fs::copy(entry.path(), target).unwrap()),
        }
    }
}

/// 0.1 took these from the detailed steps alone, which is biased. The next test holds them.
fn is_mean_of_steps(field: &str, is_row: bool) -> bool {
    let of_rows = ["_ms", "energy_j", "flops_per_s", "usd"];
    matches!(field, "breakdown_ms" | "work_ms")
        || (is_row && of_rows.iter().any(|ending| field.ends_with(ending)))
}

/// The first place where `now` lacks what `then` had. Sentences may always be reworded, and
/// without `exactly` any figure may have changed, as a price or a model does.
fn first_loss(then: &Value, now: Option<&Value>, exactly: bool) -> Option<String> {
    let inside = |place: &dyn std::fmt::Display, then, now, exactly| {
        Some(format!("/{place}{}", first_loss(then, now, exactly)?))
    };
    let is_kept = match (then, now) {
        (Value::Object(fields), Some(now)) => {
            let is_row = fields.contains_key("path") && !fields.contains_key("visits");
            return fields.iter().find_map(|(name, then)| {
                let exactly = exactly && !is_mean_of_steps(name, is_row);
                inside(name, then, now.get(name), exactly)
            });
        }
        (Value::Array(items), Some(now)) => {
            let mut items = (items.iter().enumerate()).take(if exactly { usize::MAX } else { 1 });
            return items.find_map(|(index, then)| inside(&index, then, now.get(index), exactly));
        }
        (Value::Number(then), Some(Value::Number(now))) => {
            let [then, now] = [then, now].map(|number| number.as_f64().unwrap());
            !exactly || (then - now).abs() <= 1e-9 * then.abs()
        }
        (Value::String(then), Some(Value::String(now))) => {
            !exactly || then.contains(' ') || then == now
        }
        (Value::Bool(then), Some(Value::Bool(now))) => !exactly || then == now,
        (then, now) => then.is_null() && now.is_some(),
    };
    (!is_kept).then(|| format!(" was {then}, and is {now:?}"))
}

#[test]
fn stored_files_open_whole_and_every_field_of_the_json_stays() {
    for release in releases() {
        let scratch = tempfile::tempdir().unwrap();
        copy(&release, scratch.path());
        let read = |name: &str| fs::read_to_string(release.join(name)).unwrap();
        for line in read("commands.txt").lines() {
            let mut words: Vec<_> = line.split(' ').collect();
            let (name, command) = (words.remove(0), words[0]);
            words[0] = "--format=json";
            let mut program = Command::new(env!("CARGO_BIN_EXE_candle-meter"));
            let program = program.current_dir(&scratch).arg(command).args(&words);
            let output = program.output().unwrap();
            let now: Value =
                serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
            let then = read(&format!("answers/{name}.json")).parse().unwrap();
            let is_stored = matches!(command, "report" | "sweep");
            assert_eq!(first_loss(&then, Some(&now), is_stored), None, "{name}");
        }
    }
}

#[test]
fn the_mean_step_of_a_stored_run_is_over_all_its_steps_and_its_layers_keep_their_shares() {
    let release = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/released/0.1");
    let read = |name: &str| fs::read_to_string(release.join(name)).unwrap();
    let mut backward_ns = Vec::new();
    for line in read("convnet.jsonl").lines() {
        let record: Value = line.parse().unwrap();
        if record["step"]["warmup"] != true {
            let parts = [
                &record["step"]["parts"]["backward_ns"],
                &record["totals"][2][2],
            ];
            backward_ns.extend(parts.into_iter().filter_map(Value::as_f64));
        }
    }
    let mean_ms = backward_ns.iter().sum::<f64>() / backward_ns.len() as f64 / 1e6;

    let now = run(&release, "report", &["convnet.jsonl", "--format=json"]).unwrap();
    let [then, now] =
        [read("answers/report-convnet.json"), now].map(|text| text.parse::<Value>().unwrap());
    assert_figure(&now["breakdown_ms"]["backward"], mean_ms);
    let factor = mean_ms / then["breakdown_ms"]["backward"].as_f64().unwrap();
    let rows = then["layers"].as_array().unwrap();
    assert!(rows.len() > 5);
    for (index, row) in rows.iter().enumerate() {
        let then_ms = row["backward_ms"].as_f64().unwrap();
        assert_figure(&now["layers"][index]["backward_ms"], factor * then_ms);
    }
}

#[test]
fn every_flag_stays() {
    for release in releases() {
        for line in fs::read_to_string(release.join("flags.txt"))
            .unwrap()
            .lines()
        {
            let (command, flags) = line.split_once(' ').unwrap();
            let help = run(&release, command, &["--help"]).unwrap();
            let lines = help
                .lines()
                .filter(|line| line.trim_start().starts_with('-'));
            let known: Vec<_> = lines.flat_map(|line| line.split([' ', ','])).collect();
            for flag in flags.split(' ') {
                assert!(known.contains(&flag), "{command} {flag}");
            }
        }
    }
}

#[test]
fn a_sweep_of_a_newer_format_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(
        folder.path().join("design.json"),
        r#"{"format_version": 2}"#,
    )
    .unwrap();
    let refusal = run(folder.path(), "sweep", &["--dir", ".", "--", "true"]).unwrap_err();
    assert!(refusal.contains("format version 2"), "{refusal}");
}
