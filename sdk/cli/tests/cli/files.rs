//! No command loses a file: not an input, not a history, and not an earlier output.

#![cfg(unix)]

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use tempfile::TempDir;

use crate::invented::ALONE;
use crate::{JOULES, store};

const CHAIN: &str = "fwd_us,out_bytes,saved_bytes\n0,8,0\n1,8,80\n1,8,80\n";
const MODEL: &str = "--model model --batch 8 --seq 16";

fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests");
    store(folder.path(), "run", JOULES);
    store(folder.path(), "gated", ALONE.lines());
    fs::create_dir(folder.path().join("model")).unwrap();
    for (from, to) in [
        ("readers/seeds/config.json", "model/config.json"),
        ("readers/seeds/steps.csv", "steps.csv"),
        ("released/0.1/every-record.jsonl", "benchmark.jsonl"),
        ("released/0.1/baseline.json", "baseline.json"),
        ("released/0.1/predictor.json", "predictor.json"),
        ("released/0.1/sweep/design.json", "design.json"),
        (
            "released/0.1/sweep/setting-1-trial-1/measurement.json",
            "measurement.json",
        ),
    ] {
        fs::copy(root.join(from), folder.path().join(to)).unwrap();
    }
    let history = format!("emissions,duration,run_id\n{}", "1,2,earlier\n".repeat(41));
    for (name, text) in [
        ("chain.csv", CHAIN),
        ("hours.csv", "time,gCO2e/kWh\n2026-01-02T03:00Z,100\n"),
        ("prices.csv", "machine,price\nbox,1\n"),
        ("rules.toml", "[step]\nmax_ms = 5000"),
        ("emissions.csv", &history[..505]),
        ("old", "an earlier output"),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

/// Every file but for locks and the drafts that a kill leaves.
fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut all = BTreeMap::new();
    for path in folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if path.is_dir() {
            all.extend(contents(&path));
        } else if !["partial", "lock"]
            .iter()
            .any(|ending| path.to_string_lossy().ends_with(ending))
        {
            all.insert(path.clone(), fs::read(path).unwrap());
        }
    }
    all
}

fn after(setup: &str, folder: &Path, arguments: &str) -> Output {
    let script = format!("{setup}\nexec \"$0\" {arguments}");
    let mut shell = Command::new("sh");
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_candle-meter")]);
    shell.current_dir(folder).output().unwrap()
}

#[test]
fn an_output_takes_the_place_of_no_input_and_of_nothing_that_was_measured() {
    let folder = folder();
    let before = contents(folder.path());
    for arguments in [
        &format!("predict {MODEL} --gpu T4 -o model/config.json"),
        &format!("choose {MODEL} --steps 9 -o model/../model/config.json"),
        "report run --intensity hours.csv -o hours.csv",
        "export run --to perfetto --intensity hours.csv -o ./hours.csv",
        "plan --chain chain.csv --memory 90% -o chain.csv",
        "cost run --machine box --prices prices.csv -o prices.csv",
        "gate gated --config rules.toml --also json=rules.toml",
        "gate gated --config rules.toml --also json=old -o old",
        "export run --to csv -o emissions.csv",
        "report run -o gated/rank-0.jsonl",
        "report run -o baseline.json",
        "sweep -o old -- sh old",
        "gate --base ./old --head ./old -o old",
        "report run -o predictor.json",
        "report run -o design.json",
        "report run -o measurement.json",
    ] {
        let output = after("", folder.path(), arguments);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && said.contains("would be lost"),
            "{arguments}: {said}"
        );
        assert!(contents(folder.path()) == before, "{arguments}");
    }
}

/// With a limit on the size of files, the write that passes it kills the process, or fails as on a
/// full disk if that signal is ignored.
#[test]
fn a_kill_or_a_full_disk_in_mid_write_leaves_every_file_whole() {
    let folder = folder();
    let sweep = r#"sweep --dir sweep --repeats 1 -- sh -c 'cp -r run "$CANDLE_METER_DIR"'"#;
    assert!(after("", folder.path(), sweep).status.success());
    let before = contents(folder.path());
    for (blocks, arguments) in [
        (1, "report run -o old"),
        (1, "report run --format html -o old"),
        (1, "export run --to perfetto -o old"),
        (0, "export run --to csv -o ."),
        (0, "export benchmark.jsonl --to optimum -o old"),
        (1, "export run --to codecarbon -o emissions.csv"),
        (1, &format!("predict {MODEL} --gpu T4 -o old")),
        (1, "predict --timings steps.csv --save predictor.json"),
        (1, &format!("choose {MODEL} --steps 9 -o old")),
        (0, "plan --chain chain.csv --memory 90% -o old"),
        (0, "cost run --usd-per-hour 1 -o old"),
        (0, "gate gated --config rules.toml -o old"),
        (0, "gate gated --baseline baseline.json --update-baseline"),
        (1, sweep),
    ] {
        for trap in ["", "trap '' XFSZ"] {
            let output = after(
                &format!("{trap}\nulimit -f {blocks}"),
                folder.path(),
                arguments,
            );
            let said = String::from_utf8_lossy(&output.stderr);
            let is_starved = said.contains("File too large") || said.contains("no storage space");
            assert!(
                output.status.signal().is_some() || is_starved,
                "{arguments}: {said}"
            );
            assert!(
                !output.status.success() && contents(folder.path()) == before,
                "{arguments}"
            );
        }
    }
}

#[test]
fn standard_output_by_name_is_added_to() {
    let folder = folder();
    assert!(
        after("", folder.path(), "report run -o /dev/stdout >>old")
            .status
            .success()
    );
    let text = fs::read_to_string(folder.path().join("old")).unwrap();
    assert!(text.starts_with("an earlier output") && text.contains("made-up"));
}
