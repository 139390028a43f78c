//! What the export costs and carries: `cargo bench -p candle-meter-tests --bench export [-- PART]`.

use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use candle_meter::{Detail, Meter, MeterBuilder};
use candle_meter_tests::collector::{Behaviour, Collector};
use candle_meter_tests::models::Stack;
use candle_meter_tests::paired::{measure, pin_thread_count};
use candle_meter_tests::{judge, resident_mib};
use cpu_time::{ProcessTime, ThreadTime};

const FAULTS: [Behaviour; 5] = [
    Behaviour::Absent,
    Behaviour::Hangs,
    Behaviour::HangsUp,
    Behaviour::Answers(429),
    Behaviour::Answers(503),
];
const TARGET_SPANS_PER_S: f64 = 20_000.0;
/// The first step has no wait before it, and so one span fewer.
const FIRST_WAIT: usize = 1;

fn main() -> Result<()> {
    // SAFETY: no other thread has started yet.
    unsafe { pin_thread_count() };
    let scratch = tempfile::tempdir()?;
    let scratch = scratch.path();
    let arguments: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| word != "--bench")
        .collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => overhead(scratch)
            .and_then(|()| rate(scratch))
            .and_then(|()| floods()),
        ["overhead"] => overhead(scratch),
        ["rate"] => rate(scratch),
        ["floods"] => floods(),
        ["flood", fault] => flood_a_fault(
            scratch,
            *FAULTS
                .get(fault.parse::<usize>()?)
                .context("no such fault")?,
        ),
        _ => bail!("the arguments are nothing, or one of `overhead|rate|floods`"),
    }
}

fn builder(scratch: &Path, stack: &Stack, collector: &Collector) -> MeterBuilder {
    let builder = Meter::builder("bench").dir(scratch).vars(&stack.variables);
    builder.quiet(true).otlp_endpoint(collector.url())
}

/// The pairs of steps do not see work on other threads, which slows both alike. So that is given too.
fn overhead(scratch: &Path) -> Result<()> {
    let mut stack = Stack::lasting_3_ms()?;
    let cases = [(false, Behaviour::Counts), (true, Behaviour::Counts)];
    for (export, behaviour) in cases.into_iter().chain(FAULTS.map(|fault| (true, fault))) {
        let collector = Collector::new(behaviour)?;
        let meter = builder(scratch, &stack, &collector)
            .export(export)
            .start()?;
        let (start, process, thread) = (Instant::now(), ProcessTime::now(), ThreadTime::now());
        let overhead = measure(meter, Duration::from_secs(20), || Ok(stack.train()?))?;
        let elsewhere = process.elapsed().saturating_sub(thread.elapsed());
        let case = if export {
            format!("a collector that {behaviour:?}")
        } else {
            "no export".into()
        };
        judge(
            &format!("150 layers, {case}: slower by"),
            overhead.percent(),
            "%",
            0.5,
        );
        println!(
            "  {}; other threads, with the collector's, use {:.2}% of a core",
            overhead.describe(),
            100.0 * elsewhere.div_duration_f64(start.elapsed())
        );
    }
    Ok(())
}

/// Sends the spans of every step, a tenth faster than the target, and returns how many there were.
fn flood(meter: &Meter, stack: &mut Stack, time: Duration) -> Result<usize> {
    let spans_per_step = 5 + 2 * stack.layers.len();
    let period = Duration::from_secs_f64(spans_per_step as f64 / (1.1 * TARGET_SPANS_PER_S));
    let (start, mut steps) = (Instant::now(), 0);
    while start.elapsed() < time {
        let _step = meter.step();
        stack.train()?;
        steps += 1;
        sleep((period * steps).saturating_sub(start.elapsed()));
    }
    Ok(steps as usize * spans_per_step)
}

fn flooding(scratch: &Path, stack: &Stack, collector: &Collector) -> Result<Meter> {
    Ok(builder(scratch, stack, collector)
        .detail(Detail::All)
        .spans_per_second(u32::MAX)
        .start()?)
}

/// `OTEL_EXPORTER_OTLP_ENDPOINT` sends this to a real collector instead.
fn rate(scratch: &Path) -> Result<()> {
    let (mut stack, collector) = (Stack::lasting_3_ms()?, Collector::new(Behaviour::Counts)?);
    let meter = flooding(scratch, &stack, &collector)?;
    let made = flood(&meter, &mut stack, Duration::from_secs(20))? - FIRST_WAIT;
    let (summary, arrived) = (meter.finish()?, collector.seen().span_count);
    let per_s = made as f64 / summary.duration_s;
    println!("{made} spans at {per_s:.0} a second, of which the built-in collector got {arrived}");
    ensure!(
        per_s >= TARGET_SPANS_PER_S,
        "this machine cannot train fast enough for the target"
    );
    judge(
        "steps and spans dropped",
        (summary.dropped + summary.dropped_spans) as f64,
        "",
        0.0,
    );
    Ok(())
}

/// Each in a process of its own, whose memory no other has touched.
fn floods() -> Result<()> {
    for fault in 0..FAULTS.len() {
        let status = Command::new(std::env::current_exe()?)
            .args(["flood", &fault.to_string()])
            .status()?;
        ensure!(status.success(), "it failed");
    }
    Ok(())
}

fn flood_a_fault(scratch: &Path, fault: Behaviour) -> Result<()> {
    let (mut stack, collector) = (Stack::lasting_3_ms()?, Collector::new(fault)?);
    let (meter, before) = (flooding(scratch, &stack, &collector)?, resident_mib()?);
    let mut made = flood(&meter, &mut stack, Duration::from_secs(6))? - FIRST_WAIT;
    let full = resident_mib()?;
    made += flood(&meter, &mut stack, Duration::from_secs(12))?;
    let (later, start) = (resident_mib()?, Instant::now());
    let summary = meter.finish()?;
    judge(
        &format!("a collector that {fault:?}: finish"),
        start.elapsed().as_secs_f64(),
        "s",
        3.0,
    );
    let [full, later] = [full, later].map(|mib| mib - before);
    println!(
        "  {full:.0} MiB more after 6 s, and {later:.0} after 18; {} of {made} spans counted as dropped",
        summary.dropped_spans
    );
    Ok(())
}
