//! Which machine to rent.

use std::process::Command;

use serde_json::Value;

use crate::{JOULES, answer, assert_figure};

const BERT: &str = r#"{"model_type": "bert", "num_hidden_layers": 12, "hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072, "vocab_size": 30522, "max_position_embeddings": 512}"#;
const LIST: &str = "provider,machine,gpu,gpus,price\nlab,small,T4,1,1\nlab,dear,T4,1,2\nlab,pair,T4,2,2\nlab,large,H100,1,90\nlab,odd,Z9,1,1\n\
    gcp,n1-standard-64,T4,1,0.01\nvertex,n1-standard-2,T4,1,0.01";

fn choose(arguments: &str) -> Result<Value, String> {
    let run = JOULES.replace("Made-up GPU", "Tesla T4");
    answer(
        &[("bert", BERT), ("list", LIST), ("run", &run)],
        &format!("choose --prices list {arguments}"),
    )
}

fn described(arguments: &str) -> Value {
    choose(&format!("--model bert --steps 1000 --seq 128 {arguments}")).unwrap()
}

fn shapes(ranking: &Value) -> &[Value] {
    ranking["shapes"].as_array().unwrap()
}

fn machines(ranking: &Value, holds: fn(&Value) -> bool) -> Vec<&str> {
    shapes(ranking)
        .iter()
        .filter(|shape| holds(shape))
        .map(|shape| shape["machine"].as_str().unwrap())
        .collect()
}

fn value(shape: &Value, field: &str) -> f64 {
    shape[field]["value"].as_f64().unwrap()
}

#[test]
fn the_whole_table_is_ranked_with_intervals_and_no_forbidden_pairing() {
    let ranking = described("--batch 16");
    let hosts: Value = include_str!("../../../prices/data/google.json")
        .parse()
        .unwrap();
    assert!(shapes(&ranking).len() > 1000);
    assert!(shapes(&ranking).is_sorted_by_key(|shape| value(shape, "cost_usd")));
    for (field, expected) in [
        ("provider", Value::from("gcp")),
        ("provider", "vertex".into()),
        ("on_front", true.into()),
    ] {
        let is_so = |shape: &Value| shape[field] == expected;
        assert!(
            shapes(&ranking).iter().any(is_so),
            "no {field} is {expected}"
        );
    }
    for shape in shapes(&ranking) {
        if shape["provider"] == "gcp" || shape["provider"] == "vertex" {
            let counts =
                &hosts[shape["machine"].as_str().unwrap()]["takes"][shape["gpu"].as_str().unwrap()];
            assert!(
                counts
                    .as_array()
                    .is_some_and(|counts| counts.contains(&shape["gpus"])),
                "{shape}"
            );
        }
        for field in ["time_s", "cost_usd", "gpu_utilization_percent"] {
            let bounds =
                ["low", "value", "high"].map(|bound| shape[field][bound].as_f64().unwrap());
            assert!(bounds.is_sorted() && bounds[0] < bounds[2], "{shape}");
        }
        let beats = |other: &Value| {
            ["time_s", "cost_usd"]
                .iter()
                .all(|figure| value(other, figure) < value(shape, figure))
        };
        assert!(shape["on_front"] == false || !shapes(&ranking).iter().any(beats));
    }
    assert!(
        shapes(&ranking)
            .iter()
            .filter(|shape| shape["kg_co2e"].is_object())
            .count()
            > 1000
    );
}

#[test]
fn the_front_leaves_out_what_is_dearer_and_no_faster() {
    let ranking = described("--batch 16 --provider lab");
    assert_eq!(
        machines(&ranking, |shape| shape["on_front"] == true),
        ["small", "pair", "large"]
    );
    assert_eq!(ranking["left_out"][0]["gpus"][0], "1xZ9");
    assert!(
        ranking["assumptions"][0]
            .as_str()
            .unwrap()
            .starts_with("Several GPUs split the batch")
    );
    assert_eq!(
        machines(&described("--batch 16 --provider lab --by time"), |_| true)[0],
        "large"
    );
}

#[test]
fn what_does_not_fit_or_lacks_the_type_is_left_out_and_said() {
    for (arguments, reason) in [
        ("--batch 128", "would not fit"),
        ("--batch 4 --dtype bf16", "has no bf16"),
    ] {
        let ranking = described(&format!("--provider lab {arguments}"));
        assert_eq!(machines(&ranking, |_| true), ["large"]);
        assert!(
            ranking["left_out"].to_string().contains(reason),
            "{ranking}"
        );
    }
}

#[test]
fn a_deadline_and_a_budget_are_kept_and_status_1_is_that_nothing_does() {
    let all = described("--batch 16 --provider lab");
    let (seconds, usd) = (
        value(&shapes(&all)[0], "time_s"),
        value(&shapes(&all)[0], "cost_usd"),
    );
    let quick = described(&format!(
        "--batch 16 --provider lab --deadline {}",
        0.99 * seconds
    ));
    assert_eq!(machines(&quick, |_| true), ["pair", "large"]);
    let cheap = described(&format!(
        "--batch 16 --provider lab --budget {}",
        1.01 * usd
    ));
    assert_eq!(
        machines(&cheap, |shape| shape["at_risk"] == true),
        ["small"]
    );

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("bert"), BERT).unwrap();
    let arguments =
        "choose --model bert --batch 4 --seq 8 --steps 99999 --deadline 2d --budget 0.0001"
            .split(' ');
    let output = Command::new(env!("CARGO_BIN_EXE_candle-meter"))
        .current_dir(&folder)
        .args(arguments)
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(output.stdout.starts_with(b"No machine can do"));
}

#[test]
fn a_run_replaces_the_prediction_for_its_shape_which_is_then_not_worth_measuring() {
    let ranking = choose("run --steps 3600 --provider lab").unwrap();
    assert_eq!(
        machines(&ranking, |shape| shape["basis"] == "measured"),
        ["small", "dear"]
    );
    assert_eq!(
        machines(&ranking, |shape| shape["basis"] == "scaled"),
        ["pair"]
    );
    let small = shapes(&ranking)
        .iter()
        .find(|shape| shape["machine"] == "small")
        .unwrap();
    assert!(
        value(small, "time_s") >= 3600.0 && value(small, "gpu_utilization_percent").round() == 56.0
    );
    assert_figure(&small["cost_usd"]["value"], value(small, "time_s") / 3600.0);
    assert_ne!(ranking["measure_next"], small["name"]);
    assert_eq!(
        described("--batch 16 --provider lab")["measure_next"],
        small["name"]
    );
    let other_batch = choose("run --batch 20 --provider lab").unwrap();
    assert!(machines(&other_batch, |_| true).contains(&"small"));
    assert_eq!(
        machines(&other_batch, |shape| shape["basis"] == "measured"),
        [""; 0]
    );
}

#[test]
fn a_mistake_is_named() {
    for (arguments, cause) in [
        ("--model bert --batch 4 --seq 8", "give --steps"),
        ("--model bert --steps 9 --seq 8", "needs --batch"),
        ("run --provider azur", "The nearest are azure"),
        (
            "run --provider aws --region eastus",
            "The nearest are us-east-1",
        ),
    ] {
        assert!(
            choose(arguments).unwrap_err().contains(cause),
            "{arguments}"
        );
    }
}
