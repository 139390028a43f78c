//! `watch`, in a pseudo-terminal. Its live runs are this program, run again.

#![cfg(unix)]

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use candle_meter::Meter;
use candle_meter_tests::models::Stack;
use candle_meter_tests::terminal::Terminal;

use crate::invented::{ALONE, Rank};
use crate::learner::{Learner, PLAIN};
use crate::{run, store};

const SMALL: [u16; 2] = [80, 24];
const WIDE: [u16; 2] = [160, 50];

fn watch(path: &Path, size: [u16; 2]) -> Terminal {
    Terminal::start(
        env!("CARGO_BIN_EXE_candle-meter"),
        &["watch".as_ref(), path],
        size,
    )
    .unwrap()
}

#[test]
#[ignore = "the other tests run it as their child process"]
fn train() {
    let Ok(name) = std::env::var("TRAINER") else {
        return;
    };
    let mut stack = Stack::new(1, (8, 8), &candle_core::Device::Cpu).unwrap();
    let meter = Meter::builder(name).total_steps(10_000).start().unwrap();
    for index in (0..10_000).take_while(|_| !Path::new("stop").exists()) {
        let step = meter.step();
        candle_meter::layer("encoder", || std::thread::sleep(Duration::from_millis(10)));
        stack.train().unwrap();
        step.samples(8)
            .loss(1.0 / f64::from(index + 1))
            .record("accuracy", 0.5);
    }
    meter.finish().unwrap();
}

struct Trainer(Child);

impl Trainer {
    fn start(folder: &Path, name: &str, variables: &[(&str, &str)]) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--ignored", "--exact", "watch::train"])
            .current_dir(folder);
        command
            .env("TRAINER", name)
            .env_remove("CANDLE_METER_DIR")
            .envs(variables.iter().copied());
        Self(
            command
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }
}

/// This is `kill -9`.
impl Drop for Trainer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn it_waits_for_a_run_follows_the_newest_and_says_how_each_stopped() {
    let folder = tempfile::tempdir().unwrap();
    let mut terminal = watch(&folder.path().join("meter-runs"), SMALL);
    terminal.wait_for(&["Waiting for a run"]).unwrap();
    let first = Trainer::start(folder.path(), "first", &[]);
    terminal
        .wait_for(&[
            "first-",
            "RUNNING",
            "of 10000",
            " left",
            "samples/s",
            "loss",
            "accuracy  0.5",
            "encoder",
        ])
        .unwrap();
    terminal.press("\x1b[C").unwrap();
    terminal
        .wait_for(&["learning_rate  1e-6", "matmul"])
        .unwrap();
    drop(first);
    assert!(
        !terminal
            .wait_for(&["DIED", "The run has died"])
            .unwrap()
            .contains(" left")
    );

    let _second = Trainer::start(folder.path(), "second", &[]);
    terminal.wait_for(&["second-", "RUNNING"]).unwrap();
    fs::write(folder.path().join("stop"), "").unwrap();
    terminal.wait_for(&["FINISHED"]).unwrap();
    assert!(!terminal.is_restored());
    terminal.press("\x03").unwrap();
    assert_eq!(terminal.exit_status().unwrap(), 0);
    assert!(terminal.is_restored());
}

#[test]
fn each_rank_has_a_row_and_one_that_dies_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let [_first, second] = ["0", "1"].map(|rank| {
        Trainer::start(
            folder.path(),
            "job",
            &[
                ("CANDLE_METER_RANK", rank),
                ("CANDLE_METER_RANKS", "2"),
                ("CANDLE_METER_JOB", "7"),
            ],
        )
    });
    let terminals = [SMALL, WIDE].map(|size| watch(&folder.path().join("meter-runs"), size));
    for terminal in &terminals {
        terminal
            .wait_for(&["2 ranks", "rank 0 ", "rank 1 ", "RUNNING", "encoder"])
            .unwrap();
    }
    drop(second);
    for terminal in terminals {
        let text = terminal.wait_for(&["DIED", " died "]).unwrap();
        let has = |rank: &str, state: &str| {
            text.lines()
                .any(|line| line.starts_with(rank) && line.contains(state))
        };
        assert!(has("rank 0", "running") && has("rank 1", "died"), "{text}");
    }
}

