//! The `candle-meter` program, on invented runs whose right answers are round numbers.

mod codecarbon;
mod energy;
mod export;
mod gate;
mod invented;
mod optimum;
mod plan;
mod predict;
mod ranks;
mod report;
mod sweep;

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

fn store(folder: &Path, name: &str, run: impl AsRef<[u8]>) {
    fs::create_dir_all(folder.join(name)).unwrap();
    fs::write(folder.join(name).join("rank-0.jsonl"), run).unwrap();
}
