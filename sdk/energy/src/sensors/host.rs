//! How much of the machine this process has and uses.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use candle_meter_record::Nanos;
use cpu_time::ProcessTime;

/// The unit of `/proc/stat`, which is part of Linux's interface whatever the kernel's own tick.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Clone)]
pub(super) struct Host {
    /// The hardware threads that a container's quota or a job's affinity leaves this process.
    pub(super) allowed_threads: usize,
    /// Linux's count of processor time.
    pub(super) stat: PathBuf,
}

impl Host {
    pub(super) fn this() -> Self {
        Self {
            allowed_threads: std::thread::available_parallelism().map_or(1, usize::from),
            stat: "/proc/stat".into(),
        }
    }

    /// All the machine's hardware threads.
    pub(super) fn threads(&self) -> usize {
        let cpus = self.stat_lines().take_while(|line| line.starts_with("cpu"));
        // The first line is the sum.
        cpus.skip(1).count().max(self.allowed_threads)
    }

    /// The processor time of all processes since the machine started.
    pub(super) fn busy_seconds(&self) -> Option<f64> {
        let line = self.stat_lines().next()?;
        let fields = line.split_whitespace().skip(1).map(str::parse::<f64>);
        match fields.collect::<Result<Vec<_>, _>>().ok()?[..] {
            [user, nice, system, _idle, _waiting, irq, softirq, ..] => {
                Some((user + nice + system + irq + softirq) / TICKS_PER_SECOND)
            }
            _ => None,
        }
    }

    fn stat_lines(&self) -> impl Iterator<Item = String> {
        let file = File::open(&self.stat).into_iter();
        file.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok))
    }
}

/// What this process has used so far.
pub(crate) struct Usage {
    cpu: Option<Nanos>,
    pub(crate) resident_bytes: Option<u64>,
}

impl Usage {
    pub(crate) fn now() -> Self {
        Self {
            cpu: process_cpu(),
            resident_bytes: memory_stats::memory_stats().map(|memory| memory.physical_mem as u64),
        }
    }

    pub(crate) fn cpu_since(&self, earlier: &Self) -> Option<Nanos> {
        Some(self.cpu? - earlier.cpu?)
    }
}

pub(super) fn process_cpu() -> Option<Nanos> {
    Some(ProcessTime::try_now().ok()?.as_duration().into())
}
