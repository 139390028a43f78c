//! Opens a run on disk, which has a file for each of its ranks.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use candle_meter_analysis::Summary;
use candle_meter_record::{Grid, ReadError, Run, RunReader, StoredJob, find_run_files};
use jiff::Timestamp;

use crate::job;
use crate::rank_reader::RankReader;
use crate::state::State;
use crate::stored_rank::StoredRank;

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
        RunFollower::new(path).read(regrid)
    }

    /// The ranks that have a file, in order.
    pub fn ranks(&self) -> &[StoredRank] {
        &self.ranks
    }

    /// The lowest rank.
    pub fn first(&self) -> &StoredRank {
        &self.ranks[0]
    }

    /// Whether the job is still going.
    pub fn state(&self) -> State {
        self.ranks
            .iter()
            .map(|rank| rank.state)
            .fold(State::Finished, Ord::max)
    }

    /// Its folder, or the one file that was opened.
    pub fn path(&self) -> &Path {
        let file = &self.first().file;
        file.parent().filter(|_| !self.is_one_file).unwrap_or(file)
    }

    /// The name of its folder. A single file has that of the folder that it was written to.
    pub fn id(&self) -> String {
        let folder = self.path().file_name().filter(|_| !self.is_one_file);
        folder.map_or_else(
            || self.first().run.label().to_owned(),
            |name| name.display().to_string(),
        )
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

/// Reads a run again and again, each time only what is new. In a folder of runs, it changes to the newest.
pub struct RunFollower {
    path: PathBuf,
    ranks: Vec<RankReader>,
}

impl RunFollower {
    /// `path` is a run file, a run folder or a folder of runs. It need not exist yet.
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            ranks: Vec::new(),
        }
    }

    /// The run as it is now.
    pub fn poll(&mut self) -> Result<StoredRun, ReadError> {
        // A reader that has failed must not go on from the middle of its file.
        self.read(|_| Ok(None)).inspect_err(|_| self.ranks.clear())
    }

    fn read<E: From<ReadError>>(
        &mut self,
        regrid: impl Fn(&Run) -> Result<Option<Grid>, E>,
    ) -> Result<StoredRun, E> {
        let (files, mut empty) = (find_run_files(&self.path)?, None);
        let known: HashSet<_> = files.iter().collect();
        self.ranks
            .retain(|rank| known.contains(&rank.file) && !rank.reader.is_replaced());
        let open: HashSet<_> = self.ranks.iter().map(|rank| rank.file.clone()).collect();
        for file in files.iter().filter(|file| !open.contains(*file)) {
            let mut reader = match RunReader::open(file) {
                // A rank that died at once must not hide the others.
                Err(error @ ReadError::Empty { .. }) => {
                    empty = Some(error);
                    continue;
                }
                reader => reader?,
            };
            self.check_rank(reader.run(), file)?;
            if let Some(grid) = regrid(reader.run())? {
                reader.set_grid(grid);
            }
            let mut rank = RankReader::new(reader, file.clone());
            rank.read_new()?;
            self.ranks.push(rank);
        }
        if let Some(error) = empty.filter(|_| self.ranks.is_empty()) {
            return Err(error.into());
        }
        self.ranks.iter_mut().try_for_each(RankReader::read_new)?;
        let mut ranks: Vec<_> = self.ranks.iter().map(RankReader::snapshot).collect();
        ranks.sort_by_key(|rank| rank.run.job.rank);
        // Files that were copied together may come from folders of different names.
        if let [first, others @ ..] = &mut *ranks {
            for rank in others {
                rank.run.label = first.run.label().to_owned();
            }
        }
        Ok(StoredRun {
            ranks,
            is_one_file: !self.path.is_dir(),
        })
    }

    /// Fails unless `run` is a further rank of the same job.
    fn check_rank(&self, Run { job, .. }: &Run, file: &Path) -> Result<(), ReadError> {
        let clashes = |other: &&RankReader| {
            let theirs = &other.reader.run().job;
            theirs.rank == job.rank || (&theirs.id, theirs.ranks) != (&job.id, job.ranks)
        };
        match self.ranks.iter().find(clashes) {
            Some(one) => Err(ReadError::Mixed {
                one: one.file.clone(),
                other: file.to_owned(),
            }),
            None => Ok(()),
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
