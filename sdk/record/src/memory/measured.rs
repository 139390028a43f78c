//! What is measured of a run's memory: its peaks, and the state in which it ran out.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::{Part, files};

/// The run's measured peak memory so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peak {
    /// The peak.
    pub bytes: u64,
    /// True for GPU memory (the CUDA pool, or Metal), and false for the process's resident memory.
    #[serde(rename = "of_pool")]
    pub is_device_memory: bool,
}

/// The most bytes that were seen allocated so far, in a phase's training steps or in the rest of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PhasePeak {
    /// The phase's path.
    pub phase: Arc<str>,
    /// Whether this is about its training steps.
    pub training: bool,
    /// On the heap, or in the CUDA pool.
    pub bytes: u64,
    /// What was running.
    pub part: Part,
}

/// What a training thread was doing when memory ran out, or when it was about to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutOfMemory {
    /// How it showed.
    pub shortage: Shortage,
    /// The phase's path.
    pub phase: String,
    /// The step's index, if one was open.
    pub step: Option<u64>,
    /// The part of the step.
    pub part: Part,
    /// The name that the program gave the running layer, if the step was detailed.
    pub layer: Option<String>,
    /// The name of the last variable that the pass had come to, if that is known.
    pub variable: Option<String>,
    /// How many tensors the forward pass had made.
    pub tensors: Option<u64>,
    /// The samples and tokens that the step had reported for the pass.
    pub size: [Option<u64>; 2],
    /// On the heap, or in the CUDA pool.
    pub allocated_bytes: Option<u64>,
    /// The same before the first step.
    pub initial_bytes: Option<u64>,
    /// What the layers of each name had added to the graph in this pass, if that was followed.
    pub retained: Vec<(String, u64)>,
}

/// The ways of running out of memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shortage {
    /// The GPU's driver refused an allocation.
    Device,
    /// The program failed in a step with no backward pass, when the GPU was nearly full. The meter
    /// sees the driver's error only if it passes through a marked layer.
    DeviceNearlyFull,
    /// The allocator refused one, which aborts a Rust program.
    Allocation,
    /// The process was near the limit of its machine or its container. The kernel gives no notice
    /// of a kill, so this is noted beforehand.
    NearLimit {
        /// What the process had resident, without the pages of files.
        resident_bytes: u64,
        /// The most that it could have had.
        limit_bytes: u64,
        /// The kernel's count until then.
        kills: Option<KillCount>,
    },
}

/// How many processes Linux has killed for lack of memory since it booted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KillCount {
    /// Identifies the machine and its boot.
    pub boot: String,
    /// `oom_kill` in `/proc/vmstat`, which includes the kills in control groups.
    pub count: u64,
}

impl KillCount {
    /// The count of this machine, if it has one.
    pub fn now() -> Option<Self> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let counters = fs::read_to_string("/proc/vmstat").ok()?;
        let count = counters
            .lines()
            .find_map(|line| line.strip_prefix("oom_kill "))?;
        Some(Self {
            boot: boot.trim().to_owned(),
            count: count.parse().ok()?,
        })
    }
}

impl OutOfMemory {
    /// The file beside a run file in which a process leaves this, if it may not live to record it.
    pub fn file_beside(run_file: &Path) -> PathBuf {
        run_file.with_extension("memory.json")
    }

    /// Reads such a file, if there is a sound one.
    pub fn read(path: &Path) -> Option<Self> {
        serde_json::from_reader(io::BufReader::new(files::open(path).ok()?)).ok()
    }

    /// Replaces such a file at once, so that a kill cannot leave half of it.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let draft = path.with_extension("tmp");
        // The run file, which would make the folder, may be yet to be written.
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        fs::write(&draft, serde_json::to_vec(self)?)?;
        fs::rename(draft, path)
    }
}
