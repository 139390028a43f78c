//! A stored run as a trace and as tables.

use std::fs;

use serde_json::{Value, json};

use crate::invented::{ALONE, Rank};
use crate::report::with_operators;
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

/// The first step's slices on `track`, each as its name, start and length in milliseconds.
fn first_step(events: &[Value], track: &str) -> Vec<String> {
    let thread = events.iter().find(|event| event["args"]["name"] == track);
    let is_on_it = |event: &&Value| event["ph"] == "X" && event["tid"] == thread.unwrap()["tid"];
    let slices = events.iter().filter(is_on_it).skip(1);
    let describe = |slice: &Value| {
        let [start, length] = ["ts", "dur"].map(|key| slice[key].as_f64().unwrap() / 1e3);
        format!("{} {start} {length}", slice["name"].as_str().unwrap())
    };
    let slices = slices.take_while(|slice| slice["name"] != "step");
    slices.map(describe).collect()
}

fn trace_of(lines: &str) -> Vec<Value> {
    events(&export(lines, &["--to", "perfetto"]).unwrap())
}

#[test]
fn perfetto_has_operators_inside_their_layers_on_the_devices_clock() {
    let events = trace_of(&with_operators(ALONE, "rope"));
    assert_eq!(
        first_step(&events, "device"),
        [
            "data 1000 100",
            "forward 1100 200",
            "block 1100 200",
            "(untracked) 1100 40",
            "rope 1140 60",
            "block.mlp 1200 100",
            "matmul 1200 50",
            "gelu_erf 1250 30",
            "matmul 1280 20",
            "backward 1300 400",
            "block 1300 400",
            "block.mlp 1300 300",
            "matmul 1300 50",
            "gelu_erf 1350 100",
            "matmul 1450 150",
            "rope 1600 100",
        ]
    );
    assert_eq!(
        first_step(&events, "host"),
        first_step(&trace_of(&ALONE.lines()), "host")
    );

    let arguments = |name: &str, index: usize| {
        let mut named = events.iter().filter(|event| event["name"] == name);
        named.nth(index).unwrap()["args"].clone()
    };
    assert_eq!(
        arguments("matmul", 0),
        json!({"shape": "f32 8x4, 4x32 -> 8x32", "basis": "apportioned"})
    );
    assert_eq!(
        arguments("matmul", 2),
        json!({"shape": "f32 8x32, 32x4 -> 8x4", "basis": "measured"})
    );
    assert_eq!(arguments("(untracked)", 0), json!({"basis": "apportioned"}));
    assert_eq!(arguments("block.mlp", 0)["inferred"], true);
    assert_eq!(arguments("block", 0).get("inferred"), None);
}

#[test]
fn perfetto_keeps_a_damaged_files_operators_inside_their_layers() {
    // Outside a pass, of no known shape, too long, with no room, out of order, and in no segment.
    let spans = json!([
        [0, 1, 5],
        [1, 99, 40_000_000],
        [1, 1, u64::MAX],
        [1, 1, 5],
        [3, 2, 50_000_000],
        [2, 2, 5],
        [99, 1, 5]
    ]);
    let mut lines = String::new();
    for line in with_operators(ALONE, "rope").lines() {
        let mut record: Value = line.parse().unwrap();
        if let Some(stored) = record.pointer_mut("/step/operators/spans") {
            stored.clone_from(&spans);
        }
        lines += &format!("{record}\n");
    }
    let mut slices = first_step(&trace_of(&lines), "device");
    let layers = first_step(&trace_of(&ALONE.lines()), "device");
    slices.retain(|slice| !layers.contains(slice));
    assert_eq!(slices, ["gelu_erf 1140 60", "matmul 1300 50"]);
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
fn csv_writes_steps_and_layers_into_a_folder() {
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
fn csv_has_each_steps_operators_by_layer_and_by_shape() {
    let (folder, lines) = (tempfile::tempdir().unwrap(), with_operators(ALONE, "rope"));
    store(folder.path(), "run", &lines);
    run(
        folder.path(),
        "export",
        &["run", "--to", "csv", "-o", "tables"],
    )
    .unwrap();
    let read = |table: &str| {
        fs::read_to_string(folder.path().join(format!("tables/{table}.csv"))).unwrap()
    };
    let by_layer = [
        "block,rope,1,160,60,100,,",
        "block,(untracked),1,40,40,0,,",
        "block.mlp,matmul,2,270,70,200,27000000000000,6000000000",
        "block.mlp,gelu_erf,1,130,30,100,3000000000,195000000000",
    ];
    let by_shape = [
        r#"matmul,"f32 8x4, 4x32 -> 8x32",1,200,50,150,18000000000000,3000000000"#,
        r#"matmul,"f32 8x32, 32x4 -> 8x4",1,70,20,50,9000000000000,3000000000"#,
        "rope,f32 8x4,1,160,60,100,,",
        "gelu_erf,f32 8x32,1,130,30,100,3000000000,195000000000",
        "(untracked),,1,40,40,0,,",
    ];
    for (table, names, rows) in [
        ("operators", "path,op", &by_layer[..]),
        ("shapes", "op,shape", &by_shape),
    ] {
        let header = format!(
            "run,rank,phase,step,step_kind,start_s,{names},calls,total_ms,forward_ms,backward_ms,flops,bytes\n"
        );
        let mut expected = header.clone();
        for step in 0..4 {
            for row in rows {
                expected += &format!("made-up-7,0,train,{step},training,{},{row}\n", step + 1);
            }
        }
        assert_eq!(read(table), expected);
        let arguments = ["--to", "csv", "--table", table];
        assert_eq!(export(&lines, &arguments), Ok(expected));
        assert_eq!(export(&ALONE.lines(), &arguments), Ok(header));
    }
    let is_inferred = |row: &str| row.ends_with(",true");
    assert!(
        read("layers")
            .lines()
            .all(|row| is_inferred(row) == row.contains(",block.mlp,"))
    );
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
