//! The report against a stopwatch, for a loop whose update and second model come every Nth step.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use candle_core::{DType, Device, Module, Tensor};
use candle_meter::{Detail, Instrumented, Meter, Metered, backward, layer};
use candle_meter_tests::judge;
use candle_meter_tests::paired::pin_thread_count;
use candle_nn::{AdamW, Optimizer, ParamsAdamW, VarBuilder, VarMap, linear};

fn main() -> Result<()> {
    // SAFETY: no other thread has started yet.
    unsafe { pin_thread_count() };

    let scratch = tempfile::tempdir()?;
    for period in [2, 3, 4, 8] {
        for (detail, steps) in [
            (Detail::Auto, 48),
            (Detail::Auto, 12_000),
            (Detail::Every(period), 2400),
        ] {
            let [optimizer, second, parts] = errors(scratch.path(), period, detail, steps)?;
            let case = format!("period {period}, {detail:?}, {steps} steps");
            judge(&format!("{case}: optimizer"), optimizer, "%", 10.0);
            judge(&format!("{case}: sum of parts"), parts, "%", 0.1);
            if steps > 1000 {
                judge(&format!("{case}: second model"), second, "%", 10.0);
            }
        }
    }
    Ok(())
}

/// In percent: of the optimizer, of the second model's forward pass, and of the parts' sum.
fn errors(scratch: &Path, period: u64, detail: Detail, steps: u64) -> Result<[f64; 3]> {
    let variables = VarMap::new();
    let weights = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    let dense = |index| {
        Ok(Instrumented::new(
            "dense",
            linear(64, 64, weights.pp(index))?,
        ))
    };
    let first = (0..24).map(dense).collect::<Result<Vec<_>>>()?;
    let second = linear(64, 64, weights.pp("second"))?;
    let mut optimizer = Metered::<AdamW>::new(variables.all_vars(), ParamsAdamW::default())?;
    let input = Tensor::randn(0f32, 1., (4, 64), &Device::Cpu)?;

    let builder = Meter::builder("rhythm").dir(scratch).vars(&variables);
    let meter = builder.detail(detail).warmup_steps(0).quiet(true).start()?;
    let (mut updating, mut in_second) = (Duration::ZERO, Duration::ZERO);
    for index in 1..=steps {
        let _step = meter.step();
        let mut x = (first.iter()).try_fold(input.clone(), |x, dense| dense.forward(&x)?.tanh())?;
        let is_last = index % period == 0;
        if is_last {
            let start = Instant::now();
            x = layer("second", || {
                (0..24).try_fold(x, |x, _| second.forward(&x)?.tanh())
            })?;
            in_second += start.elapsed();
        }
        let gradients = backward(&x.sqr()?.mean_all()?)?;
        if is_last {
            let start = Instant::now();
            optimizer.step(&gradients)?;
            updating += start.elapsed();
        }
    }
    let reported = meter.finish()?.training;
    let mean_ms = |sum: Duration| 1e3 * sum.as_secs_f64() / steps as f64;
    let error = |found: Option<f64>, truth: f64| 100.0 * (found.unwrap_or(0.0) / truth - 1.0);
    let (parts, step_ms) = (reported.breakdown_ms, reported.step_ms.mean);
    Ok([
        error(parts.optimizer, mean_ms(updating)),
        error(
            reported.layer("second").map(|row| row.forward_ms),
            mean_ms(in_second),
        ),
        error(Some(parts.total()), step_ms.context("no step was timed")?),
    ])
}
