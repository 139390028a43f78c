//! Whether a run is still going, and if not, how it stopped.

use std::path::Path;
use std::time::{Duration, SystemTime};

use candle_meter_analysis::Summary;
use candle_meter_record::RunReader;

/// A run whose lock does not tell has gone silent after this time, and after so many of its slow steps.
const MIN_SILENCE: Duration = Duration::from_secs(10);
const SILENT_STEPS: f64 = 3.0;
/// A copy of a file has a new time, so the run's own clock counts too. It may differ from ours by this much.
const CLOCK_SKEW: Duration = Duration::from_secs(300);

/// The state of a run. That of a job is the last in this order that any of its ranks has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    /// The program called `finish`.
    Finished,
    /// It dropped its meter without that, as when it returns an error.
    Ended,
    /// It is writing its file.
    Running,
    /// It has written nothing for this long, and the file's lock cannot tell whether it lives.
    Silent(Duration),
    /// Its process is gone, and left no end in the file.
    Died,
}

impl State {
    /// `has_writer` must have been asked before the file was read, or a run that ended meanwhile would have died.
    pub(crate) fn of(
        summary: &Summary,
        reader: &RunReader,
        has_writer: Option<bool>,
        file: &Path,
    ) -> Self {
        match (summary.complete, has_writer) {
            (true, _) if summary.finished => return Self::Finished,
            (true, _) => return Self::Ended,
            (false, Some(true)) => return Self::Running,
            (false, Some(false)) => return Self::Died,
            (false, None) => {}
        }
        let seconds = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
        let since = |time: SystemTime| time.elapsed().unwrap_or_default();
        let by_file = file
            .metadata()
            .and_then(|file| file.modified())
            .map(since)
            .unwrap_or_default();
        let by_run = SystemTime::try_from(reader.run().started)
            .map(since)
            .unwrap_or_default()
            .saturating_sub(seconds(summary.duration_s));
        let silence = if by_run > by_file + CLOCK_SKEW {
            by_run
        } else {
            by_file
        };
        let slow_step_s = summary.training.step_ms.p95.unwrap_or(0.0) / 1e3;
        match silence > MIN_SILENCE.max(seconds(SILENT_STEPS * slow_step_s)) {
            true => Self::Silent(silence),
            false => Self::Running,
        }
    }

    /// One word for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Finished => "finished",
            Self::Ended => "ended",
            Self::Running => "running",
            Self::Silent(_) => "silent",
            Self::Died => "died",
        }
    }

    /// What it means.
    pub fn explanation(self) -> String {
        match self {
            Self::Finished => "The run has finished.".to_owned(),
            Self::Ended => {
                "The run has ended without `finish`, so the program may have failed.".to_owned()
            }
            Self::Running => "The run is still going.".to_owned(),
            Self::Silent(time) => format!(
                "Nothing has been recorded for {}, so the run has probably died.",
                candle_meter_analysis::cell::duration(time.as_secs_f64())
            ),
            Self::Died => "The run has died: it was killed, or it panicked.".to_owned(),
        }
    }

    /// Whether the run has stopped with no end, or seems to have.
    pub fn is_dead(self) -> bool {
        self > Self::Running
    }
}
