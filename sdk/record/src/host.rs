use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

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
    /// Installed memory.
    pub memory_bytes: Option<u64>,
}

impl Host {
    /// This machine, with candle on so many `threads`. It takes I/O to find out.
    pub fn here(threads: usize) -> Self {
        let system = System::new_with_specifics(
            RefreshKind::nothing()
                .with_cpu(CpuRefreshKind::nothing())
                .with_memory(MemoryRefreshKind::nothing().with_ram()),
        );
        let cpu = system.cpus().first().map(|cpu| cpu.brand().trim());
        Self {
            name: System::host_name(),
            os: std::env::consts::OS.to_owned(),
            arch: std::env::consts::ARCH.to_owned(),
            cpu: cpu.filter(|name| !name.is_empty()).map(String::from),
            threads,
            allowed_threads: std::thread::available_parallelism().ok().map(usize::from),
            memory_bytes: Some(system.total_memory()).filter(|&bytes| bytes > 0),
        }
    }

    /// What tells one processor's timings from another's. Predictors store it.
    pub fn processor(&self) -> String {
        let name = self.cpu.as_deref().unwrap_or(&self.arch);
        format!("{}, {} threads", name.trim(), self.threads)
    }
}
