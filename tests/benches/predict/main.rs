//! The predictor on real candle, and what it costs:
//! `cargo bench -p candle-meter-tests --bench predict [-- default|advised|busy|dtypes|runs|cost]`.

mod cost;
mod dtypes;
mod runs;
mod shapes;

use anyhow::{Result, bail};
use candle_core::Device;
use candle_meter::Meter;
use candle_meter_tests::small_models::train;

use self::shapes::Setting;

fn main() -> Result<()> {
    let words: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| word != "--bench")
        .collect();
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    let parts = match words[..] {
        ["train", name, batch, seq] => {
            let (shape, meter) = ([batch.parse()?, seq.parse()?], Meter::builder(name));
            println!("{}", train(name, shape, &Device::Cpu, meter)?);
            return Ok(());
        }
        [] => &["cost", "default", "advised", "busy", "dtypes", "runs"],
        _ => &words[..],
    };
    let scratch = tempfile::tempdir()?;
    let scratch = scratch.path();
    // SAFETY: no other thread has started yet.
    unsafe {
        std::env::set_var("CANDLE_METER_DIR", scratch);
        std::env::set_var("CANDLE_METER_QUIET", "1");
    }
    parts.iter().try_for_each(|&part| match part {
        "default" => shapes::measure(scratch, Setting::Default),
        "advised" => shapes::measure(scratch, Setting::Advised),
        "busy" => shapes::measure(scratch, Setting::Busy),
        "dtypes" => dtypes::dtypes(scratch),
        "runs" => runs::runs(scratch),
        "cost" => cost::cost(scratch),
        other => bail!("there is no part called {other}"),
    })
}
