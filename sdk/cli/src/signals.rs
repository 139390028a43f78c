//! Passes Ctrl-C and other termination signals on to the trials of `gate`, `sweep` and `tune`. A trial has
//! its own process group, so the terminal's signals do not reach it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use candle_meter_trials::Runner;

use crate::error::Error;

/// Installs the signal handler, and returns a runner that kills its trial when a signal arrives.
pub(crate) fn interruptible_runner(timeout: Duration) -> Result<Runner<'static>, Error> {
    static INTERRUPTED: AtomicBool = AtomicBool::new(false);
    ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed))?;
    Ok(Runner {
        timeout,
        interrupted: &INTERRUPTED,
    })
}
