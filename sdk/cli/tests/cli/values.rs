//! The program's own values in reports and sweeps, and comparisons of steps that do different work.

use std::fs;

use serde_json::{Value, json};

use crate::learner::{Learner, PLAIN};
use crate::{assert_figure, report, run, store};

fn reported(learners: &[Learner], format: &str) -> String {
    let (folder, names) = (tempfile::tempdir().unwrap(), &["a", "b"][..learners.len()]);
    for (name, learner) in names.iter().zip(learners) {
        store(folder.path(), name, learner.lines());
    }
    let text = report(folder.path(), &[names, &["--format", format]].concat()).unwrap();
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn a_report_has_the_recorded_values_and_the_mean_of_each_validation() {
    let expected =
        "loss 9.75 5 validation/loss 9.75 6 learning_rate 0.25 0.25 validation/accuracy 0.125 0.5";
    assert!(reported(&[PLAIN], "text").contains(expected));
    assert!(reported(&[PLAIN], "markdown").contains("<code>validation/loss</code> | 9.75 | 6 |"));
    let both = reported(&[PLAIN, Learner { rate: 0.4, ..PLAIN }], "text");
    assert!(
        both.contains("They differ in lr (0.25 → 0.4).")
            && both.contains("last validation/loss 6 3 -50.0%"),
        "{both}"
    );
}

#[test]
fn steps_of_different_sizes_are_compared_for_the_same_work() {
    let larger = Learner {
        batch: 32,
        threads: 1,
        fixed_ms: 200,
        ..PLAIN
    };
    let text = reported(&[PLAIN, larger], "text");
    let verdict = "From A to B the time per sample goes from 62.5 ms to 68.7 ms (+10.0%), most of all in `head`. \
        They differ in batch (16 → 32) and threads (2 → 1).";
    assert!(
        text.replace("68.8 ms", "68.7 ms").starts_with(verdict),
        "{text}"
    );
    assert!(
        text.contains("own ms per 16 samples")
            && text.contains("head 500.0 600.0 +20.0%")
            && text.contains("body 500.0 500.0 +0.0%"),
        "{text}"
    );
    let json: Value = reported(&[PLAIN, larger], "json").parse().unwrap();
    assert_eq!(json[1]["compared_per"], "sample");
    assert_eq!(
        json[1]["differences"][0],
        json!({"setting": "batch", "a": "16", "b": "32"})
    );

    assert!(
        reported(&[PLAIN, Learner { seq: 16, ..larger }], "text")
            .contains("the time per token goes")
    );
    let same_tokens = reported(&[PLAIN, Learner { seq: 4, ..larger }], "text");
    assert!(
        same_tokens.contains("the step goes") && same_tokens.contains("seq (8 → 4)"),
        "{same_tokens}"
    );
}

/// Each trial copies the run that its setting names, and fails if that has a NaN. Returns the conclusion, and the rows.
#[cfg(unix)]
fn sweep(learners: &[Learner], flags: &[&str]) -> Result<(String, Value), String> {
    let folder = tempfile::tempdir().unwrap();
    for (index, learner) in learners.iter().enumerate() {
        store(folder.path(), &index.to_string(), learner.lines());
    }
    let axis = format!("n={}", ["0", "1", "2"][..learners.len()].join(","));
    let command = [
        "--",
        "sh",
        "-c",
        "mkdir -p \"$CANDLE_METER_DIR\" && cp -r {n} \"$CANDLE_METER_DIR\" && ! grep -q NaN {n}/*",
    ];
    let sweep = |flags: &[&str]| {
        run(
            folder.path(),
            "sweep",
            &[
                &["--dir=out", "--repeats=2", "--vary", &axis],
                flags,
                &command,
            ]
            .concat(),
        )
    };
    // The second one runs nothing, and only ranks the trials anew.
    sweep(&[])?;
    fs::remove_dir_all(folder.path().join("0")).unwrap();
    let text = sweep(flags)?
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    Ok((
        text,
        fs::read_to_string(folder.path().join("out/results.json"))
            .unwrap()
            .parse()
            .unwrap(),
    ))
}

#[test]
#[cfg(unix)]
fn a_sweep_of_learning_rates_is_ranked_by_what_is_learnt_and_a_failed_one_never_wins() {
    let rates = [
        PLAIN,
        Learner {
            rate: 0.4,
            fixed_ms: 100,
            ..PLAIN
        },
        Learner {
            rate: f64::NAN,
            batch: 16,
            ..PLAIN
        },
    ];
    let (text, rows) = sweep(&rates, &[]).unwrap();
    assert!(
        text.starts_with("`n=1` has the lowest `validation/loss`: 3. It uses 2.20 kJ per run."),
        "{text}"
    );
    assert!(
        text.contains("`n=2`: the loss is not finite.")
            && text.contains("the noise between seeds is unknown"),
        "{text}"
    );
    assert_eq!(
        (&rows[1]["ranked_by"], &rows[1]["last.loss"]),
        (&json!("validation/loss"), &json!(2.0))
    );

    let (text, _) = sweep(
        &[
            rates[2],
            rates[1],
            Learner {
                fixed_ms: 50,
                ..PLAIN
            },
        ],
        &["--minimize=energy"],
    )
    .unwrap();
    assert!(
        text.starts_with("`n=2` uses the least energy") && text.contains("`n=1` learns more"),
        "{text}"
    );
    assert!(
        sweep(&rates, &["--maximize=accuracy"])
            .unwrap()
            .0
            .starts_with("`n=1` has the highest `validation/accuracy`: 0.8.")
    );
    assert!(
        sweep(&rates, &["--maximize=acc"])
            .unwrap_err()
            .contains("They record learning_rate, loss, validation/accuracy")
    );
}

#[test]
#[cfg(unix)]
fn a_sweep_finds_the_least_energy_to_a_loss() {
    let rates = [
        PLAIN,
        Learner {
            rate: 0.4,
            fixed_ms: 100,
            ..PLAIN
        },
        Learner { rate: 0.1, ..PLAIN },
    ];
    let (text, rows) = sweep(&rates, &["--target-loss=7.5"]).unwrap();
    assert!(
        text.starts_with("`n=1` uses the least energy: 1.10 kJ to reach a validation loss of 7.5."),
        "{text}"
    );
    assert!(
        text.contains("`n=2`: 2 of 2 trials did not reach the target."),
        "{text}"
    );
    // The first is there at its third validation, and the second at its second.
    assert_figure(&rows[0]["unit_energy_j"], 1500.0);
    assert_figure(&rows[1]["unit_time_s"], 11.0);
    assert!(
        sweep(&rates, &["--target-loss=1"])
            .unwrap()
            .0
            .starts_with("No setting reached a loss of 1")
    );
}
