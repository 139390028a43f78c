//! The lines of a file that may still be growing.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use super::error::ReadError;

/// Twice the longest line that the meter can write.
const MAX_LINE_BYTES: usize = 64 << 20;

/// A file's lines that are not blank, with their line ends.
pub(super) struct Lines {
    pub(super) path: PathBuf,
    /// That of the latest line.
    pub(super) number: u64,
    file: BufReader<File>,
    line: Vec<u8>,
    read_bytes: u64,
    is_kept: bool,
    is_at_line_start: bool,
}

impl Lines {
    pub(super) fn open(path: &Path) -> Result<Self, ReadError> {
        let file = crate::files::open(path).map_err(ReadError::io(path))?;
        Ok(Self {
            path: path.to_owned(),
            number: 0,
            file: BufReader::with_capacity(1 << 16, file),
            line: Vec::new(),
            read_bytes: 0,
            is_kept: false,
            is_at_line_start: true,
        })
    }

    pub(super) fn next(&mut self) -> Result<Option<&[u8]>, ReadError> {
        loop {
            if !self.is_kept {
                self.line.clear();
            }
            let mut file = self
                .file
                .by_ref()
                .take((MAX_LINE_BYTES - self.line.len()) as u64);
            let read = file.read_until(b'\n', &mut self.line);
            match read.map_err(ReadError::io(&self.path))? {
                0 => return Ok(None),
                read => self.read_bytes += read as u64,
            }
            self.number += u64::from(self.is_at_line_start);
            (self.is_kept, self.is_at_line_start) = (false, self.line.ends_with(b"\n"));
            if self.line.len() == MAX_LINE_BYTES {
                return Err(ReadError::LongLine {
                    path: self.path.clone(),
                    line: self.number,
                });
            }
            if !self.line.trim_ascii().is_empty() {
                let byte_order_mark = "\u{feff}".as_bytes();
                return Ok(self.line.strip_prefix(byte_order_mark).or(Some(&self.line)));
            }
        }
    }

    /// Has the latest line come again, once more of it has been written.
    pub(super) fn keep(&mut self) {
        self.is_kept = true;
    }

    pub(super) fn file(&self) -> &File {
        self.file.get_ref()
    }

    pub(super) fn unread_bytes(&self) -> u64 {
        self.file()
            .metadata()
            .map_or(0, |file| file.len().saturating_sub(self.read_bytes))
    }

    /// A run file only grows. So the one at the path, which is asked first, is not the longer if it is this one.
    pub(super) fn is_replaced(&self) -> bool {
        let lengths = self
            .path
            .metadata()
            .and_then(|at_path| Ok([at_path.len(), self.file().metadata()?.len()]));
        lengths.is_ok_and(|[at_path, own]| at_path > own || at_path < self.read_bytes)
    }
}
