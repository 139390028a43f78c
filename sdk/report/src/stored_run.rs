//! Opens a run on disk, which has a file for each of its ranks.

use std::path::Path;

use candle_meter_analysis::Summary;
use candle_meter_record::{Grid, ReadError, Run, RunReader, StoredJob, find_run_files};
use jiff::Timestamp;

use crate::{StoredRank, job};

/// Summarises a stored run: a run file, a run folder, or the newest in a folder of runs.
pub fn summarize(run: &Path) -> Result<Summary, ReadError> {
    Ok(StoredRun::open(run)?.summary())
}

/// A stored run whose files have been read and summarized.
pub struct StoredRun {
    /// Never empty, and in order.
    ranks: Vec<StoredRank>,
    /// Whether a single rank's file was opened, so that the others are not reported as missing.
    is_one_file: bool,
}

impl StoredRun {
    /// Reads a run file, a run folder, or the newest run in a folder of runs.
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        Self::read(path, |_| Ok(None))
    }

    /// Like [`open`](Self::open), but `regrid` may replace each rank's electricity grid.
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
            ranks.push(StoredRank::read(reader, file)?);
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

    /// The lowest rank.
    pub fn first(&self) -> &StoredRank {
        &self.ranks[0]
    }

    /// When the earliest rank started.
    pub fn started(&self) -> Timestamp {
        let starts = self.ranks.iter().map(|rank| rank.run.started);
        starts.fold(Timestamp::MAX, Ord::min)
    }

    /// The summary of the whole job.
    pub fn summary(&self) -> Summary {
        match self.is_one_file {
            true => self.first().summary.clone(),
            false => job::merge(&self.ranks, self.started()),
        }
    }
}

impl StoredJob for StoredRun {
    fn first_header(&self) -> &Run {
        &self.first().run
    }

    fn other_run_ids(&self) -> Vec<String> {
        let others = self.ranks.iter().skip(1);
        others.map(|rank| rank.run.id.clone()).collect()
    }
}
