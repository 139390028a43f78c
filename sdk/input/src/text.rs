//! Reads users' text and CSV files, in whatever encoding and with whatever separator an editor or a
//! spreadsheet saved them.

use std::io::{self, Read};
use std::path::Path;

use csv::{ReaderBuilder, StringRecord, Trim};

use crate::{Error, invalid};

/// A header may have this many lines of titles and notes above it.
const MAX_LINES_ABOVE: usize = 30;
/// The comma is last, as it may also stand in the name of a column.
const SEPARATORS: &[u8] = b"\t;|,";
const MAX_EXCERPT_CHARS: usize = 60;

/// Reads a user's text file. Returns `None` if it is larger than `max_bytes`.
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

/// Reads a user's text file, and fails if it is larger than `max_mib` MiB.
pub fn read_file(path: &Path, max_mib: u64) -> Result<String, Error> {
    read_text(path, max_mib << 20)?.ok_or_else(|| invalid!("it is over the limit of {max_mib} MiB"))
}

/// Escapes control and bidirectional characters, so that a user's text can neither control the
/// terminal nor reverse the figures after it.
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

/// A table as CSV. Its cells must already be safe for a spreadsheet.
pub fn csv_text(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = csv::WriterBuilder::new()
        .flexible(true)
        .from_writer(Vec::new());
    // Writing to memory cannot fail.
    rows.into_iter()
        .for_each(|row| drop(table.write_record(row)));
    String::from_utf8_lossy(&table.into_inner().unwrap_or_default()).into_owned()
}

/// The start of a user's text, short enough to quote in a message.
pub fn excerpt(text: &str) -> String {
    text.chars().take(MAX_EXCERPT_CHARS).collect()
}

/// Boxed, so that the CSV reader is compiled only once.
type Rows<'a> = Box<dyn Iterator<Item = csv::Result<StringRecord>> + 'a>;

/// A CSV file whose header has been found.
pub struct CsvTable<'a, H> {
    /// The header, as the caller parsed it.
    pub header: H,
    /// The separator between cells.
    pub separator: u8,
    /// The rows below the header, with their cells trimmed.
    pub rows: Rows<'a>,
}

/// Finds the header: the first line, with any of the usual separators, that `recognise` accepts.
pub fn find_header<H>(
    text: &str,
    recognise: impl Fn(StringRecord) -> Option<H>,
) -> Option<CsvTable<'_, H>> {
    SEPARATORS.iter().find_map(|&separator| {
        let mut rows = rows(text, separator);
        let top = rows.by_ref().take(MAX_LINES_ABOVE + 1);
        let header = top.flatten().find_map(&recognise)?;
        Some(CsvTable {
            header,
            separator,
            rows,
        })
    })
}

fn rows(text: &str, separator: u8) -> Rows<'_> {
    let mut reader = ReaderBuilder::new();
    reader.delimiter(separator).trim(Trim::All);
    reader.has_headers(false).flexible(true);
    Box::new(reader.from_reader(text.as_bytes()).into_records())
}
