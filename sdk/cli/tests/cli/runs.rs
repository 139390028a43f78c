//! `runs`, and `report` of more than two.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::learner::{Learner, PLAIN};
use crate::{report, run, store};

fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let runs = [
        ("all/plain", PLAIN),
        (
            "all/fast",
            Learner {
                minute: 1,
                rate: 0.4,
                batch: 128,
                ..PLAIN
            },
        ),
        (
            "all/nan",
            Learner {
                minute: 2,
                rate: f64::NAN,
                ..PLAIN
            },
        ),
        (
            "all/deep/er/slow",
            Learner {
                minute: 3,
                rate: 0.1,
                batch: 32,
                name: "=1+\x1b[2J",
                ..PLAIN
            },
        ),
    ];
    for (name, learner) in runs {
        store(folder.path(), name, learner.lines());
    }
    let whole = Learner { minute: 4, ..PLAIN }.lines();
    store(folder.path(), "all/killed", &whole[..whole.len() / 2]);
    store(folder.path(), "all/broken", "not JSON");
    folder
}

fn listed(folder: &TempDir, arguments: &[&str]) -> Result<String, String> {
    let rows: Value = run(
        folder.path(),
        "runs",
        &[&["all", "--format=json"], arguments].concat(),
    )?
    .parse()
    .unwrap();
    let names: Vec<_> = rows
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row["run"].as_str().unwrap())
        .collect();
    Ok(names.join(" "))
}

#[test]
fn each_run_has_a_row_with_the_settings_that_differ_and_a_broken_one_is_marked() {
    let folder = folder();
    let text = run(folder.path(), "runs", &["all", "all/plain"]).unwrap();
    let rows: Vec<Vec<_>> = text
        .lines()
        .map(|line| line.split("  ").flat_map(str::split_whitespace).collect())
        .collect();
    assert_eq!(rows.len(), 7, "{text}");
    assert_eq!(
        rows[0].join(" "),
        "run started status batch lr seed steps step ms loss validation/loss validation/accuracy tokens/s energy"
    );
    let plain = rows[1].join(" ");
    assert!(
        plain.starts_with("plain 2026-01-02 05:00 ok 16 0.25 10 20 ")
            && plain.ends_with(" 5 6 0.5 128 2.00 kJ"),
        "{plain}"
    );
    assert!(text.contains("PROBLEM") && text.contains("The loss is not finite (non-finite-loss)."));
    assert!(
        rows[5].contains(&"SILENT")
            && rows[6].contains(&"DAMAGED")
            && text.contains("is not a run file")
    );

    let rows: Value = run(folder.path(), "runs", &["all", "--format=json"])
        .unwrap()
        .parse()
        .unwrap();
    let alone: Value = report(folder.path(), &["all/plain", "--format=json"])
        .unwrap()
        .parse()
        .unwrap();
    for field in [
        "name", "started", "tags", "verdict", "steps", "step_ms", "loss",
    ] {
        assert_eq!(rows[0][field], alone[field], "{field}");
    }
    assert_eq!(
        rows[0]["values"]["validation/loss"],
        json!({"first": 9.75, "last": 6.0})
    );
    assert_eq!(rows[0]["energy_j"], 2000.0);
}

#[test]
fn rows_sort_by_a_column_a_tag_or_a_value_and_those_without_it_are_last() {
    let folder = folder();
    for (arguments, order) in [
        (&[][..], "plain fast nan slow killed broken"),
        (&["--sort", "loss"], "fast plain killed slow nan broken"),
        (
            &["--sort", "Loss", "--reverse"],
            "slow killed plain fast nan broken",
        ),
        (
            &["--sort", "accuracy", "--reverse"],
            "fast plain slow killed nan broken",
        ),
        (&["--sort", "seed"], "killed slow nan fast plain broken"),
        (&["--sort", "batch"], "plain nan killed slow fast broken"),
        (&["--sort", "energy"], "killed plain nan slow fast broken"),
    ] {
        assert_eq!(listed(&folder, arguments).unwrap(), order, "{arguments:?}");
    }
    let error = listed(&folder, &["--sort", "acuracy"]).unwrap_err();
    assert!(
        error.contains("no run has a column \"acuracy\"") && error.contains("validation/accuracy"),
        "{error}"
    );
}

#[test]
fn filters_compare_numbers_text_and_days() {
    let folder = folder();
    for (filters, kept) in [
        (&["batch > 16"][..], "fast slow"),
        (&["batch>16", "loss<=2"], "fast"),
        (&["status!=OK"], "nan killed broken"),
        (&["lr=2.5e-1"], "plain killed"),
        (&["started=2026-01-02", "energy>4k"], "fast"),
        (&["started>2026-01-02"], ""),
    ] {
        let arguments: Vec<_> = filters
            .iter()
            .flat_map(|filter| ["--filter", filter])
            .collect();
        assert_eq!(listed(&folder, &arguments).unwrap(), kept, "{filters:?}");
    }
    assert!(
        listed(&folder, &["--filter", "loss<low"])
            .unwrap_err()
            .contains("loss is a number")
    );
    assert!(
        listed(&folder, &["--filter", "status!=finished"])
            .unwrap_err()
            .contains("The statuses are ok, problem")
    );
    assert!(
        listed(&folder, &["--filter", "bert"])
            .unwrap_err()
            .contains("as in batch=32")
    );
    assert!(
        run(folder.path(), "runs", &["missing"])
            .unwrap_err()
            .contains("cannot read missing")
    );
}

#[test]
fn a_name_stays_text_in_a_spreadsheet_and_in_a_terminal() {
    let folder = folder();
    let text = run(folder.path(), "runs", &["all", "--format=csv"]).unwrap();
    let rows: Vec<_> = csv::Reader::from_reader(text.as_bytes())
        .records()
        .map(Result::unwrap)
        .collect();
    assert_eq!(
        (&rows[3][0], &rows[3][1], &rows[3][3], &rows[3][6]),
        ("slow", "2026-01-02T03:03:00Z", "'=1+\x1b[2J", "8")
    );
    let text = run(folder.path(), "runs", &["all", "--sort=name"]).unwrap();
    assert!(
        text.contains("=1+\\u{1b}[2J") && !text.contains('\x1b'),
        "{text}"
    );
}

#[test]
fn a_report_of_three_runs_is_their_table() {
    let text = report(folder().path(), &["all/nan", "all/plain", "all/fast"]).unwrap();
    let firsts: Vec<_> = text
        .lines()
        .filter_map(|line| line.split(' ').next())
        .collect();
    assert_eq!(firsts, ["run", "nan", "plain", "fast", "Give"]);
}
