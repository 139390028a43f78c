//! What the meter costs: `cargo bench -p candle-meter-tests`.
//!
//! With the arguments `bert|stack STEPS` it only trains, for a tool that counts instructions.

use std::hint::black_box;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use candle_core::{Device, Var};
use candle_meter::{Detail, Meter, MeterBuilder, instrument_layer};
use candle_meter_tests::median;
use candle_meter_tests::models::{DEEP, Stack, bert};
use candle_meter_tests::paired::{Overhead, measure, pin_thread_count, timed};
use candle_nn::VarMap;
use tracing_subscriber::layer::SubscriberExt;

const CALLS_PER_STEP: u32 = 200;
/// The most that default settings may add to a step.
const DEFAULT_PERCENT: f64 = 0.5;

struct Empty(u64);

#[instrument_layer]
impl Empty {
    #[inline(never)]
    fn forward(&self) -> u64 {
        black_box(self.0)
    }

    #[inline(never)]
    fn bare(&self) -> u64 {
        black_box(self.0)
    }
}

fn main() -> Result<()> {
    // SAFETY: no other thread has started yet.
    unsafe { pin_thread_count() };

    let scratch = tempfile::tempdir()?;
    let arguments: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| word != "--bench")
        .collect();
    match &*arguments {
        [] => [marks, stack, tiny_bert]
            .iter()
            .try_for_each(|part| part(scratch.path()))
            .and_then(|()| alone()),
        [only] if only == "marks" => marks(scratch.path()),
        [only] if only == "stack" => stack(scratch.path()),
        [only] if only == "bert" => tiny_bert(scratch.path()),
        [only] if only == "alone" => alone(),
        [only] if only == "alone-child" => alone_child(scratch.path()),
        [model, steps] => only_train(model, steps.parse()?, scratch.path()),
        _ => bail!(
            "the arguments are nothing, one of `marks|stack|bert|alone`, or `bert|stack STEPS`"
        ),
    }
}

fn stack(scratch: &Path) -> Result<()> {
    let mut stack = Stack::lasting_3_ms()?;
    let mut on_stack = |detail, seconds| {
        let meter = builder(scratch, &stack.variables).detail(detail).start()?;
        measure(meter, Duration::from_secs(seconds), || Ok(stack.train()?))
    };
    let all = on_stack(Detail::All, 10)?;
    let per_call_us = all.added_s * 1e6 / DEEP as f64;
    report(
        "forward and backward, per call",
        per_call_us,
        "µs",
        1.5,
        &all.describe(),
    );
    report_default("150 layers", &on_stack(Detail::Auto, 30)?, 25.0);
    Ok(())
}

fn tiny_bert(scratch: &Path) -> Result<()> {
    let mut trainer = bert("")?;
    let batch = trainer.batches.draw()?;
    let meter = builder(scratch, &trainer.variables).start()?;
    let on_bert = measure(meter, Duration::from_secs(90), || {
        Ok(trainer.learn_from(&batch).map(drop)?)
    })?;
    report_default("BERT", &on_bert, 1.0);
    let steps = &on_bert.summary.training;
    let unowned = ["(unowned)", "(other)", "(meter)"]
        .map(|path| steps.layer(path).map_or(0.0, |row| row.self_ms));
    let share = 100.0 * unowned.iter().sum::<f64>() / steps.breakdown_ms.total();
    report("BERT, unowned", share, "%", 5.0, "");

    let meter = builder(scratch, &trainer.variables)
        .detail(Detail::All)
        .start()?;
    let all = measure(meter, Duration::from_secs(40), || {
        Ok(trainer.learn_from(&batch).map(drop)?)
    })?;
    report(
        "BERT, a detailed step",
        all.percent(),
        "%",
        10.0,
        &all.describe(),
    );
    Ok(())
}

/// glibc's allocator takes a slower path once a process has had a second thread. In a program with
/// no thread of its own, the meter's threads bring that on, and [`measure`] cannot see it. So each
/// of these processes times its steps before it starts a meter and after.
fn alone() -> Result<()> {
    let run = |meter: &str| -> Result<f64> {
        let mut child = Command::new(std::env::current_exe()?);
        let child = child.arg("alone-child").env("CANDLE_METER", meter);
        Ok(String::from_utf8(child.output()?.stdout)?.trim().parse()?)
    };
    let pairs = (0..30).map(|_| Ok(100.0 * (run("on")? / run("off")? - 1.0)));
    let mut pairs = pairs.collect::<Result<Vec<_>>>()?;
    pairs.sort_by(f64::total_cmp);
    let note = format!("quartiles {:.2} and {:.2}", pairs[7], pairs[22]);
    report(
        "150 layers and no thread, slower by",
        median(pairs),
        "%",
        DEFAULT_PERCENT,
        &note,
    );
    Ok(())
}

