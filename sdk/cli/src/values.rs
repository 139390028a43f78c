//! Arguments that several commands take.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use candle_meter_energy::GpuChoice;
use candle_meter_prices::{A_PRICE, Prices, dollars};
use candle_meter_trials::Runner;
use jiff::{Span, SpanRelativeTo, Unit};

use crate::error::Error;
use crate::tell::tell;

/// It heeds signals, as a command has a process group of its own, which they do not reach.
pub(crate) fn runner(timeout: Duration) -> Result<Runner<'static>, Error> {
    static INTERRUPTED: AtomicBool = AtomicBool::new(false);
    ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed))?;
    Ok(Runner {
        timeout,
        interrupted: &INTERRUPTED,
    })
}

pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().or_else(|| {
        text.parse::<Span>()
            .ok()?
            .total((Unit::Second, SpanRelativeTo::days_are_24_hours()))
            .ok()
    });
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or("it must be a time such as 90s or 10m")
}

/// As CUDA and NVML spell it.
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
    dollars(text).ok_or_else(|| format!("it must be {A_PRICE}"))
}

pub(crate) fn prices(files: &[PathBuf]) -> Result<Prices, Error> {
    Ok(Prices::with_files(files, |path| {
        tell!(
            "warning: {} has no price of a machine, a GPU or a disk",
            path.display()
        )
    })?)
}

pub(crate) fn percent(text: &str) -> Result<f64, &'static str> {
    let (number, has_sign) = (
        text.trim_end_matches('%').trim().parse::<f64>().ok(),
        text.ends_with('%'),
    );
    match number.filter(|number| *number > 0.0 && number.is_finite()) {
        Some(..1.0) if !has_sign => {
            Err("it is a percentage: write 5 for 5%, or 0.5% if that is meant")
        }
        number => number.ok_or("it must be a percentage above 0"),
    }
}

/// A percentage that may be 0, as a part of 1.
pub(crate) fn share(text: &str) -> Result<f64, &'static str> {
    match text.trim_end_matches('%') {
        "0" => Ok(0.0),
        _ => percent(text).map(|percent| percent / 100.0),
    }
}
