//! Reads one rank's file as far as it goes, and later goes on from there.

use std::path::PathBuf;
use std::sync::mpsc;

use candle_meter_analysis::{Summarizer, verdict};
use candle_meter_record::{ReadError, Record, RecordSink, RunReader};

use crate::crash;
use crate::history::History;
use crate::state::State;
use crate::stored_rank::StoredRank;

/// With more than this to read, a second thread parses the lines.
const PARALLEL_BYTES: u64 = 4 << 20;
/// It passes on so many records at a time.
const BATCH_RECORDS: usize = 256;
const BATCHES_AHEAD: usize = 2;

pub(crate) struct RankReader {
    pub(crate) reader: RunReader,
    pub(crate) file: PathBuf,
    summarizer: Summarizer,
    history: History,
    has_writer: Option<bool>,
}

impl RankReader {
    pub(crate) fn new(reader: RunReader, file: PathBuf) -> Self {
        let (mut summarizer, mut history) = (Summarizer::default(), History::default());
        let header = Record::Run(reader.run().clone().into());
        summarizer.record(&header);
        history.record(&header);
        Self {
            reader,
            file,
            summarizer,
            history,
            has_writer: None,
        }
    }

    pub(crate) fn read_new(&mut self) -> Result<(), ReadError> {
        self.has_writer = self.reader.has_writer();
        let mut sink = |record: &Record| {
            self.summarizer.record(record);
            self.history.record(record);
        };
        if self.reader.unread_bytes() > PARALLEL_BYTES {
            return read_in_parallel(&mut self.reader, sink);
        }
        while let Some(record) = self.reader.next_record()? {
            sink(&record);
        }
        Ok(())
    }

    /// The rank as far as it has been read.
    pub(crate) fn snapshot(&self) -> StoredRank {
        let mut summary = self.summarizer.summary();
        let note = crash::read(&self.file).filter(|_| !summary.complete);
        let shortage =
            note.map(|(note, was_killed)| self.summarizer.out_of_memory(&note, was_killed));
        summary
            .findings
            .extend(self.reader.damage().into_iter().chain(shortage));
        summary.verdict = verdict(&summary);
        StoredRank {
            run: self.summarizer.run().clone(),
            state: State::of(&summary, &self.reader, self.has_writer, &self.file),
            summary,
            progress: self.summarizer.progress(),
            history: self.history.clone(),
            memory: self.summarizer.memory(),
            layers: self.summarizer.layers().clone(),
            file: self.file.clone(),
        }
    }
}

/// Each batch goes back to the thread that allocated it, which frees it sooner.
fn read_in_parallel(
    reader: &mut RunReader,
    mut sink: impl FnMut(&Record),
) -> Result<(), ReadError> {
    let ((parsed, batches), (used, spare)) = (mpsc::sync_channel(BATCHES_AHEAD), mpsc::channel());
    std::thread::scope(|scope| {
        let parser = scope.spawn(move || {
            loop {
                let mut batch: Vec<Record> = spare.try_recv().unwrap_or_default();
                batch.clear();
                while batch.len() < BATCH_RECORDS
                    && let Some(record) = reader.next_record()?
                {
                    batch.push(record);
                }
                let is_last = batch.len() < BATCH_RECORDS;
                if parsed.send(batch).is_err() || is_last {
                    return Ok(());
                }
            }
        });
        for batch in batches {
            batch.iter().for_each(&mut sink);
            let _ = used.send(batch);
        }
        parser
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
