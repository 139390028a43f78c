//! Prints errors, warnings and progress to standard error.

use std::io::{self, Write};
use std::sync::LazyLock;

use candle_meter_analysis::cell;
use candle_meter_record::Secrets;

/// Like `eprintln!`, but it redacts credentials, escapes control characters, and does not panic on
/// a closed pipe.
macro_rules! log {
    ($($message:tt)*) => {
        $crate::stderr::write_lines(&format!($($message)*))
    };
}

pub(crate) use log;

pub(crate) fn write_lines(message: &str) {
    static SECRETS: LazyLock<Secrets> = LazyLock::new(Secrets::of_this_process);
    let message = SECRETS.hide(message);
    let lines = message.lines().map(|line| cell::printable(line) + "\n");
    let _ = io::stderr().write_all(lines.collect::<String>().as_bytes());
}
