//! Plans for chains and graphs, and what a user can get wrong.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

const CHAIN: &str = "model,stage,fwd_us,out_bytes,saved_bytes\n\
    net,0,0,1000,1000\nnet,1,30,1000,9000\nnet,2,20,1000,9000\nnet,3,10,1000,9000\n";

/// The status, and the JSON or else the error.
fn plan(kind: &str, file: &str, arguments: &[&str]) -> (i32, Value) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("file"), file).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_candle-meter"));
    let command = command
        .current_dir(&folder)
        .args(["plan", kind, "file", "--format=json"]);
    let output = command.args(arguments).output().unwrap();
    let said = serde_json::from_slice(&output.stdout);
    (
        output.status.code().unwrap(),
        said.unwrap_or(json!(String::from_utf8(output.stderr).unwrap())),
    )
}

#[test]
fn a_plan_in_the_first_format_still_says_what_to_keep() {
    let file = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../tests/released/0.1/plan.json"
    );
    let kept = candle_meter_analysis::plan::kept_blocks(file.as_ref()).unwrap();
    assert_eq!(
        kept.into_iter().collect::<Vec<_>>(),
        ["bert.encoder.layer.0"]
    );
}

#[test]
fn a_model_cannot_be_chosen_in_a_chain_that_names_none() {
    let chain = "fwd_us,out_bytes,saved_bytes\n0,1,1\n1,1,1\n";
    let refusal = crate::answer(
        &[("chain", chain)],
        "plan --chain chain --memory 1GB --model net",
    );
    assert!(refusal.unwrap_err().contains("no column `model`"));
}

#[test]
fn a_chain_gets_its_cheapest_plan_however_it_was_saved() {
    let resaved = "Profile\r\n\r\nModel;Stage;Fwd us;Out bytes;Saved bytes\r\n\
        net;3;10,0;1 000;9000\r\n;2;20;1000;9000\r\n;;;;\r\n;1;30;1000;9000\r\n;0;0;1000;1000\r\n";
    for file in [CHAIN, resaved] {
        let (status, plan) = plan("--chain", file, &["--memory", "22kB"]);
        let expected = json!([0, "OPTIMAL", [[2, 2]], [0, 0, 1, 0], 22_000, 20.0]);
        let fields = [
            "solver_status",
            "segments",
            "node_mask",
            "peak_bytes",
            "extra_us",
        ];
        assert_eq!(
            Value::from_iter(
                [json!(status)]
                    .into_iter()
                    .chain(fields.map(|field| plan[field].clone()))
            ),
            expected
        );
    }
}

#[test]
fn when_nothing_fits_the_status_is_1_and_the_smallest_cap_is_given() {
    let (status, plan) = plan("--chain", CHAIN, &["--memory", "40%"]);
    assert_eq!(
        (status, &plan["solver_status"], &plan["smallest_cap_bytes"]),
        (1, &json!("INFEASIBLE"), &json!(14_000))
    );
}

#[test]
fn a_wrong_file_is_refused_with_its_cause() {
    let two = format!("{CHAIN}other,0,0,1,1\nother,1,1,1,1\n");
    for (kind, file, cause) in [
        ("--chain", &*two, "choose one with --model"),
        ("--chain", &CHAIN.replace("net,2", "net,4"), "no stage 2"),
        (
            "--chain",
            &CHAIN.replace("net,2", "net,1"),
            "line 4: stage 1 is given twice",
        ),
        (
            "--chain",
            &CHAIN.replace(",30,", ",-3,"),
            "line 3: its fwd_us",
        ),
        (
            "--graph",
            r#"{"nodes": [{"bytes_out": 1}], "edges": [[0, 4]]}"#,
            "there is no node 4",
        ),
        ("--graph", r#"{"nodes": []}"#, "missing field `edges`"),
    ] {
        let (status, message) = plan(kind, file, &["--memory", "1GB"]);
        assert!(
            status == 2 && message.as_str().unwrap().contains(cause),
            "{message}"
        );
    }
    assert_eq!(
        plan("--chain", &two, &["--memory", "1GB", "--model", "Other"]).0,
        0
    );
}
