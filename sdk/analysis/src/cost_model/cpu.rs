//! The cost of the kernels in candle's `cpu_backend`. The nominal speeds are those of one core of an
//! AMD EPYC, in a build for any x86-64. Those of convolutions are midway between two generations of it, whose
//! ratios to the other speeds differ by nearly a factor of two.

use candle_meter_record::{
    Function, Host, Kernel, KernelKind, Layout, MIN_PARALLEL_ELEMENTS, MIN_PARALLEL_PRODUCT,
    RAYON_THREADS, Reduction, Run, Stride,
};
use serde::{Deserialize, Serialize};

use super::cost::{Allocations, Cost, MAPPED_BYTES, Term};
use super::halves::conversion_seconds;
use crate::Dtype;

const NS: f64 = 1e-9;
const CALL: f64 = 450.0 * NS;
const BYTE: f64 = 0.018 * NS;
const BYTE_BEYOND_CORE_CACHE: f64 = 0.012 * NS;
const BYTE_BEYOND_SHARED_CACHE: f64 = 0.025 * NS;
const ROW: f64 = 13.0 * NS;
const STRIDED_ELEMENT: f64 = 1.0 * NS;
const INDEXED_ELEMENT: f64 = 2.0 * NS;
const MASK_ELEMENT: f64 = 0.75 * NS;
const SUMMED_ELEMENT: f64 = 0.1 * NS;
const COMPARED_ELEMENT: f64 = 0.3 * NS;
/// A sum across rows divides twice for each element and reduced dimension.
const TWO_DIVISIONS: f64 = 3.8 * NS;
const FLOP: f64 = 0.0105 * NS;
const PACKED_BYTE: f64 = 0.035 * NS;
const WAKING_FOR_A_PRODUCT: f64 = 30_000.0 * NS;
const JOINING_A_PANEL: f64 = 20_000.0 * NS;
const WAKING_FOR_A_MAP: f64 = 10_000.0 * NS;
const COUNTING_CORES: f64 = 30_000.0 * NS;
const UNFOLDED_ELEMENT: f64 = 3.5 * NS;
const DOT_PRODUCT: f64 = 9.0 * NS;
const VECTORISED_TERM: f64 = 0.07 * NS;
const SCALAR_TERM: f64 = 0.34 * NS;
const LOOKUP: f64 = 1.5 * NS;

/// The cores share the memory, so traffic gains less from threads than arithmetic does. The speed-up is
/// the threads to this power.
const TRAFFIC_SCALING: f64 = 0.3;
const ARITHMETIC_SCALING: f64 = 0.9;
const PRODUCT_SCALING: f64 = 0.6;
/// The elements in one thread's part of a function, and the pixels in one of a convolution.
const CHUNK_ELEMENTS: f64 = 16_384.0;
const TILE_PIXELS: f64 = 512.0;
/// A dot product takes so many terms at a time with AVX2, and the rest one by one.
const DOT_STEP: f64 = 32.0;
/// `gemm` works on blocks of about so many rows and columns.
const BLOCK: f64 = 8.0;
/// Its threads join after each panel of so many terms.
const PANEL_DEPTH: f64 = 256.0;

/// What the allocator does with freed tensors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Allocator {
    pub(super) trims: bool,
    pub(super) maps: bool,
}

impl Allocator {
    fn of(host: &Host, is_glibc: bool) -> Self {
        let variable = |name: &str| host.variables.get(name).copied();
        Self {
            trims: is_glibc
                && variable("MALLOC_TRIM_THRESHOLD_")
                    .is_none_or(|bytes| bytes as f64 <= MAPPED_BYTES),
            maps: is_glibc && variable("MALLOC_MMAP_MAX_") != Some(0),
        }
    }
}

/// What the time of candle's kernels depends on in a process on a CPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cpu {
    pub(super) threads: usize,
    /// The size of a core's own largest cache, and that of the shared one.
    cache_bytes: [f64; 2],
    /// The seconds that each product spends on counting the cores.
    core_counting_s: f64,
    pub(super) allocator: Allocator,
}

impl Default for Cpu {
    fn default() -> Self {
        Self {
            threads: 1,
            cache_bytes: [1 << 20, 32 << 20].map(f64::from),
            core_counting_s: 0.0,
            allocator: Allocator::default(),
        }
    }
}

