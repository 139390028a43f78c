//! The planner's speed, and a BERT under caps.
//!
//! `cargo bench -p candle-meter-tests --bench memory -- FOLDER` also checks the chains of the folder's
//! `chains.csv` against its `chain_optima.csv`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_meter_analysis::plan::Cap;
use candle_meter_predict::Problem;
use candle_meter_tests::capped::{Counting, train};
use candle_meter_tests::paired::timed;
use candle_meter_tests::{judge, median};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::json;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn main() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    match std::env::args()
        .skip(1)
        .find(|argument| !argument.starts_with("--"))
    {
        Some(folder) => chains(folder.as_ref())?,
        None => println!("The chains with known optima: SKIPPED, as no folder was given"),
    }
    long_chains()?;
    for has_mask in [false, true] {
        graph(&scratch.path().join("graph.json"), has_mask)?;
    }
    for shape in ["--batch 16 --seq 32", "--batch 4 --seq 256"] {
        caps(&format!("--cpu {shape}"), scratch.path())?;
    }
    Ok(())
}

/// Ten times the stages, of random sizes and of equal ones.
fn long_chains() -> Result<()> {
    for spread in [1, 1000] {
        let seconds = |stages: usize| {
            let mut random = StdRng::seed_from_u64(0);
            let mut size = |least: u64| least * random.random_range(100..100 + spread);
            let rows: String = (0..=stages)
                .map(|_| format!("{},{},{}\n", size(1), size(10), size(40)))
                .collect();
            let file = tempfile::NamedTempFile::new()?;
            std::fs::write(&file, format!("fwd_us,out_bytes,saved_bytes\n{rows}"))?;
            anyhow::Ok(
                Problem::read_chain(file.path(), None)?
                    .plan("40%".parse()?)
                    .solve_time_s,
            )
        };
        let (short, long) = (seconds(500)?, seconds(5000)?);
        judge(
            &format!("5,000 stages ({long:.2} s) against 500 ({short:.2} s)"),
            long / short,
            "times",
            15.0,
        );
    }
    Ok(())
}

fn chains(folder: &Path) -> Result<()> {
    let (mut rows, mut slowest_s) = (0, 0_f64);
    for row in csv::Reader::from_path(folder.join("chain_optima.csv"))?.records() {
        let row = row?;
        slowest_s = slowest_s.max(timed(|| {
            let chain = Problem::read_chain(&folder.join("chains.csv"), Some(&row[0]))?;
            let plan = serde_json::to_value(chain.plan(row[1].parse()?))?;
            let status = if &row[2] == "1" {
                "OPTIMAL"
            } else {
                "INFEASIBLE"
            };
            ensure!(
                plan["extra_us"].as_f64() == row[3].parse().ok() && plan["solver_status"] == status,
                "{row:?}: {plan}"
            );
            Ok(())
        })?);
        rows += 1;
    }
    judge(
        &format!("The slowest of {rows} chains, all at their optima"),
        1e3 * slowest_s,
        "ms",
        100.0,
    );
    Ok(())
}

/// Blocks of two residual branches, with sizes that differ a little so that few plans tie.
fn graph(path: &Path, has_mask: bool) -> Result<()> {
    let (mut nodes, mut edges) = (vec![json!({"bytes_out": 4096}); 2], vec![[0, 1]]);
    for branch in 0..100 {
        let input = nodes.len() - 1;
        for (place, megabytes) in [3, 9, 3, 3, 12, 12, 12, 12, 3, 3, 3, 3, 3, 3]
            .into_iter()
            .enumerate()
        {
            let (index, jitter) = (nodes.len(), nodes.len() * 7919 % 1000);
            let flops = if place % 4 == 1 { 3_000_000 } else { 800 } * (1000 + jitter);
            nodes
                .push(json!({"bytes_out": megabytes * (1_000_000 + 100 * jitter), "flops": flops}));
            edges.push([index - 1, index]);
            edges.extend((has_mask && place == 5 && branch % 2 == 0).then_some([1, index]));
        }
        edges.push([input, nodes.len() - 1]);
    }
    std::fs::write(path, json!({"nodes": nodes, "edges": edges}).to_string())?;
    for percent in [80.0, 50.0, 20.0] {
        let mut status = None;
        let seconds = timed(|| {
            Problem::read_graph(path)
                .map(|problem| status = Some(problem.plan(Cap::Percent(percent)).solver_status))
        })?;
        let what = format!(
            "{} nodes, mask {has_mask}, at {percent}%: {:?}",
            nodes.len(),
            status.context("no plan")?
        );
        judge(&what, seconds, "s", 1.0);
    }
    Ok(())
}

fn caps(arguments: &str, runs: &Path) -> Result<()> {
    const STEPS: usize = 5;
    let plain = train(arguments, "off", STEPS, runs)?;
    let predicted = plain.summary.memory.context("no account")?.peak_bytes as f64;
    println!(
        "{arguments}: a peak of {:.1} MiB, predicted {:+.1}%",
        plain.peak_bytes / 1048576.0,
        100.0 * (predicted / plain.peak_bytes - 1.0)
    );
    for percent in [80.0, 60.0, 40.0, 25.0] {
        let cap = (plain.peak_bytes * percent / 100.0) as u64;
        let capped = train(arguments, &cap.to_string(), STEPS, runs)?;
        if capped.summary.finding("over-cap").is_some() {
            let share = 100.0 * capped.peak_bytes / cap as f64;
            println!(
                "  At {percent}%: skipped, as no plan exists. The smallest choice peaks at {share:.0}% of the cap"
            );
            continue;
        }
        let memory = capped.summary.memory.context("no account")?;
        ensure!(capped.gradients == plain.gradients, "the gradients differ");
        judge(
            &format!(
                "  At {percent}%, {} blocks: the peak, of the cap",
                memory.recomputed_blocks
            ),
            100.0 * capped.peak_bytes / cap as f64,
            "%",
            100.0,
        );
        judge(
            "  and against its prediction",
            100.0 * (capped.peak_bytes / memory.peak_bytes as f64 - 1.0),
            "%",
            10.0,
        );
    }
    let cap = ((0.4 * plain.peak_bytes) as u64).to_string();
    let ratio = |_| {
        Ok(train(arguments, &cap, STEPS, runs)?.step_s
            / train(arguments, "off", STEPS, runs)?.step_s)
    };
    let ratio = median((0..5).map(ratio).collect::<Result<Vec<_>>>()?);
    judge(
        "  A step at 40% is slower by",
        100.0 * (ratio - 1.0),
        "%",
        35.0,
    );
    Ok(())
}
