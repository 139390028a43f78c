//! `tune`, on a script that records an invented run and then never ends.

#![cfg(target_os = "linux")]

use crate::assert_figure;
use crate::invented::ALONE;

/// With `MALLOC_TRIM_THRESHOLD_`, it records `fast.jsonl`.
const SCRIPT: &str = r#"
mkdir "$CANDLE_METER_DIR/run"
cp "$(test "$MALLOC_TRIM_THRESHOLD_" && echo fast || echo slow).jsonl" "$CANDLE_METER_DIR/run/rank-0.jsonl"
exec sleep 600
"#;

/// Twelve steps, each of a second less `saved_ms`.
fn run(saved_ms: u64) -> String {
    let lines = ALONE.lines().replace(
        r#""other_ns":300000000"#,
        &format!(r#""other_ns":{}"#, (300 - saved_ms) * 1_000_000),
    );
    let copies = |line: &str| if line.starts_with(r#"{"step""#) { 3 } else { 1 };
    lines
        .lines()
        .map(|line| format!("{line}\n").repeat(copies(line)))
        .collect()
}

fn tune(files: &[(&str, &str)], command: &[&str]) -> Result<serde_json::Value, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    crate::run(
        folder.path(),
        "tune",
        &[&["--format=json", "--"], command].concat(),
    )
    .map(|json| json.parse().unwrap())
}

#[test]
fn the_variables_that_help_are_printed_with_their_speedup_and_each_trial_is_cut_short() {
    let tuned = |saved_ms| {
        tune(
            &[
                ("train.sh", SCRIPT),
                ("slow.jsonl", &run(0)),
                ("fast.jsonl", &run(saved_ms)),
            ],
            &["sh", "train.sh"],
        )
        .unwrap()
    };
    let gain = tuned(200);
    assert_figure(&gain["speedup"]["value"], 1.25);
    assert_eq!(gain["environment"].as_object().unwrap().len(), 2);
    assert_eq!(
        (&gain["loss"], &gain["pairs"]),
        (&"agrees".into(), &5.into())
    );
    let none = tuned(0);
    assert_eq!(
        (&none["speedup"]["high"], &none["environment"]),
        (&1.0.into(), &serde_json::json!({}))
    );
}

#[test]
fn a_program_that_never_trains_is_cut_short_too() {
    let [slow, fast] =
        [0, 200].map(|saved_ms| run(saved_ms).replace(r#""training":true"#, r#""training":false"#));
    let outcome = tune(
        &[
            ("infer.sh", SCRIPT),
            ("slow.jsonl", &slow),
            ("fast.jsonl", &fast),
        ],
        &["sh", "infer.sh"],
    );
    assert_figure(&outcome.unwrap()["speedup"]["value"], 1.25);
}

#[test]
fn a_command_that_fails_or_records_nothing_is_an_error() {
    assert!(tune(&[], &["false"]).unwrap_err().contains("failed"));
    assert!(
        tune(&[], &["true"])
            .unwrap_err()
            .contains("must start a meter")
    );
}
