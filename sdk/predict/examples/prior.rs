//! Fits the built-in prior to tables of timings, and prints it:
//! `cargo run --release -p candle-meter-predict --example prior -- FILE... > data/prior.json`.

use candle_meter_input::Error;
use candle_meter_predict::{Framework, Predictor, Prior, Table};

fn main() -> Result<(), Error> {
    let mut predictor = Predictor::default();
    for path in std::env::args_os().skip(1) {
        predictor.learn_timings(
            &Table::read(path.as_ref(), &predictor.gpus, Framework::Pytorch)?.timings()?,
        );
    }
    // A line for each GPU and each curve, so that a new fit makes a readable diff.
    let json = serde_json::to_string(&Prior::fit(&predictor)?)?;
    println!(
        "{}",
        json.replace(r#"{"device""#, "\n{\"device\"")
            .replace(r#"{"family""#, "\n  {\"family\"")
    );
    Ok(())
}
