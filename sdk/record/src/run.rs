//! The header of a run: what ran, on which machine and with which settings.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Grid, Host, Tariff, Window};

/// The run file's major version. New fields and new records do not raise it.
pub const FORMAT_VERSION: u32 = 1;

/// What ran, and on what: the first line of a run file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// The [`FORMAT_VERSION`] of the program that wrote the file.
    pub format_version: u32,
    /// The name that the user gave.
    pub name: String,
    /// A random UUID, of this process alone.
    pub id: String,
    /// The name of the run's folder, which all its ranks share.
    #[serde(default)]
    pub label: String,
    /// This process's place in the run.
    #[serde(default)]
    pub job: Job,
    /// The project that its emissions are filed under, if that is not its name.
    pub project: Option<String>,
    /// When the meter started. Every `start_ns` counts from here, on a monotonic clock.
    pub started: Timestamp,
    /// `cpu`, `cuda:N` or `metal:N`.
    pub device: String,
    /// The GPU's product name.
    pub device_name: Option<String>,
    /// What the CUDA driver says of that GPU, or of the MIG slice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device_specs: Option<GpuSpecs>,
    /// Whose clock the durations are on.
    pub clock: Clock,
    /// The number of the first training step, above 0 in a resumed run.
    pub first_step: u64,
    /// The planned length of the run, counting the steps before a resume.
    pub total_steps: Option<u64>,
    /// The user's labels.
    pub tags: BTreeMap<String, String>,
    /// Its electricity grid, unless energy metering was turned off.
    pub grid: Option<Grid>,
    /// Its prices, if the user gave a machine or a price.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tariff: Option<Tariff>,
    /// Whether the writer locks the file while it lives, so that a reader can tell when it has died.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub locks_file: bool,
    /// The machine.
    pub host: Host,
    /// The program.
    pub build: Build,
}

/// A CUDA device's attributes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuSpecs {
    /// Its compute capability, major and minor.
    pub capability: [u32; 2],
    /// Its multiprocessors.
    pub sms: u32,
    /// Their clock.
    pub clock_khz: u32,
    /// The memory's peak clock. Data moves on both of its edges.
    pub memory_clock_khz: u32,
    /// The width of the memory's bus.
    pub bus_bits: u32,
    /// The size of the L2 cache.
    pub l2_bytes: u32,
    /// The memory that programs can have.
    pub memory_bytes: u64,
}

impl Run {
    /// The cost of its machine for `seconds`, plus that of `joules` of electricity.
    pub fn usd(&self, seconds: f64, joules: Option<f64>) -> Option<f64> {
        let pue = self.grid.as_ref().map_or(1.0, |grid| grid.pue);
        let billed_j = joules.map(|joules| joules * pue);
        self.tariff.as_ref()?.usd(seconds, billed_j)
    }

    /// The label that identifies the run in an export.
    pub fn label(&self) -> &str {
        if self.label.is_empty() {
            &self.id
        } else {
            &self.label
        }
    }

    /// How many whole tenths of this process's planned steps are complete after `steps_done`.
    pub fn tenths_done(&self, steps_done: u64) -> Option<u64> {
        let [done, planned] =
            [steps_done, self.total_steps?].map(|steps| steps.saturating_sub(self.first_step));
        done.saturating_mul(10).checked_div(planned)
    }

    /// The user's figure in g per kWh for the middle of `window`, if their file covers it.
    pub fn hourly_intensity(&self, window: &Window) -> Option<f64> {
        let hourly = self.grid.as_ref()?.intensity.hourly.as_ref()?;
        let middle = window.start_ns.0.saturating_add(window.duration().0 / 2);
        let time = self.started.checked_add(Duration::from_nanos(middle));
        hourly.at(time.ok()?)
    }
}

/// The processes that train together, and which of them this is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    /// What the launcher or the user calls it.
    pub id: Option<String>,
    /// `slurm`, `open-mpi` or `torchrun`.
    pub launcher: Option<String>,
    /// This process's number, from 0.
    pub rank: u32,
    /// How many processes there are.
    pub ranks: u32,
    /// This process's number on its machine.
    pub local_rank: Option<u32>,
}

impl Default for Job {
    fn default() -> Self {
        Self {
            id: None,
            launcher: None,
            rank: 0,
            ranks: 1,
            local_rank: None,
        }
    }
}

/// A job that has been read from its run files. With this, a crate in a user's build can accept one
/// without depending on the code that reads them.
pub trait StoredJob {
    /// The header of the lowest rank.
    fn first_header(&self) -> &Run;

    /// The [`Run::id`] of every other rank.
    fn other_run_ids(&self) -> Vec<String>;
}

/// The clock that a run's durations were read from.
///
/// ```
/// # use candle_meter_record::Clock;
/// fn shows_when_work_ran(device: &str, clock: Clock) -> bool {
///     device == "cpu" || clock == Clock::Device
/// }
/// assert!(!shows_when_work_ran("cuda:0", Clock::Host));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Clock {
    /// The training thread's. On a GPU it shows when work was queued, not when it ran.
    #[default]
    Host,
    /// The GPU's, through events on candle's stream.
    Device,
}

/// How the program was compiled.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Build {
    /// The version of `candle-meter`.
    pub meter: String,
    /// Whether debug assertions were on, as they are without `--release`.
    pub debug: bool,
    /// What candle was compiled with: `avx`, `neon`, `mkl`, `accelerate`, `cuda`, `metal`.
    pub candle_features: Vec<String>,
    /// On x86-64, whether the compiler could use AVX2, as with `-C target-cpu=native`. candle's own `avx`
    /// says only that the processor has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub targets_avx2: Option<bool>,
    /// The allocator behind tensors on the CPU, where the meter can tell: `glibc` or `custom`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allocator: Option<String>,
}
