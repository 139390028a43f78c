//! Text to train on, and text files.

use std::fs;
use std::path::Path;

use crate::{Error, Result};

/// The text is held in memory, with four bytes for each token beside it.
const MAX_BYTES: u64 = 1 << 30;

const MANUAL: [&str; 6] = [
    include_str!("../../../docs/instrumenting.md"),
    include_str!("../../../docs/reports.md"),
    include_str!("../../../docs/architecture.md"),
    include_str!("../../../docs/cuda.md"),
    include_str!("../../../docs/reference/files.md"),
    include_str!("../../../docs/bert-trainer.md"),
];

/// The prose of the candle-meter manual, without its code and tables.
pub fn built_in() -> String {
    let prose = MANUAL.iter().flat_map(|page| page.split("```").step_by(2));
    let lines = prose
        .flat_map(str::lines)
        .filter(|line| !line.starts_with(['|', '#']));
    lines.collect::<Vec<_>>().join("\n").replace(['`', '*'], "")
}

/// Reads a UTF-8 file, with or without a byte order mark.
pub fn read(path: &Path) -> Result<String> {
    let fail = |error| Error::file(path, error);
    if fs::metadata(path).map_err(fail)?.len() > MAX_BYTES {
        return Err(Error::file(path, "it is larger than the limit of 1 GiB"));
    }
    let mut text = fs::read_to_string(path).map_err(fail)?;
    text.retain(|c| c != '\u{feff}');
    Ok(text)
}
