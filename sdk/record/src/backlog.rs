//! Lines on their way to the disk.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};

use serde::Serialize;

use crate::totals::Totals;
use crate::{Record, Sink};

/// How much is kept for a disk that refuses writes, in the hope that it recovers.
const MAX_BYTES: usize = 8 << 20;

/// What the disk refuses is tried again from the very byte, so one that recovers gets no torn line.
#[derive(Default)]
pub(crate) struct Backlog {
    bytes: Vec<u8>,
    /// Bytes that have been written, ever.
    written: u64,
    /// Where the line of each step in `bytes` ends, counted like `written`.
    step_ends: VecDeque<u64>,
    written_steps: u64,
    /// The lines that a file cannot be read without, each with its end.
    declarations: Vec<(u64, Vec<u8>)>,
    is_failing: bool,
    lost_steps: u64,
    /// Missing steps that the file has yet to be told of.
    gap: u64,
}

impl Backlog {
    pub(crate) fn write_to(&mut self, file: io::Result<impl Write>) -> io::Result<()> {
        self.is_failing = true;
        let mut file = file?;
        self.drain(&mut file)?;
        self.is_failing = false;
        if self.gap > 0 {
            let gap = Record::dropped_steps(std::mem::take(&mut self.gap));
            self.append(&gap);
        }
        self.drain(&mut file)
    }

    pub(crate) fn missing_steps(&self) -> u64 {
        self.step_ends.len() as u64 + self.lost_steps
    }

    /// What stands in for all that has been written, if that is lost.
    pub(crate) fn fresh_start(&mut self) -> Vec<u8> {
        self.lost_steps += self.written_steps;
        self.written_steps = 0;
        self.gap = self.lost_steps;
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
                    let whole = self.step_ends.partition_point(|&end| end <= self.written);
                    self.step_ends.drain(..whole);
                    self.written_steps += whole as u64;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn append(&mut self, line: &impl Serialize) {
        // Writing to memory cannot fail, and every key of a map in a record is a string or a number.
        let _ = serde_json::to_writer(&mut self.bytes, line);
        self.bytes.push(b'\n');
    }
}

impl Sink for Backlog {
    fn record(&mut self, record: &Record) {
        #[derive(Serialize)]
        struct Short<'a> {
            totals: Totals<'a>,
        }

        let is_full = self.is_failing && self.bytes.len() > MAX_BYTES;
        match record {
            Record::Step(_) if is_full => {
                self.lost_steps += 1;
                self.gap += 1;
            }
            Record::Step(step) => {
                match Totals::of(step) {
                    Some(totals) => self.append(&Short { totals }),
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
            Record::Dropped(gap) if is_full && gap.steps > 0 => self.gap += gap.steps,
            Record::AggregatedDetail(_)
            | Record::Forecast(_)
            | Record::OutOfStepCalls(_)
            | Record::Phase(_)
            | Record::Window(_)
                if is_full => {}
            // The rest are few, and the records after them cannot be understood without them.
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
        let (mut backlog, mut disk) = (Backlog::default(), vec![0; (2 << 20) + 1000]);
        let mut room = &mut disk[..];
        for _ in 0..3 {
            backlog.record(&step);
        }
        for _ in 0..19 {
            assert!(backlog.write_to(Ok(&mut room)).is_err());
            backlog.record(&step);
        }
        assert_eq!(backlog.missing_steps(), 20);
        assert!(backlog.bytes.len() < MAX_BYTES + (2 << 20));

        backlog.write_to(Ok(&mut disk)).unwrap();
        let text = String::from_utf8(disk).unwrap();
        let lines = Vec::<serde_json::Value>::from_iter(text.lines().map(|it| it.parse().unwrap()));
        let (gap, steps) = lines.split_last().unwrap();
        assert_eq!(steps.len(), 11);
        assert_eq!(gap["dropped"]["steps"], 11);
        assert_eq!(backlog.missing_steps(), 11);
    }
}
