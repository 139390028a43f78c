//! The forecast of a live run of the BERT trainer.

use std::path::Path;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use candle_meter_report::summarize;
use candle_meter_tests::models::bert;
use candle_meter_tests::prediction_errors::Errors;

const RUNS: [&str; 3] = [
    "",
    "--steps 400 --batch 4 --validate-every 25",
    "--steps 1000 --batch 2 --seq 16 --validate-every 100",
];

pub(crate) fn runs(scratch: &Path) -> Result<()> {
    let mut errors = Errors::default();
    for arguments in RUNS.repeat(3) {
        let output = scratch.join("model");
        bert(&format!("{arguments} --output {}", output.display()))?
            .run(&AtomicBool::new(false))?;
        let summary = summarize(scratch)?;
        let (forecast, total) = (&summary.forecast, summary.total_steps.unwrap_or(0));
        let check = forecast
            .checks
            .iter()
            .find(|check| 10 * check.steps_done >= total)
            .context("no forecast")?;
        let error = errors.add(check.duration_s, summary.duration_s);
        println!("  bert-trainer {arguments}: {error:+.1}%");
        let [energy, step, covered] = [
            check.energy_error_percent,
            forecast.step_error_percent,
            forecast.step_coverage_percent,
        ]
        .map(|figure| figure.unwrap_or(f64::NAN));
        println!("    its energy {energy:+.1}%; single steps {step:.1}%, {covered:.0}% covered");
    }
    errors.judge("a run's time, at a tenth of it", 5.0);
    Ok(())
}