/// Prints the median step with the meter, over that before it.
fn alone_child(scratch: &Path) -> Result<()> {
    const STEPS: usize = 150;
    let mut stack = Stack::new(DEEP, (16, 8), &Device::Cpu)?;
    let before = (0..STEPS).map(|_| timed(|| stack.train()));
    let before = median(before.collect::<Result<Vec<_>, _>>()?);
    let threads = std::fs::read_dir("/proc/self/task")?.count();
    ensure!(threads == 1, "the model has {threads} threads of its own");
    let meter = builder(scratch, &stack.variables).start()?;
    let after = (0..STEPS).map(|_| {
        timed(|| {
            let _step = meter.step();
            stack.train()
        })
    });
    println!("{}", median(after.collect::<Result<Vec<_>, _>>()?) / before);
    Ok(())
}

/// A layer call that does nothing: with no meter, recorded, and as a `tracing-chrome` span.
fn marks(scratch: &Path) -> Result<()> {
    let layer = Empty(1);
    let layer = black_box(&layer);
    let off = (0..2000).map(|_| per_call_ns(|| layer.forward()) - per_call_ns(|| layer.bare()));
    report("off, per call", median(off), "ns", 2.0, "");

    let (chrome, _flush) = tracing_chrome::ChromeLayerBuilder::new()
        .file(scratch.join("chrome.json"))
        .build();
    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry().with(chrome));
    // Made once and entered for each call, as in candle-transformers.
    let span = tracing::trace_span!("empty");
    let meter = builder(scratch, &VarMap::new())
        .detail(Detail::All)
        .start()?;
    let (mut ours, mut theirs, mut ids) = (Vec::new(), Vec::new(), Vec::new());
    let scalar = Var::new(0u8, &Device::Cpu)?;
    for _ in 0..1000 {
        let step = meter.step();
        ours.push(per_call_ns(|| layer.forward()));
        drop(step);
        ids.push(per_call_ns(|| scalar.as_tensor().detach().rank() as u64));
        theirs.push(per_call_ns(|| span.in_scope(|| layer.bare())));
        // Lets both writers catch up, so that neither is timed against the other's backlog.
        let rest = Instant::now();
        while rest.elapsed() < Duration::from_millis(1) {}
    }
    let calls = meter.finish()?.layer("empty").map(|row| row.calls);
    ensure!(
        calls == Some(CALLS_PER_STEP.into()),
        "not every call was recorded"
    );
    let [ours, theirs, id] = [ours, theirs, ids].map(median);
    let note = format!("{:.0} ns against {theirs:.0} ns", ours / 2.0);
    let share = 100.0 * ours / theirs;
    report(
        "one mark, of a tracing-chrome span",
        share / 2.0,
        "%",
        10.0,
        &note,
    );
    println!(
        "  Both marks of a call are {share:.1}% of it. Of each, {id:.0} ns are candle's, to give an id."
    );
    Ok(())
}

fn per_call_ns(call: impl Fn() -> u64) -> f64 {
    let start = Instant::now();
    for _ in 0..CALLS_PER_STEP {
        black_box(call());
    }
    start.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS_PER_STEP)
}

fn only_train(model: &str, steps: usize, scratch: &Path) -> Result<()> {
    // glibc's allocator takes a slower path once a process has had a second thread, as any that
    // trains a real model has. Without this, that would count against the meter's thread.
    std::thread::scope(|scope| drop(scope.spawn(|| ())));
    let train = |variables: VarMap, step: &mut dyn FnMut() -> Result<()>| {
        let meter = builder(scratch, &variables).start()?;
        for _ in 0..steps {
            let _step = meter.step();
            step()?;
        }
        println!(
            "{} of {steps} steps detailed",
            meter.finish()?.training.detailed_steps
        );
        Ok(())
    };
    if model == "stack" {
        let mut stack = Stack::new(DEEP, (8, 8), &Device::Cpu)?;
        return train(stack.variables.clone(), &mut || Ok(stack.train()?));
    }
    let mut trainer = bert("")?;
    let batch = trainer.batches.draw()?;
    train(trainer.variables.clone(), &mut || {
        Ok(trainer.learn_from(&batch).map(drop)?)
    })
}

fn builder(scratch: &Path, variables: &VarMap) -> MeterBuilder {
    Meter::builder("bench")
        .dir(scratch)
        .vars(variables)
        .quiet(true)
}

fn report_default(model: &str, overhead: &Overhead, detail_one_in: f64) {
    report(
        &format!("{model}, slower by"),
        overhead.percent(),
        "%",
        DEFAULT_PERCENT,
        &overhead.describe(),
    );
    if (overhead.added_s - DEFAULT_PERCENT / 100.0 * overhead.plain_s).abs()
        < 2.0 * overhead.error_s
    {
        println!("  That is within noise of the target, so count instructions to settle it.");
    }
    report(
        &format!("{model}, steps per detailed step"),
        1.0 / overhead.detailed,
        "",
        detail_one_in,
        "",
    );
}

fn report(what: &str, value: f64, unit: &str, target: f64, note: &str) {
    let verdict = if value <= target { "met" } else { "MISSED" };
    println!("{what:<38} {value:>6.2} {unit:<2}  at most {target:>5.2}: {verdict:<6}  {note}");
}