impl Cpu {
    /// A process on this `host`, with the system's allocator and candle's own products.
    pub fn of_host(host: &Host) -> Self {
        let counts_cores = host.os == "linux" && !host.variables.contains_key(RAYON_THREADS);
        Self {
            threads: host
                .threads
                .min(host.usable_threads().unwrap_or(usize::MAX))
                .max(1),
            cache_bytes: match host.cache_bytes[..] {
                [.., own, shared] => [own as f64, shared as f64],
                _ => Self::default().cache_bytes,
            },
            core_counting_s: f64::from(counts_cores) * COUNTING_CORES,
            allocator: Allocator::of(host, host.os == "linux"),
        }
    }

    pub(crate) fn of_run(run: &Run) -> Self {
        let mut cpu = Self::of_host(&run.host);
        let is_library = |feature: &String| matches!(&**feature, "mkl" | "accelerate");
        cpu.core_counting_s *= f64::from(!run.build.candle_features.iter().any(is_library));
        cpu.allocator = Allocator::of(&run.host, run.build.allocator.as_deref() == Some("glibc"));
        cpu
    }

    /// Takes the measured time of counting the cores, if the products do that.
    pub(crate) fn set_core_counting(&mut self, seconds: f64) {
        if self.core_counting_s > 0.0 && seconds > 0.0 {
            self.core_counting_s = seconds;
        }
    }

    pub(super) fn cost(&self, kernel: &Kernel, dtype: Dtype) -> Cost {
        let mut cost = Cost {
            allocations: Allocations::of(kernel.written_bytes),
            ..Cost::default()
        };
        let elements = kernel.elements;
        cost[Term::Call] = CALL;
        let mut threads = 1.0;
        match kernel.kind {
            KernelKind::View | KernelKind::Fill => {}
            KernelKind::Map(function, layout) => {
                threads = self.add_map(kernel, function, layout, &mut cost)
            }
            KernelKind::Join { width, .. } => cost[Term::Rows] = elements / width.max(1.0) * ROW,
            KernelKind::Reduce(reduction) => add_reduction(elements, reduction, &mut cost),
            KernelKind::Matmul(sizes) => {
                self.add_products(sizes, kernel.element_bytes, &mut cost);
                cost[Term::CoreCounting] = self.core_counting_s;
            }
            // Each tile of each image is a task, which unfolds its windows and multiplies them.
            KernelKind::Convolution([images, positions, inputs, channels]) => {
                let tiles = (positions / TILE_PIXELS).ceil().max(1.0);
                let (tasks, rows) = (images * tiles, positions / tiles);
                let speed_up = self.threads_for(tasks).powf(ARITHMETIC_SCALING);
                self.add_products(
                    [tasks, rows, inputs, channels],
                    kernel.element_bytes,
                    &mut cost,
                );
                // One thread reorders the weights first.
                let unfolded = images * positions * (inputs + channels) / speed_up;
                // The tasks count the cores too, but not in the training thread's system time.
                cost[Term::Unfolding] = (unfolded + inputs * channels) * UNFOLDED_ELEMENT
                    + tasks * self.core_counting_s / speed_up;
            }
            // Each channel of the result is a task, with a short dot product for each tap and position.
            KernelKind::TransposedConvolution([taps, positions, inputs, channels]) => {
                let speed_up = self.threads_for(channels).powf(ARITHMETIC_SCALING);
                let each = DOT_PRODUCT + inputs * VECTORISED_TERM + inputs % DOT_STEP * SCALAR_TERM;
                cost[Term::TransposedConvolutions] = taps * positions * channels * each / speed_up;
                cost[Term::Strides] = positions * inputs * STRIDED_ELEMENT;
                // Each tap goes to the pool of threads, even if that has only one.
                cost[Term::MapThreads] = taps * WAKING_FOR_A_MAP;
            }
            KernelKind::Window(taps) => {
                cost[Term::Lookups] = elements * (1.0 + taps) / 2.0 * LOOKUP
            }
            KernelKind::Gather(run) => cost[Term::Lookups] = elements / run.max(1.0) * 2.0 * LOOKUP,
            KernelKind::IndexAdd { slices, width } => {
                cost[Term::Lookups] = slices * (2.0 + width / 8.0) * LOOKUP
            }
        }

        if kernel.element_bytes == 2.0 {
            let threads = match kernel.kind {
                KernelKind::TransposedConvolution([.., channels]) => self.threads_for(channels),
                _ => threads,
            };
            cost[Term::Halves] =
                conversion_seconds(kernel, dtype) / threads.powf(ARITHMETIC_SCALING);
        }

        let bytes = kernel.read_bytes + kernel.written_bytes;
        let per_thread = bytes / threads.powf(TRAFFIC_SCALING);
        // Tensors that take half of a cache already push out what the next kernel needs.
        let [core, shared] = self
            .cache_bytes
            .map(|cache| bytes / (bytes + cache / 2.0).max(1.0));
        cost[Term::Traffic] = per_thread * BYTE;
        cost[Term::CoreCacheMisses] = per_thread * core * BYTE_BEYOND_CORE_CACHE;
        cost[Term::SharedCacheMisses] = per_thread * shared * BYTE_BEYOND_SHARED_CACHE;
        cost
    }

