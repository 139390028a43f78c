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

fn saved_model(folder: &Path) -> [Vec<u8>; 3] {
    ["config.json", "vocab.txt", "model.safetensors"]
        .map(|file| fs::read(folder.join("bert-output").join(file)).unwrap())
}

#[test]
fn a_run_that_diverges_fails_with_a_report_and_keeps_the_saved_model() {
    let folder = tempfile::tempdir().unwrap();
    printed(
        trainer(folder.path(), "--steps 2 --seq 8")
            .output()
            .unwrap(),
    );
    let good = saved_model(folder.path());
    for (arguments, steps, sign) in [
        ("--steps 1000 --lr 1e30", 2, "the loss is NaN at step 2"),
        ("--steps 1 --lr 1e39", 1, "has values that are not finite"),
        ("--steps 2 --lr 10", 2, "the validation loss is"),
    ] {
        let mut command = trainer(folder.path(), &format!("--seq 8 {arguments}"));
        let output = command.output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && error.contains(sign),
            "{arguments}: {error}"
        );
        assert!(String::from_utf8_lossy(&output.stdout).contains("bert.encoder.layer."));
        let summary = summarize(&folder.path().join("meter-runs")).unwrap();
        assert_eq!((summary.complete, summary.training.steps), (true, steps));
        assert!(saved_model(folder.path()) == good, "{arguments}");
    }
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

#[cfg(not(feature = "hub"))]
#[test]
fn a_hub_model_without_the_feature_gives_the_command_to_run() {
    let folder = tempfile::tempdir().unwrap();
    let output = trainer(folder.path(), "--model owner/name")
        .output()
        .unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2));
    assert!(
        error.contains("run: cargo run --release --features hub"),
        "{error}"
    );
    assert!(
        error.trim_end().ends_with(" -- --model owner/name"),
        "{error}"
    );
}

#[cfg(unix)]
mod signals {
    use std::process::Child;
    use std::time::Duration;

    use super::*;

    /// A trainer that would go on for hours, once its run file shows two steps.
    fn under_way(folder: &Path, arguments: &str) -> Child {
        let arguments = format!("--steps 1000000 --seq 8 {arguments}");
        let mut child = trainer(folder, &arguments).spawn().unwrap();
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

    fn interrupt(child: Child) -> Output {
        let interrupt = format!("kill -INT {}", child.id());
        let sent = Command::new("sh").args(["-c", &interrupt]).status();
        assert!(sent.unwrap().success());
        child.wait_with_output().unwrap()
    }

    #[test]
    fn a_killed_run_opens_and_is_incomplete() {
        let folder = tempfile::tempdir().unwrap();
        let mut child = under_way(folder.path(), "");
        child.kill().unwrap();
        child.wait().unwrap();
        let summary = summarize(&folder.path().join("meter-runs")).unwrap();
        assert!(!summary.complete && summary.to_string().contains("INCOMPLETE"));
        assert!(summary.layer("loss").unwrap().backward_ms > Some(0.0));
    }

    #[test]
    fn ctrl_c_ends_with_a_summary_and_a_saved_model() {
        let folder = tempfile::tempdir().unwrap();
        let output = interrupt(under_way(folder.path(), ""));
        assert!(printed(output).contains("steps of 1000000"));
        assert!(
            summarize(&folder.path().join("meter-runs"))
                .unwrap()
                .complete
        );
        assert!(folder.path().join("bert-output/model.safetensors").exists());
    }

    #[test]
    fn ctrl_c_saves_nothing_of_a_model_that_has_diverged() {
        let folder = tempfile::tempdir().unwrap();
        // The rate is 1 in the first step, which ruins the model and leaves its loss finite.
        let output = interrupt(under_way(folder.path(), "--lr 1e5 --dtype f64"));
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && error.contains("the validation loss is"),
            "{error}"
        );
        assert!(!folder.path().join("bert-output/model.safetensors").exists());
    }
}
