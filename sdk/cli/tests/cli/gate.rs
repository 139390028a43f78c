//! `gate`, on commands that only leave an invented run.

#![cfg(unix)]

mod operators;

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::invented::{ALONE, Rank};

struct Folder(TempDir);

impl Folder {
    /// `base` has the usual run, and `head` what `change` makes of it.
    fn new(change: impl Fn(String) -> String) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        crate::store(folder.0.path(), "base", ALONE.lines());
        crate::store(folder.0.path(), "head", change(ALONE.lines()));
        folder
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    /// The exit status, and standard output or after status 2 standard error.
    fn gate(&self, arguments: &[&str]) -> (i32, String) {
        let mut program = Command::new(env!("CARGO_BIN_EXE_candle-meter"));
        let program = program.current_dir(&self.0).env("CANDLE_METER", "off");
        let output = program.arg("gate").args(arguments).output().unwrap();
        let status = output.status.code().unwrap();
        (
            status,
            String::from_utf8(if status == 2 {
                output.stderr
            } else {
                output.stdout
            })
            .unwrap(),
        )
    }

    fn pairs(&self, arguments: &str) -> (i32, String) {
        let [base, head] = ["base", "head"].map(|side| format!(r#"echo "{side} $CANDLE_METER $CANDLE_METER_DETAIL $CANDLE_METER_EXPORT" >>log; cp -r {side} "$CANDLE_METER_DIR""#));
        self.gate(
            &["--base", &base, "--head", &head]
                .into_iter()
                .chain(arguments.split_whitespace())
                .collect::<Vec<_>>(),
        )
    }
}

fn slower(_: String) -> String {
    Rank {
        mlp_ms: 150,
        ..ALONE
    }
    .lines()
}

fn found(json: &str) -> Value {
    let outcome: Value = serde_json::from_str(json).unwrap();
    let rounded = |change: &Value| {
        json!([
            change["layer"],
            change["measure"],
            (change["change"].as_f64().unwrap() * 1e3).round() / 1e3
        ])
    };
    json!([
        outcome["verdict"],
        Value::from_iter(
            outcome["regressions"]
                .as_array()
                .unwrap()
                .iter()
                .map(rounded)
        )
    ])
}

#[test]
fn the_same_code_passes_at_the_first_look_with_each_side_run_alike() {
    let folder = Folder::new(|same| same);
    let (status, text) = folder.pairs("");
    assert!(
        status == 0 && text.starts_with("PASS") && text.contains("could have detected +5.0%"),
        "{text}"
    );
    for pair in folder.read("log").lines().collect::<Vec<_>>().chunks(2) {
        assert!(pair.contains(&"base on all off") && pair.contains(&"head on all off"));
    }
    assert_eq!(folder.read("log").lines().count(), 10);
    assert_eq!(folder.pairs("--time-limit 0.000001").0, 3);
}

#[test]
fn a_slower_layer_is_named_in_every_format_and_its_name_stays_text() {
    let name = "a|b<c>&\\\"@d\\n::e";
    let folder = Folder::new(|lines| slower(lines).replace("block.mlp", name));
    let (status, json) = folder.pairs("--format json --also text=t --also markdown=m --also junit=x --also bencher=b --also github-benchmark=g");
    let path = "a|b<c>&\"@d\n::e";
    assert_eq!(
        (status, found(&json)),
        (1, json!(["regression", [[path, "forward", 0.5]]]))
    );
    assert!(
        folder
            .read("t")
            .contains("  - a|b<c>&\"@d\\n::e forward: +50.0% (+50.0% to +50.0%), 100.0 → 150.0 ms")
    );
    assert!(folder.read("m").contains(
        "| <code>a&#124;b&#60;c&#62;&#38;&#34;&#64;d&#92;n&#58;&#58;e</code> | forward | +50.0%"
    ));
    let case =
        r#"<testcase name="forward" classname="a|b&lt;c&gt;&amp;&quot;@d\n::e" time="0.000">"#;
    let junit = folder.read("x");
    let (_, inside) = junit.split_once(case).unwrap();
    assert!(inside.trim_start().starts_with("<failure "));
    let [bencher, benchmark] =
        ["b", "g"].map(|file| serde_json::from_str::<Value>(&folder.read(file)).unwrap());
    assert_eq!(
        bencher[format!("{path} forward")]["latency"]["value"]
            .as_f64()
            .unwrap()
            .round(),
        150e6
    );
    assert_eq!(
        [
            &benchmark[0]["name"],
            &benchmark[0]["unit"],
            &benchmark[2]["unit"]
        ],
        ["(step) step", "ms", "J"]
    );
    assert_eq!(folder.pairs("--threshold 60").0, 0);
}

#[test]
fn a_slow_layer_in_the_place_of_another_fails_until_it_is_accepted() {
    let folder = Folder::new(|lines| {
        let lines = slower(lines).replace("block.mlp", "block.gelu");
        lines.replace("dense", "gelu").replace("2048", "4096")
    });
    let (status, text) = folder.pairs("");
    assert!(
        status == 1 && text.contains("- block.gelu forward: +50.0%, 100.0 → 150.0 ms"),
        "{text}"
    );
    assert_eq!(folder.pairs("--accept other").0, 1);
    let (status, text) = folder.pairs("--accept *.gelu");
    assert!(
        text.contains("Accepted layers\n  - block.gelu") && status == 0,
        "{text}"
    );
}

#[test]
fn a_layer_that_is_slower_on_one_rank_alone_is_named() {
    let folder = Folder::new(|same| same);
    for (side, mlp_ms) in [("base", 100), ("head", 150)] {
        for (rank, mlp_ms) in [(0, 100), (1, mlp_ms)] {
            let lines = Rank {
                rank,
                ranks: 2,
                mlp_ms,
                ..ALONE
            }
            .lines();
            folder.write(&format!("{side}/rank-{rank}.jsonl"), &lines);
        }
    }
    let expected = json!(["regression", [["block.mlp", "forward", 0.5]]]);
    assert_eq!(found(&folder.pairs("--format json").1), expected);
}

#[test]
fn measured_energy_is_gated_and_modelled_energy_is_not() {
    let hungrier = |lines: String| lines.replace(r#""joules":200"#, r#""joules":242"#);
    let (_, json) = Folder::new(hungrier).pairs("--format json");
    assert_eq!(
        found(&json),
        json!(["regression", [["(step)", "energy", 0.2]]])
    );
    let modelled =
        |lines| hungrier(lines).replace(r#""basis":"measured""#, r#""basis":"modelled""#);
    assert_eq!(Folder::new(modelled).pairs("").0, 0);
}

#[test]
fn a_command_that_fails_hangs_or_records_nothing_is_an_error_with_its_output() {
    let folder = Folder::new(|lines| lines.replace(r#"{"end":"#, r#"{"cut":"#));
    for (head, cause) in [
        (
            "echo; echo ::oops >&2; exit 7",
            "exit status: 7. Its output ends:\n| \n| ::oops",
        ),
        (
            "echo waiting; sleep 600 & echo $! >child; wait",
            "was killed (--timeout allows more). Its output ends:\n| waiting",
        ),
        ("true", "no run was recorded"),
        (r#"cp -r head "$CANDLE_METER_DIR""#, "the run is incomplete"),
        (r#"cp -r base head "$CANDLE_METER_DIR""#, "several runs"),
    ] {
        // A time-out keeps real time, so no command that is meant to end gets a short one.
        let (base, timeout) = match head.contains("sleep") {
            true => (head, "1s"),
            false => (r#"cp -r base "$CANDLE_METER_DIR""#, "60s"),
        };
        let (status, message) =
            folder.gate(&["--base", base, "--head", head, "--timeout", timeout]);
        assert!(status == 2 && message.contains(cause), "{message}");
    }
    folder.write("verdict", "an earlier pass");
    assert_eq!(
        folder
            .gate(&["--base", "false", "--head", "false", "-o", "verdict"])
            .0,
        2
    );
    assert_eq!(folder.read("verdict"), "");
    if cfg!(target_os = "linux") {
        let child: u32 = folder.read("child").trim().parse().unwrap();
        let state = || fs::read_to_string(format!("/proc/{child}/stat")).ok();
        crate::wait_until(|| state().is_none_or(|state| state.contains(") Z")));
    }
}

#[test]
fn kept_runs_can_be_judged_again_but_not_against_other_hardware_or_builds() {
    let folder = Folder::new(slower);
    assert_eq!(folder.pairs("--keep kept").0, 1);
    assert_eq!(
        folder
            .gate(&["--base-runs", "kept/base", "--head-runs", "kept/head"])
            .0,
        1
    );
    assert!(
        folder
            .pairs("--keep kept")
            .1
            .contains("earlier gate's runs")
    );
    for (old, new, cause) in [
        (
            r#""debug":false"#,
            r#""debug":true"#,
            r#"build profile is "release" in the base, and "debug" in the head"#,
        ),
        (
            r#""threads":4"#,
            r#""threads":4,"cpu":"Other""#,
            "their processor is",
        ),
    ] {
        crate::store(folder.0.path(), "head", ALONE.lines().replace(old, new));
        let (status, message) = folder.gate(&[
            "--base-runs",
            "kept/base",
            "--head",
            r#"cp -r head "$CANDLE_METER_DIR""#,
        ]);
        assert!(status == 2 && message.contains(cause), "{message}");
    }
}

#[test]
fn a_baseline_holds_the_counts_of_one_run() {
    let folder = Folder::new(|lines| {
        lines
            .replace("2048", "3072")
            .replace(r#""parameters":20"#, r#""parameters":15"#)
    });
    assert!(
        folder
            .gate(&["base", "--baseline", "new/counts.json"])
            .1
            .contains("--update-baseline makes it")
    );
    assert_eq!(
        folder
            .gate(&["base", "--baseline", "new/counts.json", "--update-baseline"])
            .0,
        0
    );
    assert_eq!(
        folder.read("new/counts.json"),
        include_str!("../../../../tests/released/0.1/baseline.json")
    );
    assert_eq!(folder.gate(&["base", "--baseline", "new/counts.json"]).0, 0);

    let worse = json!([
        "regression",
        [
            ["block.mlp", "parameters", -0.25],
            ["block.mlp", "activation_bytes", 0.5]
        ]
    ]);
    let head = r#"cp -r head "$CANDLE_METER_DIR""#;
    assert_eq!(
        found(
            &folder
                .gate(&[
                    "--head",
                    head,
                    "--baseline",
                    "new/counts.json",
                    "--format",
                    "json"
                ])
                .1
        ),
        worse
    );
    assert_eq!(
        found(&folder.pairs("--baseline new/counts.json --format json").1),
        worse
    );
    folder.write("gate.toml", "count_threshold_percent = 50");
    assert_eq!(
        folder
            .gate(&[
                "head",
                "--baseline",
                "new/counts.json",
                "--config",
                "gate.toml"
            ])
            .0,
        0
    );

    assert!(
        folder
            .gate(&["base", "--baseline", "gate.toml", "--update-baseline"])
            .1
            .contains("would be lost")
    );
    folder.write(
        "newer.json",
        r#"{"format": "candle-meter baseline", "format_version": 2}"#,
    );
    assert!(
        folder
            .gate(&["base", "--baseline", "newer.json"])
            .1
            .contains("format version 2")
    );
}

#[test]
fn budgets_hold_with_a_base_or_without_and_a_wrong_rule_is_refused() {
    let folder = Folder::new(|same| same);
    folder.write("gate.toml", "[step]\nmax_ms = 800\nmax_joules = 500\nmin_parameters = 20\n[layers.block]\nmax_forward_ms = 160\nmax_activation_bytes = '2 KiB'");
    let over = json!([
        "regression",
        [["(step)", "step", 0.25], ["block", "forward", 0.25]]
    ]);
    assert_eq!(
        found(
            &folder
                .gate(&["head", "--config", "gate.toml", "--format", "json"])
                .1
        ),
        over
    );
    assert_eq!(folder.pairs("--config gate.toml").0, 1);
    for (rules, cause) in [
        ("[layers.blok]\nignore = true", r#""blok" matches no layer"#),
        ("treshold_percent = 5", "unknown field `treshold_percent`"),
        ("[step]\nmax_ms = -1", "not a number above 0"),
        ("[layers.block.mlp]\nignore = true", "in quotes"),
        ("[layers.'(data)']\nmax_forward_ms = 1", "was not measured"),
        ("", "nothing to check the run against"),
    ] {
        folder.write("gate.toml", rules);
        let (status, message) = folder.gate(&["head", "--config", "gate.toml"]);
        assert!(status == 2 && message.contains(cause), "{message}");
    }
}