#[test]
fn it_reads_only_what_is_new_even_from_the_middle_of_a_line_and_starts_again_with_a_new_file() {
    let (folder, lines) = (
        tempfile::tempdir().unwrap(),
        Learner {
            rate: f64::NAN,
            ..PLAIN
        }
        .lines(),
    );
    let (before, after) = lines.split_at(lines.find(r#""index":10"#).unwrap());
    store(folder.path(), "run", before);
    let terminal = watch(folder.path(), WIDE);
    terminal
        .wait_for(&["step 10 of 20", "has probably died"])
        .unwrap();

    // If it read the start again, it would find a damaged line there.
    let path = folder.path().join("run/rank-0.jsonl");
    let spoilt = before.replacen(r#"{"step":"#, "not json", 1) + after;
    File::options()
        .write(true)
        .open(&path)
        .unwrap()
        .write_all(spoilt.as_bytes())
        .unwrap();
    let text = terminal
        .wait_for(&["step 20 of 20", "FINISHED", "The loss is not finite"])
        .unwrap();
    assert!(!text.contains("damaged"), "{text}");
    fs::write(&path, ALONE.lines()).unwrap();
    terminal
        .wait_for(&["made-up on cuda:0", "block.mlp"])
        .unwrap();
}

#[test]
fn keys_reach_every_chart_and_any_size_can_be_drawn() {
    let folder = tempfile::tempdir().unwrap();
    store(folder.path(), "run", PLAIN.lines());
    let mut terminal = watch(folder.path(), SMALL);
    terminal
        .wait_for(&["loss  5  validation 6", "more charts: 3"])
        .unwrap();
    terminal.press(&"\x1b[C".repeat(9)).unwrap();
    terminal
        .wait_for(&["power  cpu 100 W", "step time"])
        .unwrap();
    watch(folder.path(), [30, 24])
        .wait_for(&["q quit  ←→ charts  ↑↓ findings\n"])
        .unwrap();
    for size in [[1, 1], [2, 30], [30, 2], [12, 9], [40, 14], WIDE] {
        terminal.resize(size).unwrap();
        terminal.press("f").unwrap();
        std::thread::sleep(Duration::from_millis(30));
    }
    terminal
        .wait_for(&["loss  5", "learning_rate  0.25", "power  cpu"])
        .unwrap();

    let id = terminal.process_id().unwrap().to_string();
    assert!(
        Command::new("sh")
            .args(["-c", "kill $0", &id])
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(terminal.exit_status().unwrap(), 130);
    assert!(terminal.is_restored());
}

#[test]
fn names_with_escape_codes_stay_text() {
    let (folder, code) = (tempfile::tempdir().unwrap(), r"\u001b[?1049l");
    let lines = Rank { ranks: 2, ..ALONE }.lines();
    let names = ["made-up", "block.mlp", "rate", "node-a"];
    let lines = names.iter().fold(lines, |lines, name| {
        lines.replace(&format!("\"{name}\""), &format!("\"{code}\""))
    });
    store(folder.path(), "\x1b[?1049l", lines);
    let text = watch(folder.path(), WIDE)
        .wait_for(&["layers", "rank 0", "q quit"])
        .unwrap();
    assert_eq!(text.matches(r"\u{1b}[?1049l").count(), 5, "{text}");
    assert!(
        !run(folder.path(), "watch", &["."])
            .unwrap()
            .contains('\x1b')
    );
}

#[test]
fn without_a_terminal_it_prints_one_frame() {
    let folder = tempfile::tempdir().unwrap();
    store(folder.path(), "run", PLAIN.lines());
    let text = run(folder.path(), "watch", &["run"]).unwrap();
    for words in [
        "FINISHED",
        "step 20 of 20",
        "2.00 kJ (measured)",
        "accuracy  validation 0.5",
        "head",
        "The run has finished.",
    ] {
        assert!(text.contains(words), "{words}: {text}");
    }
    assert!(
        run(folder.path(), "watch", &["missing"])
            .unwrap_err()
            .contains("cannot read missing")
    );
}
