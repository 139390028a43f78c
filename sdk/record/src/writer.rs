use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;

use crate::{Record, Sink, file_name};

/// How much is kept for a disk that refuses writes, in the hope that it recovers.
const MAX_BACKLOG_BYTES: usize = 8 << 20;

type Open = Box<dyn FnMut() -> io::Result<Box<dyn Write + Send>> + Send>;

/// Appends records to a run file. What the disk refuses stays in a bounded backlog and is tried
/// again from the very byte, so a disk that recovers gets a file with no torn line.
pub struct RunWriter {
    open: Open,
    file: Option<Box<dyn Write + Send>>,
    backlog: Vec<u8>,
    failing: bool,
    steps_in_backlog: u64,
    steps_refused: u64,
    /// Missing steps that the file has yet to be told of.
    gap: u64,
}

impl RunWriter {
    /// A writer for a rank's file in `folder`. It touches the disk only in [`flush`](Self::flush).
    pub fn new(folder: PathBuf, rank: u32) -> Self {
        Self::with_opener(Box::new(move || {
            fs::create_dir_all(&folder)?;
            let file = folder.join(file_name(rank));
            Ok(Box::new(
                File::options().append(true).create(true).open(file)?,
            ))
        }))
    }

    fn with_opener(open: Open) -> Self {
        Self {
            open,
            file: None,
            backlog: Vec::new(),
            failing: false,
            steps_in_backlog: 0,
            steps_refused: 0,
            gap: 0,
        }
    }

    /// Hands everything so far to the operating system, where it survives the process.
    pub fn flush(&mut self) -> io::Result<()> {
        let written = self.write_backlog();
        self.failing = written.is_err();
        written?;
        if self.gap > 0 {
            self.append_gap();
            self.write_backlog()?;
        }
        Ok(())
    }

    /// Steps that were recorded and are not in the file.
    pub fn missing_steps(&self) -> u64 {
        self.steps_in_backlog + self.steps_refused
    }

    fn write_backlog(&mut self) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            closed => closed.insert((self.open)()?),
        };
        while !self.backlog.is_empty() {
            match file.write(&self.backlog) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => drop(self.backlog.drain(..written)),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        self.steps_in_backlog = 0;
        Ok(())
    }

    fn append_gap(&mut self) {
        let steps = std::mem::take(&mut self.gap);
        self.append(&Record::dropped_steps(steps));
    }

    fn append(&mut self, record: &Record) {
        // Writing to memory cannot fail, and every map in a record has string keys.
        let _ = serde_json::to_writer(&mut self.backlog, record);
        self.backlog.push(b'\n');
    }
}

impl Sink for RunWriter {
    fn record(&mut self, record: &Record) {
        let full = self.failing && self.backlog.len() > MAX_BACKLOG_BYTES;
        match record {
            Record::Step(_) if full => {
                self.steps_refused += 1;
                self.gap += 1;
            }
            Record::Dropped(gap) if full && gap.steps > 0 => self.gap += gap.steps,
            Record::Phase(_) | Record::LooseLayers(_) | Record::Window(_) if full => {}
            Record::Step(_) => {
                self.steps_in_backlog += 1;
                self.append(record);
            }
            // The rest are few, and the records after them cannot be understood without them.
            _ => self.append(record),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use super::*;
    use crate::Step;

    #[derive(Clone, Default)]
    struct Disk(Arc<Mutex<(Vec<u8>, usize)>>);

    impl Disk {
        fn resize(&self, capacity: usize) {
            self.0.lock().unwrap().1 = capacity;
        }

        fn lines(&self) -> Vec<serde_json::Value> {
            let text = String::from_utf8(self.0.lock().unwrap().0.clone()).unwrap();
            text.lines().map(|line| line.parse().unwrap()).collect()
        }
    }

    impl Write for Disk {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            let (stored, capacity) = &mut *self.0.lock().unwrap();
            match bytes.len().min(*capacity - stored.len()) {
                0 => Err(ErrorKind::StorageFull.into()),
                room => stored.write(&bytes[..room]),
            }
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_disk_that_fills_and_recovers_gets_whole_lines_and_a_counted_gap() {
        let disk = Disk::default();
        let handle = disk.clone();
        let mut writer = RunWriter::with_opener(Box::new(move || Ok(Box::new(handle.clone()))));
        let step = Record::Step(Step {
            phase: "x".repeat(1 << 20).into(),
            ..Step::default()
        });

        disk.resize(1000);
        for _ in 0..20 {
            writer.record(&step);
            assert!(writer.flush().is_err());
        }
        assert_eq!(writer.missing_steps(), 20);
        assert!(writer.backlog.len() < MAX_BACKLOG_BYTES + (2 << 20));

        disk.resize(usize::MAX);
        writer.flush().unwrap();
        let lines = disk.lines();
        let (gap, steps) = lines.split_last().unwrap();
        assert_eq!(steps.len(), 8);
        assert_eq!(gap["dropped"]["steps"], 12);
        assert_eq!(writer.missing_steps(), 12);
    }
}
