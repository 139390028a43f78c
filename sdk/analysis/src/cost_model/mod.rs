//! The time of candle's kernels on a device.
//!
//! A [`CostModel`] splits a kernel's time into [`Term`]s, such as its memory traffic or its calls of `exp`,
//! at nominal speeds. [`Rates`] has a factor for each term, which is fitted to the measured times of
//! operators. Since the factors belong to the device and not to a model, one model's run predicts another's.
//! On a CPU, [`Heap`] adds the page faults of a whole step.

mod cpu;
mod gpu;
mod heap;
mod rates;

use candle_meter_record::{Backend, Kernel};

pub use self::cpu::Cpu;
pub use self::gpu::{Gpu, LAUNCH_S};
pub(crate) use self::heap::FAULT_FACTORS;
pub use self::heap::{Allocations, Heap, PageFaults};
pub use self::rates::{RateFit, Rates};
use crate::Device;
use crate::least_squares::add_scaled;

/// A part of a kernel's time that has a rate of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    /// Making a tensor, and on a GPU launching a kernel.
    Call,
    /// Moving bytes.
    Traffic,
    /// The extra time of a kernel whose tensors exceed a core's own cache.
    CoreCacheMisses,
    /// That of one whose tensors exceed the shared cache.
    SharedCacheMisses,
    /// Starting each row of a view.
    Rows,
    /// Reading across rows.
    Strides,
    /// Working out each element's place from its index.
    Indices,
    /// Comparisons, selections and conversions.
    Masks,
    /// The calls of `exp` and its like.
    Exp,
    /// Those of `tanh`.
    Tanh,
    /// Those of `erf`.
    Erf,
    /// Those of `powf`.
    Pow,
    /// Random numbers.
    Random,
    /// The work of custom operations.
    Custom,
    /// Converting 16-bit floats in software.
    Halves,
    /// Reductions along rows.
    RowReductions,
    /// Reductions across rows.
    ColumnReductions,
    /// Matrix products.
    Products,
    /// Copying their factors into the order that the kernel reads.
    Packing,
    /// Counting the cores, as candle does for each product unless it has been given their number.
    CoreCounting,
    /// Waking threads for a product.
    ProductThreads,
    /// Joining them after each part of it.
    PanelJoins,
    /// Waking threads for a function of each element.
    MapThreads,
    /// Unfolding a convolution's windows into rows.
    Unfolding,
    /// Transposed convolutions.
    TransposedConvolutions,
    /// Pooling, gathering and scattering.
    Lookups,
}

const TERMS: usize = Term::Lookups as usize + 1;

/// The nominal time of some kernels, and what they allocate.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    seconds: [f64; TERMS],
    /// It is counted only on a CPU.
    pub allocations: Allocations,
}

impl Cost {
    /// Adds `other` so many `times`.
    pub fn add(&mut self, other: &Self, times: f64) {
        add_scaled(&mut self.seconds, &other.seconds, times);
        self.allocations.add(other.allocations, times);
    }
}

impl std::ops::Index<Term> for Cost {
    type Output = f64;

    fn index(&self, term: Term) -> &f64 {
        &self.seconds[term as usize]
    }
}

impl std::ops::IndexMut<Term> for Cost {
    fn index_mut(&mut self, term: Term) -> &mut f64 {
        &mut self.seconds[term as usize]
    }
}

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

    /// The cost of one kernel.
    pub fn cost(&self, kernel: &Kernel) -> Cost {
        match self {
            Self::Cpu(cpu) => cpu.cost(kernel),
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
