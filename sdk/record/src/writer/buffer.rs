//! Buffers serialized records until the disk accepts them. If the disk keeps failing, steps are
//! dropped and counted so that memory stays bounded.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};

use serde::Serialize;

use crate::compact_step::CompactStep;
use crate::{Record, RecordSink};

/// The most that is buffered while the disk refuses writes.
const MAX_BYTES: usize = 8 << 20;

/// Lines that have yet to be written. A failed write resumes at the exact byte, so a disk that
/// recovers gets no torn line.
#[derive(Default)]
pub(super) struct WriteBuffer {
    bytes: Vec<u8>,
    /// The total number of bytes written so far.
    written: u64,
    /// The end offset of each step's line in `bytes`, counted from the start like `written`.
    step_ends: VecDeque<u64>,
    written_steps: u64,
    /// The header, layer and sensor lines, each with its end offset. A file cannot be read without
    /// them.
    declarations: Vec<(u64, Vec<u8>)>,
    is_failing: bool,
    lost_steps: u64,
    /// Lost steps for which no `Dropped` record has been written yet.
    unreported_gap: u64,
}

impl WriteBuffer {
    pub(super) fn write_to(&mut self, file: io::Result<impl Write>) -> io::Result<()> {
        self.is_failing = true;
        let mut file = file?;
        self.drain(&mut file)?;
        self.is_failing = false;
        if self.unreported_gap > 0 {
            let dropped = Record::dropped_steps(std::mem::take(&mut self.unreported_gap));
            self.append(&dropped);
        }
        self.drain(&mut file)
    }

    pub(super) fn missing_steps(&self) -> u64 {
        self.step_ends.len() as u64 + self.lost_steps
    }

    /// Counts all written steps as lost, and returns the declarations that a new file must start
    /// with.
    pub(super) fn restart_lines(&mut self) -> Vec<u8> {
        self.lost_steps += self.written_steps;
        self.written_steps = 0;
        self.unreported_gap = self.lost_steps;
        let written = self
            .declarations
            .iter()
            .filter(|(end, _)| *end <= self.written);
        written.flat_map(|(_, line)| line).copied().collect()
    }

    fn end(&self) -> u64 {
        self.written + self.bytes.len() as u64
    }

    fn drain(&mut self, file: &mut impl Write) -> io::Result<()> {
        while !self.bytes.is_empty() {
            match file.write(&self.bytes) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(length) => {
                    self.bytes.drain(..length);
                    self.written += length as u64;
                    let complete = self.step_ends.partition_point(|&end| end <= self.written);
                    self.step_ends.drain(..complete);
                    self.written_steps += complete as u64;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn append(&mut self, line: &impl Serialize) {
        // Writing to memory cannot fail, and every key of a map in a record is a string or a
        // number.
        let _ = serde_json::to_writer(&mut self.bytes, line);
        self.bytes.push(b'\n');
    }
}

impl RecordSink for WriteBuffer {
    fn record(&mut self, record: &Record) {
        #[derive(Serialize)]
        struct CompactLine<'a> {
            totals: CompactStep<'a>,
        }

        let is_full = self.is_failing && self.bytes.len() > MAX_BYTES;
        match record {
            Record::Step(_) if is_full => {
                self.lost_steps += 1;
                self.unreported_gap += 1;
            }
            Record::Step(step) => {
                match CompactStep::of(step) {
                    Some(totals) => self.append(&CompactLine { totals }),
                    None => self.append(record),
                }
                self.step_ends.push_back(self.end());
            }
            Record::Run(_) | Record::Layer(_) | Record::Sensor(_) => {
                let start = self.bytes.len();
                self.append(record);
                self.declarations
                    .push((self.end(), self.bytes[start..].to_vec()));
            }
            Record::Dropped(dropped) if is_full && dropped.steps > 0 => {
                self.unreported_gap += dropped.steps;
            }
            Record::AggregatedDetail(_)
            | Record::Forecast(_)
            | Record::OutOfStepCalls(_)
            | Record::Phase(_)
            | Record::Window(_)
                if is_full => {}
            // The other records are rare, and later ones depend on them.
            _ => self.append(record),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Step;

    #[test]
    fn a_disk_that_fills_and_recovers_gets_whole_lines_and_a_counted_gap() {
        let step = Record::Step(Step {
            phase: "x".repeat(1 << 20).into(),
            ..Step::default()
        });
        let (mut buffer, mut disk) = (WriteBuffer::default(), vec![0; (2 << 20) + 1000]);
        let mut free_space = &mut disk[..];
        for _ in 0..3 {
            buffer.record(&step);
        }
        for _ in 0..19 {
            assert!(buffer.write_to(Ok(&mut free_space)).is_err());
            buffer.record(&step);
        }
        assert_eq!(buffer.missing_steps(), 20);
        assert!(buffer.bytes.len() < MAX_BYTES + (2 << 20));

        buffer.write_to(Ok(&mut disk)).unwrap();
        let text = String::from_utf8(disk).unwrap();
        let lines: Vec<serde_json::Value> =
            text.lines().map(|line| line.parse().unwrap()).collect();
        let (gap, steps) = lines.split_last().unwrap();
        assert_eq!(steps.len(), 11);
        assert_eq!(gap["dropped"]["steps"], 11);
        assert_eq!(buffer.missing_steps(), 11);
    }
}
