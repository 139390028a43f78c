//! `gate` on invented runs that have operators and inferred layers.

use serde_json::{Value, json};

use super::{Folder, found, slower};
use crate::invented::ALONE;

const MS: u64 = 1_000_000;
const RELEASED_BASELINE: &str = include_str!("../../../../../tests/released/0.1/baseline.json");

/// Turns the `lines` of a run of release 0.1 into those of a later one. Most of `block.mlp` is now
/// an inferred layer, whose forward time beyond 60 ms goes on the operator `last`.
fn with_operators(lines: &str, last: &str) -> String {
    let edit = |line: &str| {
        let mut record: Value = line.parse().unwrap();
        if record["layer"]["id"] == 2 {
            record["layer"]["parameters"] = json!(0);
            let inferred = json!({"layer": {"id": 3, "parent": 2, "path": "block.mlp.fc", "kind": "linear", "parameters": 20, "inferred": true}});
            return format!("{record}\n{inferred}\n");
        }
        if let Some(step) = record.get_mut("step") {
            let mut inner = step["calls"][2].clone();
            let last_ns = inner["own"]["forward_ns"].as_u64().unwrap() - 70 * MS;
            (inner["layer"], inner["depth"]) = (json!(3), json!(2));
            inner["own"]["forward_ns"] = json!(60 * MS + last_ns);
            step["calls"][2] =
                json!({"layer": 2, "depth": 1, "own": {"forward_ns": 10 * MS, "backward_ns": 0}});
            step["calls"].as_array_mut().unwrap().push(inner);
            let by_layer = json!([
                [[1, "(untracked)"], [0, 100 * MS, 100 * MS, 0, 0]],
                [[2, "(untracked)"], [0, 10 * MS, 0, 0, 0]],
                [[3, "matmul"], [3, 60 * MS, 200 * MS, 0, 0]],
                [[3, last], [1, last_ns, 100 * MS, 0, 0]],
            ]);
            step["operators"] = json!({"sums": {"steps": 1, "by_layer": by_layer, "by_shape": []}});
        }
        format!("{record}\n")
    };
    lines.lines().map(edit).collect()
}

#[test]
fn the_operators_are_named_in_every_format_and_their_names_stay_text() {
    let name = "a|<b>\n\u{1b}";
    let folder = Folder::new(|lines| with_operators(&slower(lines), name));
    crate::store(
        folder.0.path(),
        "base",
        with_operators(&ALONE.lines(), "relu"),
    );
    let (status, json) =
        folder.pairs("--format json --also text=t --also markdown=m --also junit=x");
    let expected = json!(["regression", [["block.mlp.fc", "forward", 0.556]]]);
    assert_eq!((status, found(&json)), (1, expected));

    let outcome: Value = json.parse().unwrap();
    let operators = outcome["regressions"][0]["operators"].as_array().unwrap();
    let rounded = |operator: &Value| {
        let [base, head] = ["base", "head"].map(|side| operator[side].as_f64().unwrap().round());
        json!([operator["op"], operator["status"], base, head])
    };
    assert_eq!(
        operators.iter().map(rounded).collect::<Value>(),
        json!([[name, "new", 0.0, 80.0], ["relu", "vanished", 30.0, 0.0]])
    );
    let rest = "(new) 0 → 80.00 ms, relu (vanished) 30.00 → 0 ms";
    for (file, expected) in [
        ("t", format!("\n    operators: a|<b>\\n\\u{{1b}} {rest}\n")),
        ("x", format!("; operators: a|&lt;b&gt;\\n\\u{{1b}} {rest}\"")),
        ("m", "| Detectable change | Operators |\n|---|---|---|---|---|---|\n".into()),
        ("m", "| <code>a&#124;&#60;b&#62;&#92;n&#92;u&#123;1b&#125;</code> (new) 0 → 80.00 ms, <code>relu</code> (vanished) 30.00 → 0 ms |\n".into()),
    ] {
        assert!(folder.read(file).contains(&expected), "{}", folder.read(file));
    }
}

#[test]
fn a_released_base_or_baseline_is_compared_by_its_marked_layers() {
    let folder = Folder::new(|lines| with_operators(&lines, "relu"));
    folder.write("baseline.json", RELEASED_BASELINE);
    folder.write(
        "gate.toml",
        "[layers.'block.mlp.fc']\nthreshold_percent = 10",
    );
    let arguments = "--baseline baseline.json --config gate.toml --format json";
    let (status, json) = folder.pairs(arguments);
    let outcome: Value = json.parse().unwrap();
    for list in [
        "improvements",
        "unsettled",
        "added",
        "removed",
        "renamed",
        "notes",
    ] {
        assert_eq!((status, &outcome[list]), (0, &json!([])), "{list}");
    }

    let worse = with_operators(&slower(String::new()), "relu").replace("2048", "3072");
    crate::store(folder.0.path(), "head", worse);
    let json = folder.pairs(arguments).1;
    let changes = json!([
        ["block.mlp", "forward", 0.5],
        ["block.mlp", "activation_bytes", 0.5]
    ]);
    assert_eq!(found(&json), json!(["regression", changes]));
    let outcome: Value = json.parse().unwrap();
    assert_eq!(outcome["regressions"][0]["operators"], json!([]));
    assert_eq!(json.matches("Inferred layers count as part").count(), 1);
}
