//! The trainer as a process.

use std::fs;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use candle_meter_report::summarize;

fn trainer(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bert-trainer"));
    command
        .current_dir(folder)
        .args(["--cpu", "--batch", "2"])
        .args(arguments.split_whitespace());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[track_caller]
fn printed(output: Output) -> String {
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_seed_decides_the_weights_and_the_meter_does_not() {
    let folder = tempfile::tempdir().unwrap();
    let weights = |arguments: &str, meter: &str| {
        let mut command = trainer(folder.path(), &format!("--steps 2 --seq 8 {arguments}"));
        let report = printed(command.env("CANDLE_METER", meter).output().unwrap());
        assert_eq!(report.contains("bert.encoder.layer."), meter == "on");
        fs::read(folder.path().join("bert-output/model.safetensors")).unwrap()
    };
    let first = weights("--seed 7", "on");
    assert!(first == weights("--seed 7", "off"));
    assert!(first != weights("--seed 8", "on"));
}

#[test]
fn it_learns_a_users_text_and_goes_on_from_the_saved_model() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(
        folder.path().join("text.txt"),
        "\u{feff}The cat sat on the mat.\r\n".repeat(40),
    )
    .unwrap();
    let losses = |arguments: &str| {
        let arguments = format!("--text text.txt --seq 8 {arguments}");
        printed(trainer(folder.path(), &arguments).output().unwrap());
        let summary = summarize(&folder.path().join("meter-runs")).unwrap();
        assert!(summary.complete && summary.findings.is_empty());
        assert_eq!(summary.phase("validation").unwrap().steps.steps, 8);
        (
            summary.training.loss.first.unwrap(),
            summary.training.loss.last.unwrap(),
        )
    };
    let (untrained, trained) = losses("--steps 20");
    let (resumed, _) = losses("--steps 1 --model bert-output");
    assert!(trained < untrained - 1.0 && resumed < untrained - 1.0);
}

#[test]
fn bad_input_is_named() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("short.txt"), "Too short.").unwrap();
    fs::write(folder.path().join("latin1.txt"), b"caf\xe9").unwrap();
    fs::write(
        folder.path().join("config.json"),
        r#"{"num_attention_heads": 5}"#,
    )
    .unwrap();
    for (arguments, message) in [
        ("--text absent.txt", "absent.txt: "),
        ("--text short.txt", "the text has 3 tokens"),
        ("--text latin1.txt", "UTF-8"),
        ("--seq 600", "512 positions"),
        ("--steps 0", "--steps"),
        ("--lr nan", "above 0"),
        ("--dtype bf16", "use --dtype f16"),
        ("--model ./absent", "config.json: "),
        ("--model .", "must divide hidden_size"),
        ("--output short.txt/model", "short.txt/model: "),
    ] {
        let output = trainer(folder.path(), arguments).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && error.contains(message),
            "{arguments}: {error}"
        );
    }
}

#[cfg(unix)]
mod signals {
    use std::process::Child;
    use std::time::Duration;

    use super::*;

    /// A trainer that would go on for hours, once its run file shows two steps.
    fn under_way(folder: &Path) -> Child {
        let mut child = trainer(folder, "--steps 1000000 --seq 8").spawn().unwrap();
        let steps =
            || summarize(&folder.join("meter-runs")).map_or(0, |summary| summary.training.steps);
        for _ in 0..6000 {
            if steps() >= 2 {
                return child;
            }
            assert_eq!(child.try_wait().unwrap(), None);
            std::thread::sleep(Duration::from_millis(20));
        }
        child.kill().unwrap();
        panic!(
            "no steps reached the run file: {:?}",
            child.wait_with_output()
        );
    }

    #[test]
    fn a_killed_run_opens_and_is_incomplete() {
        let folder = tempfile::tempdir().unwrap();
        let mut child = under_way(folder.path());
        child.kill().unwrap();
        child.wait().unwrap();
        let summary = summarize(&folder.path().join("meter-runs")).unwrap();
        assert!(!summary.complete && summary.to_string().contains("INCOMPLETE"));
        assert!(summary.layer("loss").unwrap().backward_ms > Some(0.0));
    }

    #[test]
    fn ctrl_c_ends_with_a_summary_and_a_saved_model() {
        let folder = tempfile::tempdir().unwrap();
        let child = under_way(folder.path());
        let interrupt = format!("kill -INT {}", child.id());
        assert!(
            Command::new("sh")
                .args(["-c", &interrupt])
                .status()
                .unwrap()
                .success()
        );
        assert!(printed(child.wait_with_output().unwrap()).contains("steps of 1000000"));
        assert!(
            summarize(&folder.path().join("meter-runs"))
                .unwrap()
                .complete
        );
        assert!(folder.path().join("bert-output/model.safetensors").exists());
    }
}
