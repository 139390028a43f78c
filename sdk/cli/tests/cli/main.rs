//! The `candle-meter` program, on invented runs whose right answers are round numbers.

mod choose;
mod codecarbon;
mod completions;
mod cost;
mod doctor;
mod energy;
mod export;
mod files;
mod gate;
mod invented;
mod learner;
mod names;
mod optimum;
mod otlp;
mod plan;
mod predict;
mod ranks;
mod released;
mod report;
mod runs;
mod secrets;
mod sweep;
mod tune;
mod values;
mod vertex;
mod watch;

use std::fs;
use std::path::Path;
use std::process::Command;

/// Ten seconds on a GPU, beside a processor at 10 W: two idle at 50 W, two calibrating a layer at
/// 300 W, four steps at 200 W, one of validation at 100 W, and one more at 50 W. The hour turns
/// after six.
const JOULES: &str = include_str!("fixtures/round-joules.jsonl");

/// Standard output, or standard error after exit status 2.
fn run(folder: &Path, command: &str, arguments: &[&str]) -> Result<String, String> {
    let mut program = Command::new(env!("CARGO_BIN_EXE_candle-meter"));
    let program = program
        .current_dir(folder)
        .env("TZ", "<+02>-2")
        .arg(command);
    let output = program.args(arguments).output().unwrap();
    match output.status.code() {
        Some(0) => Ok(String::from_utf8(output.stdout).unwrap()),
        Some(2) => Err(String::from_utf8(output.stderr).unwrap()),
        _ => panic!("{output:?}"),
    }
}

fn report(folder: &Path, arguments: &[&str]) -> Result<String, String> {
    run(folder, "report", arguments)
}

/// Writes the files into a new folder, and reads the command's JSON.
fn answer(files: &[(&str, &str)], command: &str) -> Result<serde_json::Value, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let words: Vec<_> = command.split(' ').chain(["--format=json"]).collect();
    run(folder.path(), words[0], &words[1..]).map(|text| text.parse().unwrap())
}

/// To nine digits.
#[track_caller]
fn assert_figure(found: &serde_json::Value, expected: f64) {
    let is_near = |figure: f64| (figure - expected).abs() <= 1e-10 * expected;
    assert!(
        found.as_f64().is_some_and(is_near),
        "{found} is not {expected}"
    );
}

/// For another process. Gives up after a minute, which only a hang takes.
#[cfg(unix)]
#[track_caller]
fn wait_until(condition: impl Fn() -> bool) {
    let start = std::time::Instant::now();
    while !condition() {
        assert!(start.elapsed().as_secs() < 60, "it never came");
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

fn store(folder: &Path, name: &str, run: impl AsRef<[u8]>) {
    fs::create_dir_all(folder.join(name)).unwrap();
    fs::write(folder.join(name).join("rank-0.jsonl"), run).unwrap();
}
