//! Leaves a note beside the run file when the process may die for lack of memory. A report on the
//! stored run turns it into a finding.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use candle_core::Device;
use candle_meter_record::clock::{self, Instant};
use candle_meter_record::{Host, KillCount, OutOfMemory, Shortage};

use super::gauge;
use super::running::RunningWork;
use crate::sync::{lock, lock_unless_stuck};

/// The kernel's count of kills includes other processes. So one is taken for this process's only if
/// that needed this share of its limit.
const NEAR_LIMIT: f64 = 0.9;
/// While its memory does not rise, the limit and the note are renewed this often.
const RENEWAL: Duration = Duration::from_millis(250);

/// Returns how many tensors the program has made.
pub(crate) type TensorCounter = Box<dyn Fn() -> Option<usize> + Send + Sync>;

pub(crate) struct CrashFile {
    path: PathBuf,
    running: Arc<RunningWork>,
    tensors: TensorCounter,
    state: Mutex<State>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Absent,
    Written,
    /// The run has ended, or the file has the cause of its end.
    Closed,
}

impl CrashFile {
    pub(crate) fn new(
        run_file: &Path,
        running: Arc<RunningWork>,
        tensors: TensorCounter,
    ) -> Arc<Self> {
        let path = OutOfMemory::file_beside(run_file);
        Arc::new(Self {
            // The program may change its directory.
            path: std::path::absolute(&path).unwrap_or(path),
            running,
            tensors,
            state: State::Absent.into(),
        })
    }

    pub(super) fn write(&self, shortage: Shortage) {
        let mut state = lock_unless_stuck(&self.state);
        if state.as_deref() != Some(&State::Closed) {
            if let Some(state) = &mut state {
                **state = match shortage {
                    Shortage::Allocation => State::Closed,
                    _ => State::Written,
                };
            }
            let heap_bytes = gauge::allocated_bytes(&Device::Cpu);
            let note = self
                .running
                .describe(shortage, (self.tensors)(), heap_bytes);
            // A folder that cannot be written has a warning already.
            let _ = note.write(&self.path);
        }
    }

    /// For the end of a run that has survived.
    pub(crate) fn close(&self) {
        self.remove(State::Closed);
    }

    fn remove(&self, next: State) {
        let mut state = lock(&self.state);
        if *state == State::Written {
            let _ = std::fs::remove_file(&self.path);
        }
        if *state != State::Closed {
            *state = next;
        }
    }
}

/// Keeps the file up to date while the process is near the most memory that it can have.
pub(super) struct LimitWatch {
    file: Arc<CrashFile>,
    limit_bytes: u64,
    /// When the machine's free memory was read, the most that the process has needed since, and what
    /// it could have had then.
    renewed: Option<(Instant, u64, u64)>,
}

impl LimitWatch {
    pub(super) fn new(file: Arc<CrashFile>) -> Self {
        Self {
            file,
            limit_bytes: Host::allowed_memory_bytes_here().unwrap_or(u64::MAX),
            renewed: None,
        }
    }

    /// The heap counts as soon as it is allocated, and the kernel's kill comes when it is written.
    /// Returns the room that is left, which is at least that in which the file is kept.
    pub(super) fn check(
        &mut self,
        resident_bytes: Option<u64>,
        heap_bytes: Option<u64>,
    ) -> Option<u64> {
        let resident_bytes = resident_bytes?;
        let needed_bytes = resident_bytes.max(heap_bytes.unwrap_or(0));
        self.renewed.take_if(|(at, ..)| clock::since(*at) > RENEWAL);
        let (at, most_bytes, reachable_bytes) = self.renewed.unwrap_or_else(|| {
            let free_bytes = Host::available_memory_bytes_here().unwrap_or(u64::MAX);
            (clock::now(), 0, resident_bytes.saturating_add(free_bytes))
        });
        self.renewed = Some((at, needed_bytes.max(most_bytes), reachable_bytes));
        let limit_bytes = self.limit_bytes.min(reachable_bytes);
        if (needed_bytes as f64) < NEAR_LIMIT * limit_bytes as f64 {
            self.file.remove(State::Absent);
        } else if needed_bytes > most_bytes {
            self.file.write(Shortage::NearLimit {
                resident_bytes,
                limit_bytes,
                kills: KillCount::now(),
            });
        }
        let margin_bytes = (1.0 - NEAR_LIMIT) * limit_bytes as f64;
        Some(
            limit_bytes
                .saturating_sub(needed_bytes)
                .max(margin_bytes as u64),
        )
    }
}
