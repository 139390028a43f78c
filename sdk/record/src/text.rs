use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// A user's text file, or `None` if it has more than `max_bytes`.
///
/// # Errors
///
/// If the file cannot be opened or read.
pub fn read_text(path: &Path, max_bytes: u64) -> io::Result<Option<String>> {
    let mut bytes = Vec::new();
    let mut file = File::open(path)?.take(max_bytes.saturating_add(1));
    let fits = file.read_to_end(&mut bytes)? as u64 <= max_bytes;
    Ok(fits.then(|| encoding_rs::UTF_8.decode(&bytes).0.into_owned()))
}
