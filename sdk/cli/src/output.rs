use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;

use candle_meter_record::RunReader;

use crate::error::Error;

pub(crate) const STANDARD_OUTPUT: &str = "standard output";

pub(crate) fn deliver(bytes: &[u8], output: Option<PathBuf>) -> Result<(), Error> {
    match output {
        Some(path) if path.is_file() && RunReader::open(&path).is_ok() => {
            Err(Error::WouldOverwriteRun(path))
        }
        Some(path) => std::fs::write(&path, bytes).map_err(|error| Error::Write(path, error)),
        None => match io::stdout().write_all(bytes) {
            // A reader such as `head` has had all that it wants.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            written => written.map_err(|error| Error::Write(STANDARD_OUTPUT.into(), error)),
        },
    }
}
