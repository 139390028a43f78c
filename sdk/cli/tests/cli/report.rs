//! Times, and the reading of run files.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};

use crate::invented::{ALONE, Rank};
use crate::{report, store};

const RUN: &str = include_str!("fixtures/round-numbers.jsonl");

/// A rank's file with operators in its steps. `block` has untracked work and a `custom` operation.
/// `block.mlp` is inferred, and has two products and an activation, which takes any extra `mlp_ms`.
pub(crate) fn with_operators(rank: Rank, custom: &str) -> String {
    let (wide, narrow) = ("f32 8x4, 4x32 -> 8x32", "f32 8x32, 32x4 -> 8x4");
    // The segment, operator, shape, milliseconds, FLOPs and bytes of each call.
    let calls = [
        (1, "(untracked)", "", 40, 0.0, 0.0),
        (1, custom, "f32 8x4", 60, 0.0, 0.0),
        (2, "matmul", wide, 50, 6e12, 1e9),
        (2, "gelu_erf", "f32 8x32", rank.mlp_ms - 70, 1e9, 65e9),
        (2, "matmul", narrow, 20, 3e12, 1e9),
        (3, "matmul", narrow, 50, 6e12, 2e9),
        (3, "gelu_erf", "f32 8x32", 100, 2e9, 130e9),
        (3, "matmul", wide, 150, 12e12, 2e9),
        (4, custom, "f32 8x4", 100, 0.0, 0.0),
    ];
    type Cost = (u64, u64, u64, f64, f64);
    let (mut by_layer, mut by_shape) = (BTreeMap::<_, Cost>::new(), BTreeMap::<_, Cost>::new());
    for (segment, op, shape, ms, flops, bytes) in calls {
        let layer = if matches!(segment, 2 | 3) { 2 } else { 1 };
        for cost in [
            by_layer.entry((layer, op)).or_default(),
            by_shape.entry((op, shape)).or_default(),
        ] {
            match segment {
                1 | 2 => (cost.0, cost.1) = (cost.0 + 1, cost.1 + ms * 1_000_000),
                _ => cost.2 += ms * 1_000_000,
            }
            (cost.3, cost.4) = (cost.3 + flops, cost.4 + bytes);
        }
    }
    let spans = calls.map(|(segment, op, shape, ms, ..)| {
        let index = by_shape.keys().position(|key| *key == (op, shape));
        json!([segment, index, ms * 1_000_000])
    });
    let by_layer: Vec<_> = by_layer.into_iter().collect();
    let by_shape: Vec<_> = by_shape.into_iter().collect();
    let sums = json!({"steps": 1, "by_layer": by_layer, "by_shape": by_shape});
    let limits = json!({"limits": {"flops_per_s": 4e14, "bytes_per_s": 3e12, "basis": "modelled"}});

    let mut lines = String::new();
    for line in rank.lines().lines() {
        let mut record: Value = line.parse().unwrap();
        if let Some(step) = record.get_mut("step") {
            step["operators"] = json!({"sums": sums, "spans": spans});
        } else if let Some(layer) = record.get_mut("layer") {
            layer["inferred"] = json!(layer["path"] == "block.mlp");
        } else if record.get("end").is_some() {
            lines += &format!("{limits}\n");
        }
        lines += &format!("{record}\n");
    }
    lines
}

/// The lines from the one that starts with `title` to the next blank one, with single spaces.
pub(crate) fn section(text: &str, title: &str) -> Vec<String> {
    let lines = text.lines().skip_while(|line| !line.starts_with(title));
    let lines = lines.take_while(|line| !line.is_empty());
    lines
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect()
}

fn compared(a: &str, b: &str, format: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    store(folder.path(), "a", a);
    store(folder.path(), "b", b);
    report(folder.path(), &["a", "b", "--format", format]).unwrap()
}

fn report_on(run: impl AsRef<[u8]>, format: &str) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    store(folder.path(), "run", run);
    report(folder.path(), &["run", "--format", format])
}

fn json_of(run: impl AsRef<[u8]>) -> Value {
    report_on(run, "json").unwrap().parse().unwrap()
}

