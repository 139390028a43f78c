//! The time of candle's kernels on a device.
//!
//! A [`CostModel`] splits a kernel's time into [`Term`]s, such as its memory traffic or its calls of `exp`,
//! at nominal speeds. [`Rates`] has a factor for each term, which is fitted to the measured times of
//! operators. Since the factors belong to the device and not to a model, one model's run predicts another's.
//! On a CPU, [`Heap`] adds the page faults of a whole step. On a GPU, [`Overlap`] combines the kernels with their launches.

mod cost;
mod cpu;
mod gpu;
mod halves;
mod heap;
mod overlap;
mod rates;

use candle_meter_record::{Backend, Kernel};

pub use self::cost::{Allocations, Cost, Term};
pub use self::cpu::Cpu;
pub use self::gpu::Gpu;
pub(crate) use self::heap::FAULT_FACTORS;
pub use self::heap::{Heap, PageFaults};
pub use self::overlap::{Overlap, outlasts_launches};
pub use self::rates::{RateFit, Rates};
use crate::{Device, Dtype};

/// The nominal speeds of a device.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the types say it")]
pub enum CostModel {
    Cpu(Cpu),
    Gpu(Gpu),
}

impl CostModel {
    /// `cpu` describes the process, if `device` is the CPU.
    pub fn new(device: &Device, cpu: Option<&Cpu>) -> Self {
        match device.is_cpu() {
            true => Self::Cpu(cpu.cloned().unwrap_or_default()),
            false => Self::Gpu(Gpu::new(device)),
        }
    }

    /// The cost of one kernel, in a step whose activations are in `dtype`.
    pub fn cost(&self, kernel: &Kernel, dtype: Dtype) -> Cost {
        match self {
            Self::Cpu(cpu) => cpu.cost(kernel, dtype),
            Self::Gpu(gpu) => gpu.cost(kernel),
        }
    }

    /// Whose kernels these are.
    pub fn backend(&self) -> Backend {
        match self {
            Self::Cpu(cpu) => Backend::Cpu(cpu.threads),
            Self::Gpu(_) => Backend::Gpu,
        }
    }
}

#[cfg(test)]
mod tests;
