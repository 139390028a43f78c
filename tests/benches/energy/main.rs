//! How right the energy figures are, and what they cost: `cargo bench -p candle-meter-tests --bench
//! energy [-- PART]`. Every GPU here is simulated, and runs in real time.

mod cost;
mod layers;
mod totals;

use std::path::Path;

use anyhow::{Context, Result, bail};
use candle_meter::{Meter, MeterBuilder, Summary};
use candle_meter_tests::judge;
use simulated_nvml::{Simulator, uuid};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| word != "--bench")
        .collect();
    let scratch = tempfile::tempdir()?;
    let scratch = scratch.path();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => {
            println!("The replay is skipped: it needs `replay FOLDER...`.");
            [cost::run, totals::run, layers::run]
                .iter()
                .try_for_each(|part| part(scratch))
        }
        ["cost"] => cost::run(scratch),
        ["totals"] => totals::run(scratch),
        ["layers"] => layers::run(scratch),
        ["replay", ref folders @ ..] => folders
            .iter()
            .try_for_each(|folder| totals::replay(scratch, folder.as_ref())),
        [cost::START_ONCE] => cost::start_once(scratch),
        _ => bail!("the arguments are nothing, one of `cost|totals|layers`, or `replay FOLDER...`"),
    }
}

fn builder(scratch: &Path, nvml: &Simulator) -> MeterBuilder {
    let builder = Meter::builder("energy").dir(scratch).quiet(true);
    builder.nvml_lib(nvml.library()).gpus([uuid(0)])
}

fn gpu_joules(summary: &Summary) -> Result<f64> {
    let gpu = summary
        .energy
        .components
        .iter()
        .find(|part| part.gpu.is_some());
    gpu.and_then(|gpu| gpu.joules)
        .context("the GPU was not read")
}
