//! Long runs: `cargo bench -p candle-meter-tests --bench load`, which takes about ten minutes.
//!
//! The arguments `short`, `live`, `month` or `wide` run one part. Each run and each report has a process of
//! its own, so that its memory is its own.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{Device, Var};
use candle_meter::{Detail, Meter, layer};
use candle_meter_record::find_run_files;
use candle_meter_report::{StoredRun, html};
use candle_meter_tests::invented::write_long_run;
use candle_meter_tests::models::Stack;
use candle_meter_tests::paired::pin_thread_count;
use candle_meter_tests::{judge, resident_mib};

const LAYERS: usize = 200;
const LENGTHS: [u64; 2] = [100_000, 1_000_000];

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| word != "--bench")
        .collect();
    match &*arguments.iter().map(String::as_str).collect::<Vec<_>>() {
        [] => short().and_then(|()| ["live", "month", "wide"].into_iter().try_for_each(part)),
        ["short"] => short(),
        [only] => part(only),
        ["train", folder, steps, layers, detail] => {
            train(folder, steps.parse()?, layers.parse()?, detail)
        }
        ["report", folder, format] => report(folder.as_ref(), format),
        _ => bail!("the arguments are nothing, or one of `short|live|month|wide`"),
    }
}

/// A run so short that its first steps, which keep all their detail, are much of its file.
fn short() -> Result<()> {
    const STEPS: u32 = 50_000;
    // SAFETY: no other thread has started yet.
    unsafe { pin_thread_count() };
    let (scratch, mut stack) = (tempfile::tempdir()?, Stack::lasting_3_ms()?);
    let builder = Meter::builder("load")
        .dir(scratch.path())
        .vars(&stack.variables);
    let meter = builder.total_steps(STEPS).quiet(true).start()?;
    for _ in 0..STEPS {
        let step = meter.step();
        stack.train()?;
        step.samples(16).tokens(512).loss(rand::random::<f32>());
    }
    let steps = meter.finish()?.training;
    let bytes = find_run_files(scratch.path())?[0].metadata()?.len() as f64;
    let step_ms = steps.breakdown_ms.total();
    println!(
        "short, {STEPS} steps of {step_ms:.1} ms, {} detailed",
        steps.detailed_steps
    );
    judge(
        "the run file, for each step",
        bytes / f64::from(STEPS),
        "B",
        300.0,
    );
    Ok(())
}

fn part(name: &str) -> Result<()> {
    let mut times = Vec::new();
    for steps in if name == "wide" { [200, 2000] } else { LENGTHS } {
        let scratch = tempfile::tempdir()?;
        let (folder, start) = (scratch.path(), Instant::now());
        let train = |layers: usize, detail| {
            let (steps, layers) = (steps.to_string(), layers.to_string());
            apart("train", folder, &[&steps, &layers, detail])
        };
        println!("\n{name}, {steps} steps");
        match name {
            "live" => train(LAYERS, "auto")?,
            "wide" => train(10_000, "all")?,
            "month" => write_long_run(&folder.join("run"), steps, LAYERS as u32)?,
            _ => bail!("there is no part {name:?}"),
        }
        let writing_s = start.elapsed().as_secs_f64();
        let bytes = find_run_files(folder)?[0].metadata()?.len() as f64;
        println!("{:.1} MB in {writing_s:.1} s", bytes / 1e6);
        if steps == LENGTHS[1] {
            judge(
                "the run file, for each step",
                bytes / steps as f64,
                "B",
                300.0,
            );
        }
        let start = Instant::now();
        apart("report", folder, &["text"])?;
        times.push([writing_s, start.elapsed().as_secs_f64()]);
        apart("report", folder, &["html"])?;
    }
    for (index, what) in ["the run", "its report"].into_iter().enumerate() {
        let ratio = times[1][index] / times[0][index];
        println!("Ten times the steps make {what} {ratio:.1} times as long.");
    }
    Ok(())
}

fn apart(job: &str, folder: &Path, more: &[&str]) -> Result<()> {
    let mut process = Command::new(std::env::current_exe()?);
    let status = process.arg(job).arg(folder).args(more).status()?;
    ensure!(status.success(), "{job} failed");
    Ok(())
}

/// Real steps of layers that each scale one number.
fn train(folder: &str, steps: u64, layers: usize, detail: &str) -> Result<()> {
    // candle walks a graph by recursion, so a wide model is not one long chain.
    const CHAIN: usize = 200;
    let weight = Var::new(1f32, &Device::Cpu)?;
    let names: Vec<_> = (0..layers).map(|index| format!("layer{index}")).collect();
    let pass = || -> candle_core::Result<_> {
        let chains = names.chunks(CHAIN).map(|chain| {
            let start = weight.as_tensor().clone();
            chain
                .iter()
                .try_fold(start, |x, name| layer(name, || x * 0.999))
        });
        let chains = chains.collect::<candle_core::Result<Vec<_>>>()?;
        let loss = candle_core::Tensor::stack(&chains, 0)?.sum_all()?;
        candle_meter::backward(&loss)?;
        loss.to_scalar::<f32>()
    };
    pass()?;
    let before_mib = resident_mib()?;
    let builder = Meter::builder("load").dir(folder).total_steps(steps);
    let detail = if detail == "all" {
        Detail::All
    } else {
        Detail::Auto
    };
    let meter = builder.detail(detail).quiet(true).start()?;
    let mut added_mib = Vec::new();
    for index in 1..=steps {
        let step = meter.step();
        step.samples(16).tokens(512).loss(pass()?);
        if index % (steps / 10) == 0 {
            added_mib.push(resident_mib()? - before_mib);
        }
    }
    let summary = meter.finish()?;
    let steps_seen = &summary.training;
    ensure!(steps_seen.steps == steps, "steps were dropped");
    ensure!(
        summary.layer(&names[layers - 1]).is_some(),
        "a layer is missing"
    );
    println!(
        "{} detailed. MiB added, by tenths: {added_mib:.1?}",
        steps_seen.detailed_steps
    );
    if layers == LAYERS {
        judge(
            "memory added, at its peak",
            peak_mib()? - before_mib,
            "MiB",
            50.0,
        );
    }
    Ok(())
}

/// A run on a GPU whose million steps take a month, through the real writer.
fn report(folder: &Path, format: &str) -> Result<()> {
    let start = Instant::now();
    let run = StoredRun::open(folder)?;
    let summary = run.summary();
    let page = match format {
        "html" => html(&[run]),
        _ => summary.to_string(),
    };
    ensure!(summary.complete && !page.is_empty(), "the run is not whole");
    let seconds = start.elapsed().as_secs_f64();
    judge(&format!("the report as {format}"), seconds, "s", 5.0);
    judge("its memory", peak_mib()?, "MiB", 200.0);
    Ok(())
}

fn peak_mib() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(kib.context("Linux gives no peak")?.trim().parse::<f64>()? / 1024.0)
}
