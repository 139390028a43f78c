//! Standard error, for errors, warnings and progress.

use std::io::{self, Write};
use std::sync::LazyLock;

use candle_meter_analysis::cell;
use candle_meter_record::Secrets;

/// In place of `eprintln!`, which panics on a closed pipe, shows credentials, and lets a name drive
/// the terminal.
macro_rules! tell {
    ($($message:tt)*) => {
        $crate::tell::lines(&format!($($message)*))
    };
}

pub(crate) use tell;

pub(crate) fn lines(message: &str) {
    static SECRETS: LazyLock<Secrets> = LazyLock::new(Secrets::of_this_process);
    let message = SECRETS.hide(message);
    let lines = message.lines().map(|line| cell::printable(line) + "\n");
    let _ = io::stderr().write_all(lines.collect::<String>().as_bytes());
}
