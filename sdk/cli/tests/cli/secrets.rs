//! A credential in a command reaches the command, and nothing that is shown or stored.

#![cfg(unix)]

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::{JOULES, store};

/// Its status, and all that it printed.
fn run(folder: &Path, arguments: &[&str]) -> (Option<i32>, String) {
    let mut program = Command::new(env!("CARGO_BIN_EXE_candle-meter"));
    let program = program
        .current_dir(folder)
        .env("WANDB_API_KEY", "s3cret-inherited");
    let output = program.args(arguments).output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(!said.contains("s3cret"), "{said}");
    (output.status.code(), said)
}

#[track_caller]
fn assert_none_stored(folder: &Path) {
    for path in folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        match path.is_dir() {
            true => assert_none_stored(&path),
            false => assert!(
                !fs::read_to_string(&path).unwrap().contains("s3cret"),
                "{path:?}"
            ),
        }
    }
}

#[test]
fn the_gates_errors_hide_them() {
    let folder = tempfile::tempdir().unwrap();
    let command = "export HF_TOKEN=s3cret1; echo $HF_TOKEN $WANDB_API_KEY; false --password s3cret2 https://me:s3cret3@host";
    let (status, said) = run(
        folder.path(),
        &["gate", "--base", command, "--head", command],
    );
    assert!(
        status == Some(2) && said.contains("HF_TOKEN=***;") && said.contains("| *** ***"),
        "{said}"
    );
    let (status, said) = run(folder.path(), &["sweep", "HF_TOKEN=s3cret1", "train"]);
    assert!(
        status == Some(2) && said.contains("unexpected argument"),
        "{said}"
    );
}

#[test]
fn a_sweep_stores_none_and_resumes_with_a_new_one() {
    let folder = tempfile::tempdir().unwrap();
    store(folder.path(), "run", JOULES);
    let script = r#"echo $HF_TOKEN $WANDB_API_KEY $0; test ${#HF_TOKEN} = 7 && cp -r run "$CANDLE_METER_DIR""#;
    let sweep = |token: &str| {
        let varied = "data=https://me:s3cret2@host/a,https://me:s3cret3@host/a";
        let options = ["sweep", "--dir=kept", "--repeats=1", "--vary", varied, "--"];
        let (status, said) = run(
            folder.path(),
            &[&options[..], &["env", token, "sh", "-c", script, "{data}"]].concat(),
        );
        assert_eq!(status, Some(0), "{said}");
        assert_none_stored(folder.path());
        said
    };
    assert!(sweep("HF_TOKEN=s3cret1").contains("data=https://***@host/a #2"));
    assert!(sweep("HF_TOKEN=s3cret4").contains("2 of 2 trials are done"));

    // As 0.1 stored it.
    let design = folder.path().join("kept/design.json");
    let stored = fs::read_to_string(&design).unwrap();
    fs::write(design, stored.replace("HF_TOKEN=***", "HF_TOKEN=s3cret1")).unwrap();
    assert!(sweep("HF_TOKEN=s3cret1").contains("2 of 2 trials are done"));
}

#[test]
fn sweeps_that_differ_in_a_value_that_only_looks_like_one_are_not_the_same() {
    let folder = tempfile::tempdir().unwrap();
    store(folder.path(), "run", JOULES);
    let status = |key| {
        let script = r#"cp -r run "$CANDLE_METER_DIR""#;
        run(
            folder.path(),
            &[
                "sweep",
                "--dir=kept",
                "--repeats=1",
                "--",
                "sh",
                "-c",
                script,
                "--data-key",
                key,
            ],
        )
        .0
    };
    assert_eq!(
        ["c4_2019", "c4_2019", "c4_2020"].map(status),
        [0, 0, 2].map(Some)
    );
}
