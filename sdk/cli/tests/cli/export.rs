//! A stored run as a trace and as tables.

use std::fs;

use serde_json::{Value, json};

use crate::invented::{ALONE, Rank};
use crate::{run, store};

fn export(lines: &str, arguments: &[&str]) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    store(folder.path(), "run", lines);
    run(folder.path(), "export", &[&["run"], arguments].concat())
}

fn events(trace: &str) -> Vec<Value> {
    trace.parse::<Value>().unwrap()["traceEvents"]
        .as_array()
        .unwrap()
        .clone()
}

#[test]
fn perfetto_has_each_span_on_the_device_and_on_the_host() {
    let events = events(&export(&ALONE.lines(), &["--to", "perfetto"]).unwrap());
    let first_step_on = |track: &str| {
        let lane = &events
            .iter()
            .find(|event| event["args"]["name"] == track)
            .unwrap()["tid"];
        let slices = events
            .iter()
            .filter(|event| event["ph"] == "X" && event["tid"] == *lane);
        let millis = |time: &Value| (time.as_f64().unwrap() / 1e3) as u64;
        Value::from_iter(
            slices
                .take(8)
                .map(|slice| json!([slice["name"], millis(&slice["ts"]), millis(&slice["dur"])])),
        )
    };
    let slices = [
        ("step", 0, 1000),
        ("data", 0, 100),
        ("forward", 100, 200),
        ("block", 100, 200),
        ("block.mlp", 200, 100),
        ("backward", 300, 400),
        ("block", 300, 400),
        ("block.mlp", 300, 300),
    ];
    assert_eq!(
        first_step_on("device"),
        json!(slices.map(|(name, at, ms)| (name, 1000 + at, ms)))
    );
    assert_eq!(
        first_step_on("host"),
        json!(slices.map(|(name, at, ms)| (name, 500 + at / 10, ms / 10)))
    );

    let mlp = &events
        .iter()
        .find(|event| event["name"] == "block.mlp")
        .unwrap()["args"];
    assert_eq!(
        (&mlp["shape"], &mlp["activation_bytes"]),
        (&json!("f32[8, 32]"), &json!(2048))
    );
    assert!(
        (mlp["apportioned_energy_j"].as_f64().unwrap() - 21.0).abs() < 1e-9,
        "{mlp}"
    );
    let power = events
        .iter()
        .filter(|event| event["name"] == "gpu0 power, measured");
    assert_eq!(
        power.map(|event| &event["args"]["W"]).collect::<Vec<_>>(),
        [200.0; 10]
    );
}

#[test]
fn perfetto_has_a_process_for_each_rank_on_one_clock() {
    let folder = tempfile::tempdir().unwrap();
    Rank { ranks: 2, ..ALONE }.store(folder.path());
    let late = Rank {
        rank: 1,
        ranks: 2,
        ..ALONE
    }
    .lines()
    .replace("04:05Z", "04:07Z");
    fs::write(folder.path().join("run/rank-1.jsonl"), late).unwrap();
    let events = events(&run(folder.path(), "export", &["run", "--to", "perfetto"]).unwrap());
    let first_step = |process: &Value| {
        let step = events
            .iter()
            .find(|event| event["name"] == "step" && event["pid"] == process["pid"]);
        json!([process["args"]["name"], step.unwrap()["ts"]])
    };
    assert_eq!(
        Value::from_iter(
            events
                .iter()
                .filter(|event| event["name"] == "process_name")
                .map(first_step)
        ),
        json!([
            ["made-up-7, rank 0, on cuda:0 of node-a", 1e6],
            ["made-up-7, rank 1, on cuda:0 of node-a", 3e6]
        ])
    );
}

#[test]
fn csv_writes_both_tables_into_a_folder() {
    let folder = tempfile::tempdir().unwrap();
    ALONE.store(folder.path());
    run(
        folder.path(),
        "export",
        &["run", "--to", "csv", "-o", "tables"],
    )
    .unwrap();
    for (table, rows, expected) in [
        ("steps", 4, include_str!("fixtures/first-step.csv")),
        ("layers", 28, include_str!("fixtures/first-layers.csv")),
    ] {
        let written =
            fs::read_to_string(folder.path().join(format!("tables/{table}.csv"))).unwrap();
        assert!(
            written.starts_with(expected) && written.lines().count() == 1 + rows,
            "{written}"
        );
        assert_eq!(
            export(
                &ALONE.lines(),
                &["--to", "csv", "--table", table, "-o", "-"]
            ),
            Ok(written)
        );
    }
}

#[test]
fn csv_tells_a_folder_from_a_file_whatever_dots_they_have() {
    let folder = tempfile::tempdir().unwrap();
    ALONE.store(folder.path());
    for (arguments, file) in [
        ("-o lr0.01", "lr0.01/layers.csv"),
        ("-o v1.2/ --table steps", "v1.2/steps.csv"),
        ("-o steps --table steps", "steps"),
        ("-o Steps.CSV", "Steps.CSV"),
    ] {
        let arguments: Vec<_> = "run --to csv"
            .split(' ')
            .chain(arguments.split(' '))
            .collect();
        run(folder.path(), "export", &arguments).unwrap();
        assert!(folder.path().join(file).is_file(), "{file}");
    }
}

#[test]
fn a_name_stays_text_in_a_spreadsheet() {
    let lines = ALONE.lines().replace("block.mlp", r#"=SUM(1,\"2\")"#);
    let table = export(&lines, &["--to", "csv", "--table", "layers"]).unwrap();
    assert!(table.contains(r#","'=SUM(1,""2"")","#), "{table}");
}

#[test]
fn what_cannot_be_done_is_refused_by_name() {
    for (arguments, cause) in [
        (
            &["--to", "otlp", "--endpoint", "localhost"][..],
            "must be a URL",
        ),
        (&["--to", "otlp", "-o", "file"], "--output does not go"),
        (&["--to", "csv", "--now"], "--now does not go"),
        (
            &["--to", "perfetto", "--table", "steps"],
            "--table does not go",
        ),
        (
            &["--to", "perfetto", "-o", "run/rank-0.jsonl"],
            "would be lost",
        ),
    ] {
        let message = export(&ALONE.lines(), arguments).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}
