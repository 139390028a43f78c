//! Measures the CPU time and memory of this process and its descendants, such as data loaders.
//!
//! A descendant that runs its own meter is left out, together with its own descendants, because its
//! run counts them.

#[cfg(any(test, not(target_os = "linux")))]
mod portable;
mod process;
#[cfg(target_os = "linux")]
mod procfs;
mod totals;

use std::cell::RefCell;

use candle_meter_record::Nanos;
use cpu_time::ProcessTime;

#[cfg(not(target_os = "linux"))]
use self::portable::Scanner;
#[cfg(target_os = "linux")]
use self::procfs::Scanner;
use self::totals::DescendantTotals;

thread_local! {
    /// Each run has its own sampler thread, so this state lasts exactly as long as the run.
    static DESCENDANTS: RefCell<(Scanner, DescendantTotals)> =
        RefCell::new((Scanner::new(), DescendantTotals::default()));
}

/// The CPU time so far, and the current memory, of this process and its descendants.
pub(crate) struct Usage {
    cpu: Option<Nanos>,
    pub(crate) resident_bytes: Option<u64>,
}

impl Usage {
    /// Scans the process tree. From the first call until the calling thread ends, this process is
    /// marked as metered, so that its ancestors' meters leave it out.
    pub(crate) fn now() -> Self {
        let (cpu, bytes) = DESCENDANTS.with_borrow_mut(|(scanner, totals)| {
            totals.update(scanner.scan());
            (totals.cpu(), totals.resident_bytes())
        });
        let memory = memory_stats::memory_stats();
        Self {
            cpu: own_cpu().map(|own| own + cpu),
            resident_bytes: memory.map(|own| own.physical_mem as u64 + bytes),
        }
    }

    /// The CPU time used since `earlier`, which must have been taken on the same thread.
    pub(crate) fn cpu_since(&self, earlier: &Self) -> Option<Nanos> {
        Some(self.cpu? - earlier.cpu?)
    }
}

/// Checks whether new descendants run a meter, as they may exit before the next [`Usage::now`].
pub(super) fn watch_new_processes() {
    #[cfg(target_os = "linux")]
    DESCENDANTS.with_borrow_mut(|(scanner, totals)| totals.add_new(scanner.new_processes()));
}

/// This process's CPU time, without its descendants'.
pub(super) fn own_cpu() -> Option<Nanos> {
    Some(ProcessTime::try_now().ok()?.as_duration().into())
}
