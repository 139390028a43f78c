//! How much of the machine this process has, and how busy the machine is.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use super::locks;

/// The unit of `/proc/stat`, which is part of Linux's interface whatever the kernel's own tick.
pub(super) const TICKS_PER_SECOND: u64 = 100;

#[derive(Clone)]
pub(super) struct Host {
    /// The hardware threads that a container's quota or a job's affinity leaves this process.
    /// A quota need not be whole.
    pub(super) allowed_threads: f64,
    /// Tells this process's meters from the others on the machine.
    pub(super) process_key: u64,
    /// Linux's count of processor time.
    pub(super) stat: PathBuf,
}

impl Host {
    pub(super) fn this() -> Self {
        Self {
            allowed_threads: candle_meter_record::Host::allowed_cpus_here().unwrap_or(1.0),
            process_key: locks::process_key(),
            stat: "/proc/stat".into(),
        }
    }

    /// All the machine's hardware threads.
    pub(super) fn threads(&self) -> usize {
        let cpus = self.stat_lines().take_while(|line| line.starts_with("cpu"));
        // The first line is the sum.
        cpus.skip(1)
            .count()
            .max(self.allowed_threads.ceil() as usize)
    }

    /// The processor time of all processes since the machine started.
    pub(super) fn busy_seconds(&self) -> Option<f64> {
        let line = self.stat_lines().next()?;
        let fields = line.split_whitespace().skip(1).map(str::parse::<f64>);
        match fields.collect::<Result<Vec<_>, _>>().ok()?[..] {
            [user, nice, system, _idle, _waiting, irq, softirq, ..] => {
                Some((user + nice + system + irq + softirq) / TICKS_PER_SECOND as f64)
            }
            _ => None,
        }
    }

    fn stat_lines(&self) -> impl Iterator<Item = String> {
        let file = File::open(&self.stat).into_iter();
        file.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok))
    }
}
