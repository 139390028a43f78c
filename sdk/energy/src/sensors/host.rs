//! The machine's CPUs: how many there are, how many this process may use, and how busy they are.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use super::locks;

/// The time unit of `/proc/stat`. Linux's interface fixes it, whatever the kernel's tick rate.
pub(super) const TICKS_PER_SECOND: u64 = 100;

#[derive(Clone)]
pub(super) struct Host {
    /// The hardware threads that the container's quota or the job's affinity allows this process. A
    /// quota can be fractional.
    pub(super) allowed_threads: f64,
    /// Distinguishes this process's meters from the others on the machine.
    pub(super) process_key: u64,
    /// The path of `/proc/stat`, which tests replace.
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

    /// The CPU time of all processes since boot.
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
