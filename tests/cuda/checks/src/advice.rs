//! What the advice for a GPU saves, by a stopwatch.

use anyhow::Result;
use candle_core::Device;
use candle_core::cuda::set_gemm_reduced_precision_f32;
use candle_meter::Detail;
use candle_meter_tests::median;
use candle_meter_tests::models::bert;
use candle_meter_tests::paired::timed;

use crate::pool::Pool;
use crate::sizes::Sizes;
use crate::table::Table;

pub(crate) fn run(table: &mut Table, device: &Device, sizes: &Sizes) -> Result<()> {
    for dtype in ["f32", "bf16"] {
        let mut trainer = bert(&format!("{} --dtype {dtype}", sizes.bert))?;
        for (tf32, held) in [(false, false), (false, true), (true, true)] {
            if tf32 && dtype != "f32" {
                continue;
            }
            let _pool = held.then(|| Pool::of(device)?.held()).transpose()?;
            set_gemm_reduced_precision_f32(tf32);
            let meter = table
                .meter(&trainer.device)
                .detail(Detail::Auto)
                .vars(&trainer.variables)
                .start()?;
            let mut all = Vec::new();
            for batch in trainer.batches.clone().take(8) {
                let batch = batch?;
                all.push(timed(|| {
                    let step = meter.step();
                    step.samples(64).tokens(64 * 128);
                    trainer.learn_from(&batch).map(drop)
                })?);
            }
            let advice: Vec<_> = meter
                .finish()?
                .advice
                .into_iter()
                .map(|item| item.code)
                .collect();
            table.note(format_args!(
                "{dtype} tf32 {tf32} held {held}: {:.1} ms {advice:?} {all:.3?}",
                1e3 * median(all.clone())
            ));
            set_gemm_reduced_precision_f32(false);
        }
    }
    Ok(())
}
