//! The processor time and the memory of this process and its descendants, such as data loaders.
//!
//! A descendant that runs a meter of its own is left out with its own descendants, as that run
//! counts them.

#[cfg(any(test, not(target_os = "linux")))]
mod portable;
#[cfg(target_os = "linux")]
mod procfs;
mod tally;

use std::cell::RefCell;

use candle_meter_record::Nanos;
use cpu_time::ProcessTime;

#[cfg(not(target_os = "linux"))]
use self::portable::Scanner;
#[cfg(target_os = "linux")]
use self::procfs::Scanner;
use self::tally::Tally;

thread_local! {
    /// Each run has a sampler's thread, so this lasts as long as the run.
    static DESCENDANTS: RefCell<(Scanner, Tally)> = RefCell::new((Scanner::new(), Tally::default()));
}

/// What has been used so far.
pub(crate) struct Usage {
    cpu: Option<Nanos>,
    pub(crate) resident_bytes: Option<u64>,
}

impl Usage {
    /// From its first call until its thread ends, the process shows its ancestors that it is metered.
    pub(crate) fn now() -> Self {
        let (cpu, bytes) = DESCENDANTS.with_borrow_mut(|(scanner, tally)| {
            tally.update(scanner.scan());
            (tally.cpu(), tally.resident_bytes())
        });
        let memory = memory_stats::memory_stats();
        Self {
            cpu: own_cpu().map(|own| own + cpu),
            resident_bytes: memory.map(|own| own.physical_mem as u64 + bytes),
        }
    }

    /// `earlier` must be from the same thread.
    pub(crate) fn cpu_since(&self, earlier: &Self) -> Option<Nanos> {
        Some(self.cpu? - earlier.cpu?)
    }
}

/// Looks for runs in new descendants, which may have ended by the next [`Usage::now`].
pub(super) fn watch_new_processes() {
    #[cfg(target_os = "linux")]
    DESCENDANTS.with_borrow_mut(|(scanner, tally)| tally.expect(scanner.new_processes()));
}

/// Without the descendants.
pub(super) fn own_cpu() -> Option<Nanos> {
    Some(ProcessTime::try_now().ok()?.as_duration().into())
}

/// One process, as a scan found it.
#[derive(Clone, Copy, Debug, Default)]
struct Process {
    pid: u32,
    /// Tells it from a later process with the same id.
    started: u64,
    parent: u32,
    cpu: Nanos,
    /// The processor time of the ended children that it has waited for, and of theirs.
    reaped_cpu: Nanos,
    resident_bytes: u64,
    is_metered: bool,
}

/// Moves the `candidates` that descend from `family` to its end, each after its parent.
fn adopt(family: &mut Vec<Process>, candidates: &mut Vec<Process>) {
    let mut next = 0;
    while let Some(&parent) = family.get(next) {
        // Windows keeps the id of a parent that has ended, and may give it to another process.
        let is_child =
            |child: &mut Process| child.parent == parent.pid && child.started >= parent.started;
        family.extend(candidates.extract_if(.., is_child));
        next += 1;
    }
}
