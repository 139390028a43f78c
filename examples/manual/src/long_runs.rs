//! `docs/long-runs.md`

use candle_core::Result;
use candle_meter::Meter;

fn resume(steps_done: u64) -> Result<()> {
    let meter = Meter::builder("bert")
        .total_steps(1_000_000)
        .first_step(steps_done) // from the checkpoint
        .predictor("predictor.json")
        .start()?;
    Ok(())
}
