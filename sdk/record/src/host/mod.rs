//! Describes the machine that a run is on, and the CPU and memory limits of the process.

#[cfg(target_os = "linux")]
mod cgroup;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

/// The variable that sets the size of both of candle's thread pools.
pub const RAYON_THREADS: &str = "RAYON_NUM_THREADS";
/// The variable that overrides it for the pool that computes functions of each element.
pub const POOL_THREADS: &str = "CANDLE_NUM_THREADS";
/// The environment variables that set candle's threads and glibc's allocator.
const SPEED_VARIABLES: [&str; 6] = [
    RAYON_THREADS,
    POOL_THREADS,
    "MALLOC_TRIM_THRESHOLD_",
    "MALLOC_MMAP_THRESHOLD_",
    "MALLOC_MMAP_MAX_",
    "MALLOC_TOP_PAD_",
];

/// The machine that a run was on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    /// Its host name.
    pub name: Option<String>,
    /// The operating system, as Rust names it.
    pub os: String,
    /// The processor's architecture, as Rust names it.
    pub arch: String,
    /// The processor's product name.
    pub cpu: Option<String>,
    /// The threads that candle's CPU kernels use.
    pub threads: usize,
    /// The hardware threads that the process may use, within its container's or its job's limit.
    pub allowed_threads: Option<usize>,
    /// The same limit without rounding, such as a pod's 1.5 CPUs.
    pub allowed_cpus: Option<f64>,
    /// Installed memory.
    pub memory_bytes: Option<u64>,
    /// The processor's physical cores.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cores: Option<usize>,
    /// The size of each level of the first core's caches, the nearest first. Known only on Linux.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cache_bytes: Vec<u64>,
    /// The environment variables that set threads and the allocator.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub variables: BTreeMap<String, u64>,
}

impl Host {
    /// Describes this machine, on which candle uses `threads` threads. This does I/O.
    pub fn here(threads: usize) -> Self {
        let system = System::new_with_specifics(
            RefreshKind::nothing()
                .with_cpu(CpuRefreshKind::nothing())
                .with_memory(MemoryRefreshKind::nothing().with_ram()),
        );
        let cpu = system.cpus().first().map(|cpu| cpu.brand().trim());
        let variable =
            |name: &str| Some((name.to_owned(), std::env::var(name).ok()?.parse().ok()?));
        Self {
            name: System::host_name(),
            os: std::env::consts::OS.to_owned(),
            arch: std::env::consts::ARCH.to_owned(),
            cpu: cpu.filter(|name| !name.is_empty()).map(String::from),
            threads,
            allowed_threads: std::thread::available_parallelism().ok().map(usize::from),
            allowed_cpus: Self::allowed_cpus_here(),
            memory_bytes: Some(system.total_memory()).filter(|&bytes| bytes > 0),
            cores: System::physical_core_count(),
            cache_bytes: cache_bytes(),
            variables: SPEED_VARIABLES.into_iter().filter_map(variable).collect(),
        }
    }

    /// How many CPUs this process may keep busy: the least of its affinity and its cgroups' quotas.
    pub fn allowed_cpus_here() -> Option<f64> {
        #[cfg(target_os = "linux")]
        if let Some(cpus) = cgroup::allowed_cpus() {
            return Some(cpus);
        }
        Some(std::thread::available_parallelism().ok()?.get() as f64)
    }

    /// This machine's memory, or less if the process's container or job has a limit.
    pub fn allowed_memory_bytes_here() -> Option<u64> {
        let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
        let installed = Some(System::new_with_specifics(memory).total_memory());
        let limits = installed.filter(|&bytes| bytes > 0).into_iter();
        #[cfg(target_os = "linux")]
        let limits = limits.chain(cgroup::allowed_memory_bytes());
        limits.min()
    }

    /// What all processes together can still take before the kernel kills one, swap included.
    pub fn available_memory_bytes_here() -> Option<u64> {
        let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::everything());
        let system = System::new_with_specifics(memory);
        (system.total_memory() > 0).then(|| system.available_memory() + system.free_swap())
    }

    /// How many CPUs the run could keep busy. Older files have only the rounded number.
    pub fn cpu_limit(&self) -> Option<f64> {
        let whole = self.allowed_threads.map(|threads| threads as f64);
        self.allowed_cpus.or(whole).filter(|&cpus| cpus > 0.0)
    }

    /// The most threads that can each have a core of their own.
    pub fn usable_threads(&self) -> Option<usize> {
        let allowed = (self.cpu_limit()? as usize).max(1);
        Some(allowed.min(self.cores.unwrap_or(allowed).max(1)))
    }

    /// Whether it has this machine's name.
    pub fn is_here(&self) -> bool {
        self.name.is_some() && self.name == System::host_name()
    }

    /// The processor's name and thread count. Predictors store it, to tell whose timings they hold.
    pub fn processor(&self) -> String {
        let name = self.cpu.as_deref().unwrap_or(&self.arch);
        format!("{}, {} threads", name.trim(), self.threads)
    }
}

/// The kernel writes each size as a number of KiB, such as `512K`.
fn cache_bytes() -> Vec<u64> {
    let read = |index: usize, name: &str| {
        std::fs::read_to_string(format!(
            "/sys/devices/system/cpu/cpu0/cache/index{index}/{name}"
        ))
        .ok()
    };
    let caches = (0..).map_while(|index| Some((read(index, "type")?, read(index, "size")?)));
    caches
        .filter(|(kind, _)| kind.trim() != "Instruction")
        .filter_map(|(_, size)| {
            size.trim()
                .strip_suffix('K')?
                .parse::<u64>()
                .ok()?
                .checked_mul(1024)
        })
        .collect()
}