    fn threads_for(&self, tasks: f64) -> f64 {
        tasks.clamp(1.0, self.threads.max(1) as f64)
    }

    /// Returns the threads that it uses.
    fn add_map(&self, kernel: &Kernel, function: Function, layout: Layout, cost: &mut Cost) -> f64 {
        use Function::*;
        let may_divide = match function {
            Binary => true,
            Sign | Unary | Exp | Tanh | Erf => layout.rank == 0,
            Copy | Affine | Mask | Pow | Random | Custom => false,
        };
        let is_divided = may_divide && kernel.elements >= MIN_PARALLEL_ELEMENTS as f64;
        let threads = if is_divided {
            self.threads_for(kernel.elements / CHUNK_ELEMENTS)
        } else {
            1.0
        };
        cost[Term::MapThreads] = f64::from(threads > 1.0) * WAKING_FOR_A_MAP;

        let elements = kernel.elements / threads.powf(ARITHMETIC_SCALING);
        let (term, each) = match function {
            Copy | Sign | Unary | Binary | Affine => (Term::Masks, 0.0),
            Mask => (Term::Masks, MASK_ELEMENT),
            Exp => (Term::Exp, 2.5 * NS),
            Tanh => (Term::Tanh, 17.0 * NS),
            Erf => (Term::Erf, 5.5 * NS),
            Pow => (Term::Pow, 9.5 * NS),
            Random => (Term::Random, 4.0 * NS),
            Custom => (Term::Custom, 2.0 * NS),
        };
        cost[term] = elements * each;
        // A kernel of two operands loops over rows. One of a single operand needs contiguous blocks.
        match (layout.stride, matches!(function, Binary | Mask)) {
            _ if layout.rank == 0 => {}
            (Stride::One, _) | (Stride::Zero, true) => {
                cost[Term::Rows] = elements / layout.width.max(1.0) * ROW
            }
            (Stride::Far, true) => cost[Term::Strides] = elements * STRIDED_ELEMENT,
            (Stride::Zero | Stride::Far, false) => cost[Term::Indices] = elements * INDEXED_ELEMENT,
        }
        threads
    }

    /// candle multiplies a batch's matrices one after another.
    fn add_products(&self, [b, m, k, n]: [f64; 4], element_bytes: f64, cost: &mut Cost) {
        let threads = self.threads_for((m * k * n / MIN_PARALLEL_PRODUCT as f64).floor() * 2.0);
        let [rows, columns] = [m, n].map(|size| (size / BLOCK).ceil() * BLOCK);
        // A vector holds half as many 64-bit floats, and 16-bit ones are computed in 32 bits.
        let flops = 2.0 * b * rows * k * columns * (element_bytes / 4.0).max(1.0);
        cost[Term::Products] = flops * FLOP / threads.powf(PRODUCT_SCALING);
        cost[Term::Packing] = b * (CALL + (m * k + k * n + m * n) * element_bytes * PACKED_BYTE);
        if threads > 1.0 {
            cost[Term::ProductThreads] = WAKING_FOR_A_PRODUCT;
            cost[Term::PanelJoins] = b * (k / PANEL_DEPTH).ceil() * JOINING_A_PANEL;
        }
    }
}

fn add_reduction(elements: f64, reduction: Reduction, cost: &mut Cost) {
    match (reduction.is_contiguous, reduction.is_sum) {
        (true, true) => cost[Term::RowReductions] = elements * SUMMED_ELEMENT,
        (true, false) => cost[Term::RowReductions] = elements * COMPARED_ELEMENT,
        (false, true) => {
            cost[Term::ColumnReductions] = elements * reduction.dims as f64 * TWO_DIVISIONS
        }
        (false, false) => cost[Term::Strides] = elements * STRIDED_ELEMENT,
    }
}
