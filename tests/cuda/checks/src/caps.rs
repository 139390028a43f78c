//! Memory caps, against the peak of the device's pool.

use anyhow::{Context, Result};
use candle_meter_tests::models::bert;

use crate::pool::{MIB, Pool};
use crate::table::Table;

/// `arguments` are the trainer's. Its first step under a cap recomputes everything.
pub(crate) fn caps_are_kept(table: &mut Table, arguments: &str, shares: &[f64]) -> Result<()> {
    let train = |table: &Table, memory: String| {
        let mut trainer = bert(arguments)?;
        let gpu = trainer.device.clone();
        let pool = Pool::of(&gpu)?;
        let meter = table
            .meter(&gpu)
            .vars(&trainer.variables)
            .memory(memory)
            .start()?;
        let mut loss = 0.0;
        for _ in 0..5 {
            let (_step, batch) = (meter.step(), trainer.batches.draw()?);
            loss = trainer.learn_from(&batch)?;
        }
        let summary = meter.finish()?;
        let predicted_mib = summary.memory.context("no account")?.peak_bytes as f64 / MIB;
        let step_ms = summary.training.step_ms.median.context("no steps")?;
        anyhow::Ok([pool.peak_mib()?, predicted_mib, step_ms, loss])
    };
    let [plain_mib, predicted_mib, plain_ms, plain_loss] = train(table, "off".into())?;
    table.expect_close(
        "the unplanned peak's prediction",
        10.0,
        &[(Some(predicted_mib), plain_mib)],
    );
    for share in shares {
        let cap_mib = share * plain_mib;
        let [peak_mib, predicted_mib, step_ms, loss] =
            train(table, format!("{:.0}", cap_mib * MIB))?;
        table.expect(
            peak_mib <= cap_mib && (peak_mib / predicted_mib - 1.0).abs() <= 0.1 && loss.to_bits() == plain_loss.to_bits(),
            format_args!(
                "{peak_mib:.0} MiB under {cap_mib:.0}, predicted {predicted_mib:.0}; step {:+.0}%; loss {loss} against {plain_loss}",
                100.0 * (step_ms / plain_ms - 1.0)
            ),
        );
    }
    Ok(())
}
