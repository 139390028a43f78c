//! Users' text files, as editors and spreadsheets save them.

use std::io::{self, Read};
use std::path::Path;

use csv::{ReaderBuilder, StringRecord, StringRecordsIntoIter, Trim};

use crate::{Error, invalid};

/// A header may have this many lines of titles and notes above it.
const MAX_LINES_ABOVE: usize = 30;
/// The comma is last, as it may also stand in the name of a column.
const SEPARATORS: &[u8] = b"\t;|,";
const MAX_EXCERPT_CHARS: usize = 60;

/// A user's text file, or `None` if it has more than `max_bytes`.
///
/// # Errors
///
/// If the file cannot be opened or read.
pub fn read_text(path: &Path, max_bytes: u64) -> io::Result<Option<String>> {
    let file = candle_meter_record::files::open(path)?;
    if file.metadata()?.len() > max_bytes {
        return Ok(None);
    }
    // A pipe has no length, and a file may grow.
    let (mut file, mut bytes) = (file.take(max_bytes.saturating_add(1)), Vec::new());
    let fits = file.read_to_end(&mut bytes)? as u64 <= max_bytes;
    Ok(fits.then(|| encoding_rs::UTF_8.decode(&bytes).0.into_owned()))
}

/// A user's text file of at most `max_mib` MiB.
pub fn read_file(path: &Path, max_mib: u64) -> Result<String, Error> {
    read_text(path, max_mib << 20)?.ok_or_else(|| invalid!("it is over the limit of {max_mib} MiB"))
}

/// A user's text with its control characters spelled out, so that it can neither drive the terminal
/// nor turn the figures after it round.
pub fn printable(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut printable = String::with_capacity(text.len());
    for c in text.chars() {
        match c.is_control() || reorders(c) {
            true => printable.extend(c.escape_default()),
            false => printable.push(c),
        }
    }
    printable
}

/// As much of a user's text as a message should show.
pub fn excerpt(text: &str) -> String {
    text.chars().take(MAX_EXCERPT_CHARS).collect()
}

/// A CSV file whose header has been found.
pub struct Headed<'a, H> {
    /// What was made of the header.
    pub header: H,
    /// The separator with which it was found.
    pub separator: u8,
    /// The lines below it, with their cells trimmed.
    pub rows: StringRecordsIntoIter<&'a [u8]>,
}

/// Finds the first line of which `recognise` makes something.
pub fn find_header<H>(
    text: &str,
    recognise: impl Fn(StringRecord) -> Option<H>,
) -> Option<Headed<'_, H>> {
    SEPARATORS.iter().find_map(|&separator| {
        let mut reader = ReaderBuilder::new();
        reader.delimiter(separator).trim(Trim::All);
        reader.has_headers(false).flexible(true);
        let mut rows = reader.from_reader(text.as_bytes()).into_records();
        let top = rows.by_ref().take(MAX_LINES_ABOVE + 1);
        let header = top.flatten().find_map(&recognise)?;
        Some(Headed {
            header,
            separator,
            rows,
        })
    })
}
