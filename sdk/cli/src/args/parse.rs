//! Turns the values of flags into durations, percentages, prices and GPU UUIDs. clap prints an
//! error from here after the flag's name.

use std::path::{Path, PathBuf};
use std::time::Duration;

use candle_meter_energy::GpuChoice;
use candle_meter_prices::{PRICE_FORMAT, Prices, dollars};
use jiff::{Span, SpanRelativeTo, Unit};

use crate::error::Error;
use crate::stderr::log;

/// A positive number of seconds, or a time with units such as `1h30m`.
pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    let in_seconds = (Unit::Second, SpanRelativeTo::days_are_24_hours());
    let with_units = || text.parse::<Span>().ok()?.total(in_seconds).ok();
    let seconds = text.parse().ok().or_else(with_units);
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|duration| !duration.is_zero())
        .ok_or("it must be a time such as 90s or 10m")
}

/// One GPU's UUID, in the spelling that CUDA and NVML use.
pub(crate) fn gpu_uuid(text: &str) -> Result<String, &'static str> {
    match GpuChoice::parse(text) {
        Some(GpuChoice::Exactly(uuids)) if uuids.len() == 1 => match text.starts_with("MIG-") {
            true => Ok(text.to_owned()),
            false => Ok(uuids.concat()),
        },
        _ => Err("it must be one GPU's UUID, as `nvidia-smi -L` shows it"),
    }
}

pub(crate) fn usd(text: &str) -> Result<f64, String> {
    dollars(text).ok_or_else(|| format!("it must be {PRICE_FORMAT}"))
}

/// The built-in prices, with those of the `--prices` files added.
pub(crate) fn price_files(files: &[PathBuf]) -> Result<Prices, Error> {
    let warn = |path: &Path| {
        let path = path.display();
        log!("warning: {path} contains no price for a machine, a GPU or a disk");
    };
    Ok(Prices::with_files(files, warn)?)
}

/// A percentage above 0. A value under 1 needs its `%`, because it may have been meant as a
/// fraction.
pub(crate) fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').trim().parse::<f64>().ok();
    match number.filter(|number| *number > 0.0 && number.is_finite()) {
        Some(..1.0) if !text.ends_with('%') => {
            Err("it is a percentage: write 5 for 5%, or 0.5% for half a percent")
        }
        number => number.ok_or("it must be a percentage above 0"),
    }
}

/// A percentage that may be 0, converted to a fraction.
pub(crate) fn percent_as_fraction(text: &str) -> Result<f64, &'static str> {
    match text.trim_end_matches('%') {
        "0" => Ok(0.0),
        _ => percent(text).map(|percent| percent / 100.0),
    }
}
