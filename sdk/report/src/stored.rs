//! A run on disk, with a file for each of its ranks.

use std::path::{Path, PathBuf};

use candle_meter_analysis::{Cost, Layers, Summarizer, Summary, Traced, Tracer};
use candle_meter_record::{
    Grid, Layer, Memory, ReadError, Record, Run, RunReader, Sink, Tariff, find_run_files,
};
use jiff::Timestamp;

use crate::job;

/// Summarises a stored run: a run file, a run folder, or the newest in a folder of runs.
pub fn summarize(run: &Path) -> Result<Summary, ReadError> {
    Ok(StoredRun::open(run)?.summary())
}

/// A run whose files have been read through once.
pub struct StoredRun {
    /// Never empty, and in order.
    ranks: Vec<StoredRank>,
    /// Whether only one rank's file was asked for, so that the others are not missed.
    is_one_file: bool,
}

/// One process of a stored run.
pub struct StoredRank {
    /// Its header.
    pub run: Run,
    /// Its own figures.
    pub summary: Summary,
    /// The memory of its largest detailed pass.
    pub memory: Option<Memory>,
    file: PathBuf,
    layers: Layers,
}

/// What [`StoredRank::visit`] shows.
#[allow(
    missing_docs,
    clippy::large_enum_variant,
    reason = "it only passes its types on"
)]
pub enum Visit<'a> {
    Record(&'a Record),
    Step(Traced<'a>),
}

impl StoredRun {
    /// Reads what `path` stands for.
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        Self::read(path, |_| Ok(None))
    }

    /// The same, where `regrid` may put each rank on another grid than its own.
    pub fn read<E: From<ReadError>>(
        path: &Path,
        regrid: impl Fn(&Run) -> Result<Option<Grid>, E>,
    ) -> Result<Self, E> {
        let (mut ranks, mut empty) = (Vec::<StoredRank>::new(), None);
        for file in find_run_files(path)? {
            let mut reader = match RunReader::open(&file) {
                // A rank that died at once must not hide the others.
                Err(error @ ReadError::Empty { .. }) => {
                    empty = Some(error);
                    continue;
                }
                reader => reader?,
            };
            let job = &reader.run().job;
            let clashes = |other: &&StoredRank| {
                let theirs = &other.run.job;
                theirs.rank == job.rank || (&theirs.id, theirs.ranks) != (&job.id, job.ranks)
            };
            if let Some(StoredRank { file: one, .. }) = ranks.iter().find(clashes) {
                let (one, other) = (one.clone(), file);
                return Err(ReadError::Mixed { one, other }.into());
            }
            if let Some(grid) = regrid(reader.run())? {
                reader.set_grid(grid);
            }
            let mut summarizer = Summarizer::default();
            reader.replay(&mut summarizer)?;
            ranks.push(StoredRank {
                run: summarizer.run().clone(),
                summary: summarizer.summary(),
                memory: summarizer.memory.take(),
                layers: summarizer.into_layers(),
                file,
            });
        }
        if let Some(error) = empty.filter(|_| ranks.is_empty()) {
            return Err(error.into());
        }
        ranks.sort_by_key(|rank| rank.run.job.rank);
        // Files that were copied together may come from folders of different names.
        if let [first, others @ ..] = &mut *ranks {
            for rank in others {
                rank.run.label = first.run.label().to_owned();
            }
        }
        let is_one_file = !path.is_dir();
        Ok(Self { ranks, is_one_file })
    }

    /// The ranks that have a file, in order.
    pub fn ranks(&self) -> &[StoredRank] {
        &self.ranks
    }

    /// The lowest of them.
    pub fn first(&self) -> &StoredRank {
        &self.ranks[0]
    }

    /// When the first of them started.
    pub fn started(&self) -> Timestamp {
        let starts = self.ranks.iter().map(|rank| rank.run.started);
        starts.fold(Timestamp::MAX, Ord::min)
    }

    /// The summary of the whole job.
    pub fn summary(&self) -> Summary {
        match self.is_one_file {
            true => self.first().summary.clone(),
            false => job::merge(self),
        }
    }

    /// `whole` is its summary.
    pub(crate) fn cost(&self, tariff: &Tariff, whole: &Summary) -> Cost {
        Cost::new(
            tariff,
            whole,
            &self
                .ranks
                .iter()
                .map(|rank| &rank.summary)
                .collect::<Vec<_>>(),
        )
    }
}

impl StoredRank {
    /// Gives `sink` the records again. A layer has its last declaration from its first on, so that
    /// it has the same path in every step as in the summary.
    pub fn replay(&self, sink: &mut impl Sink) -> Result<(), ReadError> {
        let settle = |record: &Record| match record {
            Record::Run(_) => Some(Record::Run(self.run.clone().into())),
            Record::Layer(layer) => Some(Record::Layer(Layer::clone(self.layers.get(&layer.id)?))),
            _ => None,
        };
        let mut settled = |record: &Record| sink.record(settle(record).as_ref().unwrap_or(record));
        RunReader::open(&self.file)?.replay(&mut settled)
    }

    /// Shows `visit` each record, and each step again once its energy is known, up to its first error.
    pub fn visit<E: From<ReadError>>(
        &self,
        mut visit: impl FnMut(Visit<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut tracer, mut outcome) = (Tracer::default(), Ok(()));
        let mut take = |record: Option<&Record>| {
            match record {
                Some(record) => {
                    tracer.record(record);
                    visit(Visit::Record(record))?;
                }
                None => tracer.end(),
            }
            while let Some(traced) = tracer.next_ready() {
                visit(Visit::Step(traced))?;
            }
            Ok(())
        };
        self.replay(&mut |record: &Record| {
            if outcome.is_ok() {
                outcome = take(Some(record));
            }
        })?;
        outcome.and_then(|()| take(None))
    }
}
