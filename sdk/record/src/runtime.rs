//! What a run has shown of the causes of its speed that are outside its graph: the kernel's work, the
//! threads, and the settings.

use std::ops::{AddAssign, Sub};

use serde::{Deserialize, Serialize};

use crate::Nanos;

/// candle's CPU backend gives a function of each element to its threads from this many elements on.
pub const MIN_PARALLEL_ELEMENTS: usize = 1 << 16;
/// `gemm` does so with a product of this many multiply-adds.
pub const MIN_PARALLEL_PRODUCT: usize = 48 * 48 * 256;

/// The totals of a run so far. Each such record replaces the one before.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Runtime {
    /// The training steps after the warm-up.
    pub training: ThreadTotals,
    /// The steps and the layer calls that built a graph which no backward pass used.
    pub evaluation: ThreadTotals,
    /// The largest such graph.
    pub evaluation_graph_bytes: u64,
    /// The process's CPU time divided by the time that has passed.
    pub busy_cpus: Option<f64>,
    /// Whether a thread other than the process's first has trained. glibc gives it a heap of its own.
    pub is_off_main_thread: bool,
    /// Whether candle may use TF32 for products in f32.
    pub allows_tf32: bool,
    /// Whether a metered optimizer is candle-nn's `AdamW`.
    pub has_adamw: bool,
    /// The variables that get a gradient and never change, as a graph's id and a node's index.
    pub frozen: Vec<(u32, u32)>,
    /// What some operations take on this processor.
    pub costs: CpuCosts,
}

/// Some steps, and the kernel's work for the threads that ran them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ThreadTotals {
    /// How many steps.
    pub steps: u64,
    /// Their time on the host.
    pub duration_ns: Nanos,
    /// Known only on Linux.
    pub usage: Option<ThreadUsage>,
}

/// The kernel's work for one thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ThreadUsage {
    /// Those that needed no I/O, as when new memory is first written.
    pub page_faults: u64,
    /// Its CPU time in the kernel.
    pub system_ns: Nanos,
}

/// The times of a few operations on the run's processor, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CpuCosts {
    /// One `exp` in f32.
    pub exp_ns: f64,
    /// Counting the cores, as candle does for every product unless it has been given their number.
    pub count_cores_ns: f64,
    /// Measured when a run with several threads has ended.
    pub parallel: Option<ParallelCosts>,
}

/// What candle's threads cost, from the sizes around the thresholds at which it uses them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ParallelCosts {
    /// What they add to a function of each element.
    pub elementwise_ns: f64,
    /// The rate of a product on one thread.
    pub serial_flops_per_s: f64,
}

impl ThreadTotals {
    /// Adds a step.
    pub fn add(&mut self, duration: Nanos, usage: Option<ThreadUsage>) {
        self.steps += 1;
        self.duration_ns += duration;
        if let Some(usage) = usage {
            *self.usage.get_or_insert_default() += usage;
        }
    }
}

impl AddAssign for ThreadUsage {
    fn add_assign(&mut self, other: Self) {
        self.page_faults = self.page_faults.saturating_add(other.page_faults);
        self.system_ns += other.system_ns;
    }
}

impl Sub for ThreadUsage {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            page_faults: self.page_faults.saturating_sub(earlier.page_faults),
            system_ns: self.system_ns - earlier.system_ns,
        }
    }
}
