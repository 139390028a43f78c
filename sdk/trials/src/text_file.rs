//! Reads this crate's own text files (rules, baselines and a sweep's JSON), with a limit on size.

use std::path::Path;

use crate::Error;

/// A baseline of 20,000 layers is about 4 MiB.
const MAX_MIB: u64 = 16;

pub(crate) fn read_text(path: &Path) -> Result<String, Error> {
    candle_meter_input::read_text(path, MAX_MIB << 20)
        .map_err(|error| Error::in_file(path, error))?
        .ok_or_else(|| Error::in_file(path, format_args!("it is over the limit of {MAX_MIB} MiB")))
}
