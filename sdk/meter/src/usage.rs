//! Reads what the kernel has counted for this thread and this process. See getrusage(2).

use std::time::Duration;

use candle_meter_record::ThreadUsage;

/// With cold caches a reading takes some microseconds, which is too much for each of many short steps.
const PERIOD: Duration = Duration::from_millis(20);

/// Measures the kernel's work for the calling thread, from one reading to the next.
#[derive(Default)]
pub(crate) struct UsageTimer {
    last: Option<ThreadUsage>,
    /// The time of the steps that have had no reading since.
    unread: Duration,
}

impl UsageTimer {
    /// Counts a step's time. The counts are totals, so a later reading includes the steps that had none.
    pub(crate) fn is_due_after(&mut self, step: Duration) -> bool {
        self.unread += step;
        self.unread >= PERIOD
    }

    /// Adds the work since the last call to `sum`.
    pub(crate) fn add_to(&mut self, sum: &mut Option<ThreadUsage>) {
        self.unread = Duration::ZERO;
        let now = of_thread();
        if let Some((now, before)) = now.zip(std::mem::replace(&mut self.last, now)) {
            *sum.get_or_insert_default() += now - before;
        }
    }
}

pub(crate) use platform::{is_off_main_thread, of_thread, process_time};

#[cfg(target_os = "linux")]
mod platform {
    use super::{Duration, ThreadUsage};

    pub(crate) fn of_thread() -> Option<ThreadUsage> {
        read(libc::RUSAGE_THREAD).map(|usage| ThreadUsage {
            page_faults: usage.ru_minflt as u64,
            system_ns: duration(usage.ru_stime).into(),
        })
    }

    /// The CPU time of all threads.
    pub(crate) fn process_time() -> Option<Duration> {
        read(libc::RUSAGE_SELF).map(|usage| duration(usage.ru_utime) + duration(usage.ru_stime))
    }

    pub(crate) fn is_off_main_thread() -> bool {
        // SAFETY: the call takes no argument, and cannot fail.
        unsafe { libc::syscall(libc::SYS_gettid) as u32 != std::process::id() }
    }

    fn read(who: libc::c_int) -> Option<libc::rusage> {
        // SAFETY: the structure has only integers.
        let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
        // SAFETY: the call writes one such structure through the pointer.
        (unsafe { libc::getrusage(who, &raw mut usage) } == 0).then_some(usage)
    }

    fn duration(time: libc::timeval) -> Duration {
        Duration::from_secs(time.tv_sec as u64) + Duration::from_micros(time.tv_usec as u64)
    }
}

#[cfg(not(target_os = "linux"))]
mod platform {
    use super::{Duration, ThreadUsage};

    pub(crate) fn of_thread() -> Option<ThreadUsage> {
        None
    }

    pub(crate) fn process_time() -> Option<Duration> {
        None
    }

    pub(crate) fn is_off_main_thread() -> bool {
        false
    }
}
