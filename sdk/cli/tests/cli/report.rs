//! Times, and the reading of run files.

use std::fs;

use serde_json::{Value, json};

use crate::{report, store};

const RUN: &str = include_str!("fixtures/round-numbers.jsonl");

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
        "energy_j": null, "self_energy_j": null, "energy_basis": null, "inferred": false, "operators": [],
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
