//! The controls of the simulated driver, which must be preloaded.

use anyhow::{Context, Result};
use libloading::os::unix::Library;

pub(crate) fn read(counter: &str) -> Result<u64> {
    // SAFETY: every reading of the simulated driver has this signature.
    Ok(unsafe { find::<extern "C" fn() -> u64>(counter) }?())
}

pub(crate) fn set(control: &str, value: u64) -> Result<()> {
    // SAFETY: every control of the simulated driver has this signature.
    let control = unsafe { find::<extern "C" fn(u64)>(control) }?;
    control(value);
    Ok(())
}

/// How much a counter rises during `work`.
pub(crate) fn rise<T, E>(counter: &str, work: impl FnOnce() -> Result<T, E>) -> Result<u64>
where
    anyhow::Error: From<E>,
{
    let before = read(counter)?;
    work()?;
    Ok(read(counter)? - before)
}

/// The true device time of `work`.
pub(crate) fn busy_ms<T>(work: impl FnOnce() -> candle_core::Result<T>) -> Result<f64> {
    Ok(rise("busy_ns", work)? as f64 / 1e6)
}

/// # Safety
///
/// `F` must be the function's type.
unsafe fn find<F: Copy>(name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type, and a preloaded library is never unloaded.
    let function = unsafe { Library::this().get::<F>(format!("simulated_{name}").as_bytes()) };
    Ok(*function.context("the simulated driver is not in LD_PRELOAD")?)
}
