//! Several processes as one run.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::invented::{ALONE, Rank};
use crate::report::{section, with_operators};
use crate::{report, run};

fn stored(ranks: &[Rank]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (rank, number) in ranks.iter().zip(0..) {
        let ranks = rank.ranks.max(ranks.len() as u32);
        Rank {
            rank: number,
            ranks,
            ..*rank
        }
        .store(folder.path());
    }
    folder
}

fn json_of(folder: &TempDir, run: &str) -> Value {
    report(folder.path(), &[run, "--format", "json"])
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn each_host_and_gpu_counts_once() {
    let whole_cpu = Rank {
        cpu_scope: "device",
        ..ALONE
    };
    for (ranks, joules) in [
        ([ALONE, ALONE], 1100.0),
        ([whole_cpu, whole_cpu], 1050.0),
        (
            [
                whole_cpu,
                Rank {
                    gpu: "GPU-2",
                    ..whole_cpu
                },
            ],
            2050.0,
        ),
        (
            [
                whole_cpu,
                Rank {
                    gpu: "GPU-2",
                    host: "node-b",
                    ..whole_cpu
                },
            ],
            2100.0,
        ),
    ] {
        let job = json_of(&stored(&ranks), "run");
        assert_eq!(job["energy"]["total_j"], joules);
        let grams = 1e3 * job["emissions"]["kg_co2e"].as_f64().unwrap();
        assert!((grams - joules / 1e4).abs() < 1e-9, "{grams}");
        assert_eq!(
            (&job["job"]["straggler"], &job["complete"]),
            (&Value::Null, &json!(true))
        );
    }
}

#[test]
fn the_straggler_is_named_even_though_the_others_wait_for_it() {
    let slow = Rank {
        mlp_ms: 400,
        host: "node-b",
        gpu: "GPU-2",
        ..ALONE
    };
    let folder = stored(&[ALONE, slow, ALONE]);
    let job = &json_of(&folder, "run")["job"];
    assert_eq!(
        (&job["straggler"], &job["slow_layers"]),
        (&json!(1), &json!(["block.mlp"]))
    );
    assert_eq!(
        report(folder.path(), &["run"]).unwrap(),
        include_str!("fixtures/three-ranks.txt")
    );
}

#[test]
fn a_rank_with_no_file_or_an_empty_one_is_missed_by_number() {
    let folder = stored(&[Rank { ranks: 4, ..ALONE }; 2]);
    fs::write(folder.path().join("run/rank-2.jsonl"), "").unwrap();
    let job = json_of(&folder, "run");
    assert_eq!(
        (&job["complete"], &job["findings"][0]["code"]),
        (&json!(false), &json!("missing-ranks"))
    );
    assert!(
        job["findings"][0]["message"]
            .as_str()
            .unwrap()
            .contains("ranks 2, 3 of 4")
    );

    let one = json_of(&folder, "run/rank-1.jsonl");
    assert_eq!(
        (&one["complete"], &one["job"]["ranks"][0]["rank"]),
        (&json!(true), &json!(1))
    );
}

#[test]
fn files_of_different_jobs_are_not_merged() {
    let folder = stored(&[ALONE; 2]);
    Rank {
        rank: 2,
        ranks: 3,
        ..ALONE
    }
    .store(folder.path());
    let message = report(folder.path(), &["run"]).unwrap_err();
    assert!(
        message.contains("rank-0.jsonl") && message.contains("rank-2.jsonl"),
        "{message}"
    );
}

#[test]
fn ranks_that_never_ran_together_are_doubted() {
    for (second, is_doubted) in [("04:09Z", false), ("04:11Z", true)] {
        let (folder, first) = (tempfile::tempdir().unwrap(), Rank { ranks: 2, ..ALONE });
        first.store(folder.path());
        let late = Rank { rank: 1, ..first }.lines().replace("04:05Z", second);
        std::fs::write(folder.path().join("run/rank-1.jsonl"), late).unwrap();
        let text = crate::report(folder.path(), &["run"]).unwrap();
        assert_eq!(text.contains("warning[ranks-apart]"), is_doubted, "{text}");
    }
}

#[test]
fn the_straggler_is_named_even_though_the_others_wait_inside_a_layer() {
    for (mlp_ms, straggler, layers) in [
        (400, json!(1), json!(["block.mlp"])),
        (100, json!(null), json!([])),
    ] {
        let folder = tempfile::tempdir().unwrap();
        for (rank, mlp_ms) in [(0, 100), (1, mlp_ms)] {
            let mut lines = String::new();
            for line in (Rank {
                rank,
                ranks: 2,
                mlp_ms,
                ..ALONE
            })
            .lines()
            .lines()
            {
                let mut record: Value = line.parse().unwrap();
                if record["layer"]["id"] == 2 {
                    lines +=
                        "{\"layer\": {\"id\": 3, \"path\": \"exchange\", \"kind\": \"layer\"}}\n";
                }
                if let Some(step) = record.get_mut("step") {
                    let wait_ns = std::mem::replace(&mut step["parts"]["other_ns"], json!(0));
                    step["parts"]["forward_ns"] = json!(500_000_000);
                    let call = json!({"layer": 3, "depth": 0, "own": {"forward_ns": wait_ns}});
                    step["calls"].as_array_mut().unwrap().push(call);
                }
                lines += &format!("{record}\n");
            }
            fs::write(folder.path().join(format!("rank-{rank}.jsonl")), lines).unwrap();
        }
        let job = &json_of(&folder, ".")["job"];
        assert_eq!(job["ranks"][0]["work_ms"], job["ranks"][1]["work_ms"]);
        assert_eq!(
            (&job["straggler"], &job["slow_layers"]),
            (&straggler, &layers)
        );
    }
}

#[test]
fn a_jobs_operators_are_its_first_ranks_and_the_tables_have_every_ranks() {
    let folder = tempfile::tempdir().unwrap();
    for (rank, mlp_ms) in [(0, 100), (1, 400)] {
        let lines = with_operators(
            Rank {
                rank,
                ranks: 2,
                mlp_ms,
                ..ALONE
            },
            "rope",
        );
        fs::write(folder.path().join(format!("rank-{rank}.jsonl")), lines).unwrap();
    }
    let [job, first, second] = [".", "rank-0.jsonl", "rank-1.jsonl"]
        .map(|run| section(&report(folder.path(), &[run]).unwrap(), "Operators"));
    assert_eq!(job, first);
    assert!(job[1].starts_with("matmul") && second[1].starts_with("gelu_erf"));

    let table = run(
        folder.path(),
        "export",
        &[".", "--to", "csv", "--table", "operators"],
    )
    .unwrap();
    for (rank, total_ms) in [(0, 130), (1, 430)] {
        let row = format!("\nmade-up-7,{rank},train,0,training,1,block.mlp,gelu_erf,1,{total_ms},");
        assert!(table.contains(&row), "{table}");
    }
}
