//! `docs/forecasts.md`

use candle_core::Result;
use candle_meter::{Meter, Step};

#[rustfmt::skip]
fn time_left(step: Step, batch: usize, seq: usize) -> Result<()> {
    let meter = Meter::builder("bert").total_steps(10_000).predictor("predictor.json").start()?;
    // ...
    step.samples(batch).tokens(batch * seq);       // so that steps of other sizes are no surprise
    eprintln!("{}", meter.progress());             // 12.1 min (11.2 min to 13.0 min) left, 251 W, ...
    let left = meter.progress().remaining_s;       // and final_energy_j, final_kg_co2e
    Ok(())
}
