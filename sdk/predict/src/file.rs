use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::Error;
use crate::error::require;

/// A user's text file of at most this many MiB.
pub(crate) fn read(path: &Path, max_mib: u64) -> Result<String, Error> {
    let (mut bytes, limit) = (Vec::new(), max_mib << 20);
    File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    require!(
        bytes.len() as u64 <= limit,
        "it is over the limit of {max_mib} MiB"
    );
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
