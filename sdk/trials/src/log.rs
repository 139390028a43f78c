//! What a trial prints. It may repeat a credential, so only a copy without those has a name on the disk.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use candle_meter_analysis::cell;
use candle_meter_record::Secrets;

const SHOWN_BYTES: usize = 4096;
/// A longer line is cut, and no more than this is read between two looks at the trial.
const CHUNK_BYTES: u64 = 1 << 20;

pub(crate) struct Log<'a> {
    writer: File,
    reader: BufReader<File>,
    /// The start of a line whose end has not been printed yet.
    line: Vec<u8>,
    copy: Option<File>,
    /// As they were printed, which spares hiding anything in a trial that succeeds.
    last_lines: VecDeque<String>,
    last_bytes: usize,
    secrets: &'a Secrets,
}

impl<'a> Log<'a> {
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

    /// Takes in some of what is new, and returns how many bytes have been printed in all.
    pub(crate) fn follow(&mut self) -> io::Result<u64> {
        self.read_chunk()?;
        Ok(self.writer.metadata()?.len())
    }

    /// Takes in the rest.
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

    /// Each line behind a bar, so that none of it can pass for a command to a CI runner.
    pub(crate) fn tail(&self) -> String {
        let text = self.secrets.hide(
            &self
                .last_lines
                .iter()
                .map(String::as_str)
                .collect::<String>(),
        );
        let shown = &text[text.ceil_char_boundary(text.len().saturating_sub(SHOWN_BYTES))..];
        shown
            .lines()
            .map(|line| format!("| {}\n", cell::printable(line)))
            .collect()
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
            .pop_front_if(|oldest| self.last_bytes - oldest.len() >= SHOWN_BYTES)
        {
            self.last_bytes -= oldest.len();
        }
        Ok(())
    }
}
