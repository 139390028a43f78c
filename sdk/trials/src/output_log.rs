//! Captures what a trial prints. The raw output may contain credentials, so it goes to an unnamed
//! temporary file, and only a redacted copy is kept.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use candle_meter_analysis::cell;
use candle_meter_record::Secrets;

/// How much of the end of the output an error message shows.
const TAIL_BYTES: usize = 4096;
/// The most that one poll reads. A longer line is split.
const CHUNK_BYTES: u64 = 1 << 20;

pub(crate) struct OutputLog<'a> {
    /// The raw output, for the trial to append to.
    writer: File,
    reader: BufReader<File>,
    /// The start of a line whose end has not been printed yet.
    line: Vec<u8>,
    /// The redacted copy, if one is kept.
    copy: Option<File>,
    /// The last lines, not yet redacted: that work is needed only if the trial fails.
    last_lines: VecDeque<String>,
    last_bytes: usize,
    secrets: &'a Secrets,
}

impl<'a> OutputLog<'a> {
    pub(crate) fn new(copy: Option<&Path>, secrets: &'a Secrets) -> io::Result<Self> {
        let raw = tempfile::Builder::new().append(true).tempfile()?;
        Ok(Self {
            reader: BufReader::new(raw.reopen()?),
            writer: raw.into_file(),
            line: Vec::new(),
            copy: copy.map(File::create).transpose()?,
            last_lines: VecDeque::new(),
            last_bytes: 0,
            secrets,
        })
    }

    pub(crate) fn writer(&self) -> io::Result<File> {
        self.writer.try_clone()
    }

    /// Reads a chunk of new output, and returns how many bytes the trial has printed in total.
    pub(crate) fn poll(&mut self) -> io::Result<u64> {
        self.read_chunk()?;
        Ok(self.writer.metadata()?.len())
    }

    /// Reads the rest of the output.
    pub(crate) fn finish(&mut self) -> io::Result<()> {
        let mut unread = self.writer.metadata()?.len();
        while let read @ 1.. = self.read_chunk()?.min(unread) {
            unread -= read;
        }
        match self.line.is_empty() {
            true => Ok(()),
            false => self.end_line(),
        }
    }

    /// The redacted end of the output. Each line starts with `|`, so that a CI runner cannot take
    /// it for a workflow command.
    pub(crate) fn tail(&self) -> String {
        let raw: String = self.last_lines.iter().map(String::as_str).collect();
        let text = self.secrets.hide(&raw);
        let tail = &text[text.ceil_char_boundary(text.len().saturating_sub(TAIL_BYTES))..];
        let quote = |line| format!("| {}\n", cell::printable(line));
        tail.lines().map(quote).collect()
    }

    fn read_chunk(&mut self) -> io::Result<u64> {
        let mut read = 0;
        while let more @ 1.. = (&mut self.reader)
            .take(CHUNK_BYTES - read)
            .read_until(b'\n', &mut self.line)?
        {
            read += more as u64;
            if self.line.ends_with(b"\n") || self.line.len() as u64 >= CHUNK_BYTES {
                self.end_line()?;
            }
        }
        Ok(read)
    }

    fn end_line(&mut self) -> io::Result<()> {
        let line = String::from_utf8_lossy(&std::mem::take(&mut self.line)).into_owned();
        if let Some(copy) = &mut self.copy {
            copy.write_all(self.secrets.hide(&line).as_bytes())?;
        }
        self.last_bytes += line.len();
        self.last_lines.push_back(line);
        while let Some(oldest) = self
            .last_lines
            .pop_front_if(|oldest| self.last_bytes - oldest.len() >= TAIL_BYTES)
        {
            self.last_bytes -= oldest.len();
        }
        Ok(())
    }
}
