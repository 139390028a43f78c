//! The advice for a GPU is given where it applies, and saves time by a stopwatch.

use anyhow::Result;
use candle_core::Device;
use candle_core::cuda::set_gemm_reduced_precision_f32;
use candle_meter::Detail;
use candle_meter_tests::models::bert;
use candle_meter_tests::paired::timed;

use crate::sizes::Sizes;
use crate::table::Table;

const WARMUP_STEPS: usize = 5;

pub(crate) fn run(table: &mut Table, device: &Device, sizes: &Sizes) -> Result<()> {
    let [few, many] = sizes.advice_steps;
    let capability = device
        .as_cuda_device()?
        .cuda_stream()
        .context()
        .compute_capability()?;
    if capability.0 >= 8 {
        let plain = train(table, &sizes.bert, few)?;
        set_gemm_reduced_precision_f32(true);
        let in_tf32 = train(table, &sizes.bert, few);
        set_gemm_reduced_precision_f32(false);
        judge(table, "tf32", &plain, in_tf32?.0);
        let (in_bf16_ms, _) = train(table, &format!("{} --dtype bf16", sizes.bert), few)?;
        judge(table, "bf16", &plain, in_bf16_ms);
    } else {
        table.note("`tf32` and `bf16` were skipped, as this GPU has neither type");
    }
    let (plain, (doubled_ms, _)) = (
        train(table, "--batch 16", many)?,
        train(table, "--batch 32", many)?,
    );
    judge(table, "host-waits", &plain, doubled_ms / 2.0);
    Ok(())
}

/// A stopwatch's mean step of the trainer with these `arguments`, and the codes of its advice.
fn train(table: &Table, arguments: &str, steps: usize) -> Result<(f64, Vec<String>)> {
    let mut trainer = bert(arguments)?;
    let meter = table
        .meter(&trainer.device)
        .detail(Detail::Auto)
        .vars(&trainer.variables)
        .start()?;
    let batch = trainer.batches.draw()?;
    let mut step = |_| {
        let _step = meter.step();
        trainer.learn_from(&batch).map(drop)
    };
    (0..WARMUP_STEPS).try_for_each(&mut step)?;
    let seconds = timed(|| (0..steps).try_for_each(step))?;
    let advice = meter.finish()?.advice.into_iter();
    Ok((
        1e3 * seconds / steps as f64,
        advice.map(|item| item.code).collect(),
    ))
}

fn judge(table: &mut Table, code: &str, (plain_ms, advice): &(f64, Vec<String>), changed_ms: f64) {
    let (is_given, saving) = (
        advice.iter().any(|given| given == code),
        100.0 * (1.0 - changed_ms / plain_ms),
    );
    table.expect(
        is_given && saving > 3.0,
        format_args!("`{code}` is given: {is_given}. It saves {saving:.0}% of {plain_ms:.1} ms, for the same samples"),
    );
}
