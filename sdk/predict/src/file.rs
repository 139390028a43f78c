use std::path::Path;

use candle_meter_record::read_text;

use crate::Error;
use crate::error::invalid;

/// A user's text file of at most this many MiB.
pub(crate) fn read(path: &Path, max_mib: u64) -> Result<String, Error> {
    read_text(path, max_mib << 20)?.ok_or_else(|| invalid!("it is over the limit of {max_mib} MiB"))
}
