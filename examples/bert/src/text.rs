//! The text to train on: the built-in one, or a user's file.
//!
//! The built-in text, `data/town.txt`, is original prose about everyday life in an invented town. A
//! language model wrote it for this project.

use std::fs;
use std::path::Path;

use crate::{Error, Result};

/// The whole text is held in memory, along with four bytes for each token.
const MAX_BYTES: u64 = 1 << 30;

/// The text that is used without `--text`: about 4,000 words of English.
pub fn built_in() -> String {
    include_str!("../data/town.txt").to_owned()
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
