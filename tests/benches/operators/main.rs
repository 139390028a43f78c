//! Operators and inferred layers against independent times:
//! `cargo bench -p candle-meter-tests --bench operators`.
//!
//! The arguments `stopwatch`, `bert` or `stock` run one part.

// The trainer's model is compiled again here, and finds the marks of `switchable` under this name.
extern crate candle_meter as meter;
extern crate self as candle_meter;

mod bert;
#[path = "../../../examples/bert/src/model/mod.rs"]
#[allow(unreachable_pub, reason = "it is a library's module")]
mod model;
mod stock;
mod stopwatch;
mod switchable;

use std::path::Path;

use anyhow::{Result, bail};
use bert_trainer::{batches, config};
use candle_nn::VarMap;
use meter::{Detail, Meter, instrument_layer};
use switchable::{Dropout, Instrumented, RecomputeT, layer, private as __private};

fn main() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let mut parts: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| word != "--bench")
        .collect();
    if parts.is_empty() {
        parts = ["stopwatch", "bert", "stock"].map(String::from).into();
    }
    parts.iter().try_for_each(|part| match &**part {
        "stopwatch" => stopwatch::run(scratch.path()),
        "bert" => bert::run(scratch.path()),
        "stock" => stock::run(scratch.path()),
        _ => bail!("the arguments are any of `stopwatch|bert|stock`"),
    })
}

fn start(scratch: &Path, variables: &VarMap) -> Result<Meter> {
    let builder = Meter::builder("bench").dir(scratch).vars(variables);
    Ok(builder.detail(Detail::All).quiet(true).start()?)
}
