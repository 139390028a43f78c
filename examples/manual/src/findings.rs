//! `docs/findings.md`

use candle_core::Result;

fn fail_on() -> Result<()> {
    use candle_meter::{FindingCode, Meter};

    let meter = Meter::builder("bert")
        .fail_on([FindingCode::GradientCut, FindingCode::NonFiniteLoss])
        .start()?;
    Ok(())
}
