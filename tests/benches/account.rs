//! The reported and the predicted peak of memory against a counting allocator's:
//! `cargo bench -p candle-meter-tests --bench account`.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use candle_core::Device;
use candle_meter::{Meter, Summary};
use candle_meter_tests::capped::{self, Counting, live_bytes, peak_bytes_in};
use candle_meter_tests::judge;
use candle_meter_tests::memory_cases::{Pause, cases, predicted_peaks};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Runs a program at a shape, into a folder. Returns its summary and its real peak.
type Program<'a> = &'a dyn Fn([usize; 2], &Path) -> Result<(Summary, f64)>;

fn main() -> Result<()> {
    let bert = |[batch, seq]: [usize; 2], runs: &Path| {
        let outcome = capped::train(
            &format!("--cpu --batch {batch} --seq {seq}"),
            "off",
            5,
            runs,
        )?;
        Ok((outcome.summary, outcome.peak_bytes))
    };
    check("BERT", [8, 32], &bert)?;
    for case in cases() {
        check(case.name, case.shape, &|shape, runs| {
            let (builder, before) = (
                Meter::builder("account").dir(runs).quiet(true),
                live_bytes(),
            );
            let (summary, peak) =
                peak_bytes_in(|| case.run(builder, &Device::Cpu, shape, Pause(Duration::ZERO)));
            Ok((summary?, (before + peak) as f64))
        })?;
    }
    Ok(())
}

fn check(name: &str, [batch, seq]: [usize; 2], program: Program<'_>) -> Result<()> {
    let error = |bytes: u64, real: f64| 100.0 * (bytes as f64 / real - 1.0);
    let (runs, others) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let (summary, real) = program([batch, seq], runs.path())?;
    let memory = summary.memory.context("no account")?;
    let unexplained = 100.0 * memory.unexplained_bytes as f64 / real;
    println!(
        "\n{name}: {:.1} MiB, of which {unexplained:.1}% is unexplained",
        real / 1048576.0
    );
    judge("reported", error(memory.peak_bytes, real), "%", 5.0);
    if memory.outside_training_bytes > 0 {
        return Ok(());
    }
    let larger = [("batch", [4, 1]), ("sequence", [1, 4])];
    for (what, factors) in larger.into_iter().take(if seq > 1 { 2 } else { 1 }) {
        let [plan, predict] = predicted_peaks(runs.path(), factors)?;
        let (_, real) = program([factors[0] * batch, factors[1] * seq], others.path())?;
        judge(
            &format!("plan, at 4 times the {what}"),
            error(plan, real),
            "%",
            5.0,
        );
        judge(
            "predict, against plan",
            error(predict, plan as f64),
            "%",
            0.0,
        );
    }
    Ok(())
}
