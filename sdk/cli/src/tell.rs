//! Standard error, for errors, warnings and progress.

use std::io::{self, Write};

use candle_meter_report::cell;

/// In place of `eprintln!`, which panics on a closed pipe and lets a name drive the terminal.
macro_rules! tell {
    ($($message:tt)*) => {
        $crate::tell::lines(&format!($($message)*))
    };
}

pub(crate) use tell;

pub(crate) fn lines(message: &str) {
    let lines = message.lines().map(|line| cell::printable(line) + "\n");
    let _ = io::stderr().write_all(String::from_iter(lines).as_bytes());
}