#[test]
fn json_has_the_right_figures() {
    let report = json_of(RUN);
    let expected = json!({
        "format_version": 1, "name": "made-up", "complete": true, "device": "cpu", "clock": "host",
        "steps": 4, "detailed_steps": 1, "dropped": 0, "samples": 32, "samples_per_s": 200.0,
        "tokens": null, "loss": {"first": 4.0, "last": 2.0}, "findings": [],
        "breakdown_ms": {"data": 2.0, "forward": 10.0, "backward": 20.0, "optimizer": 5.0, "other": 3.0},
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(report.get(field), Some(value), "{field}");
    }
    for (quantile, ms) in [("median", 40.0), ("p95", 50.0)] {
        assert!((report["step_ms"][quantile].as_f64().unwrap() / ms - 1.0).abs() < 1e-3);
    }
    let block = json!({
        "path": "h.0", "parent": null, "kind": "block", "calls": 1.0, "total_ms": 12.0, "self_ms": 3.0,
        "forward_ms": 4.0, "backward_ms": 8.0, "self_forward_ms": 1.0, "self_backward_ms": 2.0,
        "host_forward_ms": null, "host_backward_ms": null,
        "parameters": 20, "activation_bytes": 2048, "nodes": 4, "recompute_ms": null, "flops": null, "flops_per_s": null,
        "energy_j": null, "self_energy_j": null, "gradient_norm": null, "weight_norm": null, "update_ratio": null,
        "energy_basis": null, "inferred": false, "operators": [],
    });
    assert_eq!(report["layers"][2], block);
}

#[test]
fn text_folds_blocks_and_puts_the_costliest_first() {
    assert_eq!(
        report_on(RUN, "text").unwrap(),
        include_str!("fixtures/round-numbers.txt")
    );
}

#[test]
fn a_slow_block_stays_out_of_the_fold() {
    let slow = RUN.replace(
        r#""layer":5,"depth":1,"own":{"forward_ns":3"#,
        r#""layer":5,"depth":1,"own":{"forward_ns":93"#,
    );
    let text = report_on(slow, "text").unwrap();
    assert!(text.find("\nh.1 ").unwrap() < text.find("\nh.0 ").unwrap());
}

#[test]
fn hostile_names_and_huge_figures_stay_text_in_100_columns() {
    let name = format!("\\u001b[2J\\n{}", "x".repeat(300));
    let run = RUN
        .replace("made-up", &name)
        .replace("embed\"", &format!("{name}\""));
    let run = run
        .replace(":3000000", &format!(":{}", u64::MAX))
        .replace(":2048", &format!(":{}", u64::MAX));
    let text = report_on(run.replace("\"train\"", &format!("\"{name}\"")), "text").unwrap();
    assert!(text.contains("xxx") && !text.contains('\u{1b}'));
    assert!(
        text.lines().all(|line| line.chars().count() <= 100),
        "{text}"
    );
}

#[test]
fn resaved_and_extended_files_give_the_same_report() {
    let from_the_future = RUN
        .replace("{\"end\"", "{\"weather\":{\"rain\":[1]}}\n{\"end\"")
        .replace("\"training\"", "\"new\":{},\"training\"");
    let on_windows = format!("\u{feff}{}", RUN.replace('\n', "\r\n"));
    for run in [
        from_the_future,
        on_windows,
        RUN.replace('\n', "\n\n"),
        RUN.trim_end().to_owned(),
    ] {
        assert_ne!(run, RUN);
        assert_eq!(json_of(run), json_of(RUN));
    }
}

#[test]
fn a_file_cut_anywhere_opens_as_incomplete() {
    for length in (RUN.find('\n').unwrap()..RUN.len() - 2).step_by(97) {
        let report = json_of(&RUN[..length]);
        let whole_steps = RUN[..length + 1]
            .split_inclusive('\n')
            .filter(|line| line.starts_with("{\"step") && line.ends_with('\n'));
        assert_eq!(report["steps"], whole_steps.count());
        assert_eq!(
            (&report["complete"], &report["findings"]),
            (&json!(false), &json!([]))
        );
    }
}

#[test]
fn a_damaged_line_is_reported_and_the_rest_is_read() {
    let report = json_of(RUN.replace("\"index\":2", "\0\0"));
    assert_eq!(
        (&report["steps"], &report["findings"][0]["code"]),
        (&json!(3), &json!("damaged-file"))
    );
    assert!(
        report["findings"][0]["message"]
            .as_str()
            .unwrap()
            .contains("line 10")
    );
}

#[test]
fn layers_that_make_no_tree_do_no_harm() {
    let cycle = RUN
        .replace(r#""id":2,"parent":null"#, r#""id":2,"parent":3"#)
        .replace("h.1.mlp", "h.1");
    let text = report_on(cycle.replace(r#""layer":1,"#, r#""layer":77,"#), "text").unwrap();
    assert!(text.contains("(layer 77)") && text.contains("h.* ×2"));
}

#[test]
fn what_is_not_a_readable_run_is_refused_by_name() {
    for (run, message) in [
        (String::new(), "is empty"),
        ("step,loss\n".to_owned(), "is not a run file"),
        (
            r#"{"run":{"format_version":2}}"#.to_owned(),
            "format version 2",
        ),
        (RUN.repeat(2), "line 13 of run"),
        ("x".repeat(65 << 20), "limit of 64 MiB"),
    ] {
        let error = report_on(run, "text").unwrap_err();
        assert!(error.contains(message), "{error}");
    }
    let folder = tempfile::tempdir().unwrap();
    assert!(
        report(folder.path(), &["."])
            .unwrap_err()
            .contains("holds no runs")
    );
    assert!(
        report(folder.path(), &["absent"])
            .unwrap_err()
            .contains("cannot read absent")
    );
}

#[test]
fn a_folder_of_runs_means_its_newest_and_several_runs_are_an_array() {
    let folder = tempfile::tempdir().unwrap();
    store(
        folder.path(),
        "a",
        RUN.replace("2026-", "2027-").replace("made-up", "newest"),
    );
    store(folder.path(), "b", RUN);
    assert_eq!(
        report(
            folder.path(),
            &[".", "b", "--format", "JSON", "--output", "out.json"]
        ),
        Ok(String::new())
    );
    let both: Value = fs::read_to_string(folder.path().join("out.json"))
        .unwrap()
        .parse()
        .unwrap();
    assert_eq!(
        (&both[0]["name"], &both[1]["name"]),
        (&json!("newest"), &json!("made-up"))
    );
}

#[test]
fn output_never_replaces_a_run() {
    let folder = tempfile::tempdir().unwrap();
    store(folder.path(), "run", RUN);
    assert!(report(folder.path(), &["run", "--output", "run/rank-0.jsonl"]).is_err());
    assert_eq!(
        fs::read_to_string(folder.path().join("run/rank-0.jsonl")).unwrap(),
        RUN
    );
}

#[test]
fn two_runs_are_compared_layer_by_layer() {
    let folder = tempfile::tempdir().unwrap();
    let slower = RUN
        .replace(r#""forward_ns":8000000"#, r#""forward_ns":17000000"#)
        .replace(r#""forward_ns":10000000"#, r#""forward_ns":19000000"#)
        .replace(r#""forward_ns":12000000"#, r#""forward_ns":21000000"#)
        .replace(
            r#""layer":5,"depth":1,"own":{"forward_ns":3"#,
            r#""layer":5,"depth":1,"own":{"forward_ns":12"#,
        )
        .replace(r#""path":"embed""#, r#""path":"table""#);
    store(folder.path(), "a", RUN);
    store(folder.path(), "b", slower);
    let text = report(folder.path(), &["a", "b"]).unwrap();
    let rows = text.lines().skip_while(|line| !line.starts_with("Layers"));
    let rows: Vec<_> = rows
        .map(|row| row.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    assert_eq!(rows[1], "h.1.mlp 9.00 18.00 +100.0% +300.0% +0.0% +0.0%");
    assert!(rows[2].starts_with("embed") && rows[2].ends_with("- only in A"));
    assert!(rows[3].starts_with("table -") && rows[3].ends_with("only in B"));

    report(folder.path(), &["a", "b", "-o", "both.md"]).unwrap();
    let markdown = fs::read_to_string(folder.path().join("both.md")).unwrap();
    assert!(markdown.contains("\n| <code>h.1.mlp</code> | 9.00 | 18.00 | +100.0% |"));
}

#[test]
fn names_stay_text_in_markdown_and_html() {
    let name = "</script><b>|`*x*` [a](b) @team http://x";
    let run = RUN.replace("made-up", name).replace("embed", name);
    let markdown = report_on(&run, "markdown")
        .unwrap()
        .replace("<code>", "")
        .replace("</code>", "");
    assert!(markdown.contains("&#60;/script&#62;&#60;b&#62;&#124;"));
    assert!(!markdown.contains(['<', '`', '*', '[', '@']) && !markdown.contains("://"));
    assert_eq!(
        report_on(&run, "html")
            .unwrap()
            .matches("</script>")
            .count(),
        2
    );
}

#[test]
fn operators_are_shown_against_the_devices_limits() {
    let run = with_operators(ALONE, "rope");
    assert_eq!(
        section(&report_on(&run, "text").unwrap(), "Operators")[1..],
        [
            "matmul 27.0% 70.00 200.0 2 100 TFLOP/s 25.0%",
            "rope 16.0% 60.00 100.0 1 - -",
            "gelu_erf 13.0% 30.00 100.0 1 1.50 TB/s 50.0%",
            "(untracked) 4.0% 40.00 0 1 - -",
            "Forward times are apportioned. This device reaches 400 TFLOP/s and 3.00 TB/s (specified).",
        ]
    );
    let markdown = report_on(&run, "markdown").unwrap();
    let row = "\n| <code>gelu_erf</code> | 13.0% | 30.00 | 100.0 | 1 | 1.50 TB/s | 50.0% |\n";
    assert!(
        markdown.contains("\n### Operators\n") && markdown.contains(row),
        "{markdown}"
    );
}

#[test]
fn two_runs_are_compared_operator_by_operator() {
    let a = with_operators(ALONE, "rope");
    let slower = Rank {
        mlp_ms: 295,
        ..ALONE
    };
    let b =
        with_operators(slower, "fused").replace("\"other_ns\":105000000", "\"other_ns\":300000000");
    let text = compared(&a, &b, "text");
    let verdict = section(&text, "From A").join(" ");
    assert!(
        verdict.ends_with("in `block.mlp` and in the operator `gelu_erf`."),
        "{verdict}"
    );
    assert_eq!(
        section(&text, "Operators")[1..4],
        [
            "gelu_erf 130.0 325.0 +150.0% +650.0% +0.0% +0.0%",
            "fused - 160.0 only in B",
            "rope 160.0 - only in A",
        ]
    );
    assert!(
        compared(&a, &b, "markdown")
            .contains("\n| <code>gelu_erf</code> | 130.0 | 325.0 | +150.0% |")
    );

    let mut both: Value = compared(&a, &b, "json").parse().unwrap();
    let changes = both[1]
        .as_object_mut()
        .unwrap()
        .remove("operator_changes")
        .unwrap();
    let change = |op: &str, [all, forward, backward, calls]: [f64; 4]| json!({"op": op, "change_ms": all, "forward_change_ms": forward, "backward_change_ms": backward, "calls_change": calls});
    assert_eq!(changes[0], change("gelu_erf", [195.0, 195.0, 0.0, 0.0]));
    assert_eq!(changes[2], change("rope", [-160.0, -60.0, -100.0, -1.0]));
    assert_eq!(
        [&both[0]["operators"], &both[1]["operators"]],
        [&json_of(a)["operators"], &json_of(b)["operators"]]
    );
}

#[test]
fn no_operator_is_blamed_for_a_longer_wait_for_data() {
    let slower = Rank {
        mlp_ms: 110,
        ..ALONE
    };
    let b =
        with_operators(slower, "rope").replace("\"data_ns\":100000000", "\"data_ns\":900000000");
    let verdict = section(
        &compared(&with_operators(ALONE, "rope"), &b, "text"),
        "From A",
    )
    .join(" ");
    assert!(verdict.ends_with("most of all in `(data)`."), "{verdict}");
}

#[test]
fn operators_are_not_compared_with_a_run_that_has_none() {
    let (old, new) = (ALONE.lines(), with_operators(ALONE, "rope"));
    let text = compared(&old, &new, "text");
    assert!(
        text.contains("A has no record of its operators") && section(&text, "Operators").is_empty(),
        "{text}"
    );
    let both: Value = compared(&old, &new, "json").parse().unwrap();
    assert_eq!(both[1].get("operator_changes"), Some(&Value::Null));
    assert!(!compared(&old, &old, "text").contains("perator"));
}
