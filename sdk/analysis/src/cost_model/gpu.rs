//! The cost of candle's CUDA kernels, from their launch shapes in `cuda_backend/mod.rs` and their loops in
//! candle-kernels 0.11. Unlike PyTorch's, several of them leave most of a GPU idle.
//!
//! The cycles are those of one multiprocessor. They and the launch times were measured on an H100.

use candle_meter_record::{Function, Kernel, KernelKind, Layout, Reduction, Stride};

use super::cost::{Cost, Term};
use crate::{Device, Dtype};

/// The host's time for a launch, with allocating and freeing its result.
const LAUNCH_S: f64 = 7e-6;
/// The GPU's own time between two kernels that are both in the queue.
const START_S: f64 = 2e-6;
/// The share of the peak rates that a simple kernel and a large product reach.
const EFFICIENCY: f64 = 0.88;
/// A load that misses the caches.
const LOAD_CYCLES: f64 = 450.0;
/// A GPU has no integer divider, and each dimension of a view takes a quotient and a remainder. A kernel also
/// tests the strides of any other operand, which takes about as long.
const DIMENSION_CYCLES: f64 = 0.48;
/// What an element costs more if its neighbours in a warp are far from it.
const FAR_CYCLES: f64 = 0.3;
const GATHER_CYCLES: f64 = 2.2;
/// Of each thread of a reduction, and of each further element that it takes.
const REDUCTION_CYCLES: f64 = 2.0;
/// Of a further element of a contiguous sum, which loads four at once.
const VECTOR_CYCLES: f64 = 0.25;
/// The least that a block takes.
const BLOCK_CYCLES: f64 = 160.0;
const UNFOLDING_CYCLES: f64 = 3.0;
/// Of each tap for each result of a transposed convolution, and of each multiply-add.
const TAP_CYCLES: f64 = 1.15;
const MULTIPLY_ADD_CYCLES: f64 = 0.1;
const THREADS_PER_SM: f64 = 2048.0;
const MAX_BLOCK: f64 = 1024.0;
/// A sum of up to so many elements is one thread's.
const SHORT_SUM: f64 = 32.0;

impl Cost {
    /// That of launching so many kernels that do nothing.
    pub(crate) fn of_launches(count: f64) -> Self {
        let mut cost = Self::default();
        (cost.launches_s, cost[Term::Call]) = (count * LAUNCH_S, count * START_S);
        cost
    }
}

/// A GPU's speeds.
#[derive(Clone, Debug)]
pub struct Gpu {
    sms: f64,
    cycles_per_s: f64,
    bytes_per_s: f64,
    /// The sustained rate of products of 2, 4 and 8 bytes.
    flops_per_s: [f64; 3],
}

impl Gpu {
    pub(super) fn new(device: &Device) -> Self {
        let sustained = |dtype| EFFICIENCY * 1e12 * device.tflops(dtype) / device.throttling();
        Self {
            sms: device.sms,
            cycles_per_s: 1e12 * device.tflops(Dtype::F32) / (2.0 * device.sms * device.lanes()),
            bytes_per_s: EFFICIENCY * 1e9 * device.usable_gbs(),
            flops_per_s: [Dtype::F16, Dtype::F32, Dtype::F64].map(sustained),
        }
    }

    /// A kernel's parts overlap. So each other term is what it takes beyond the kernel's traffic.
    pub(super) fn cost(&self, kernel: &Kernel) -> Cost {
        let (mut cost, elements) = (Cost::default(), kernel.elements);
        let traffic_s = (kernel.read_bytes + kernel.written_bytes) / self.bytes_per_s;
        let each_s = |cycles: f64| self.seconds(elements * cycles);
        // A kernel that takes dimensions and strides needs a copy of them to the GPU first.
        let (launches, term, seconds) = match kernel.kind {
            KernelKind::View => return cost,
            // These are the driver's own, and have no thread for each element.
            KernelKind::Fill | KernelKind::Map(Function::Copy, Layout { rank: 0, .. }) => {
                (1.0, Term::Elements, 0.0)
            }
            KernelKind::Map(function, Layout { rank: 0, .. }) => {
                (1.0, Term::Elements, each_s(thread_cycles(function)))
            }
            KernelKind::Map(function, Layout { rank, stride, .. }) => {
                let operands = if function == Function::Binary { 2 } else { 1 };
                let cycles = thread_cycles(function) + view_cycles(operands * rank, stride);
                (2.0, Term::Indices, each_s(cycles))
            }
            KernelKind::Join { parts, .. } => {
                (parts, Term::Indices, each_s(thread_cycles(Function::Copy)))
            }
            KernelKind::Reduce(reduction) => {
                let term = match reduction.is_contiguous {
                    true => Term::RowReductions,
                    false => Term::ColumnReductions,
                };
                (2.0, term, self.reduction_s(elements, reduction))
            }
            // cuBLAS takes the host as long as two launches, to choose its kernel.
            KernelKind::Matmul(sizes) => {
                (cost.launches_s, cost[Term::Call]) = (2.0 * LAUNCH_S, START_S);
                cost[Term::Products] = self.product_s(sizes, kernel.element_bytes).max(traffic_s);
                return cost;
            }
            // Without cuDNN: the windows are unfolded, multiplied, and then transposed.
            KernelKind::Convolution(sizes @ [b, m, k, _]) => {
                cost[Term::Products] = self.product_s(sizes, kernel.element_bytes);
                let moving_s = 2.0 * b * m * k * kernel.element_bytes / self.bytes_per_s;
                let unfolding_s = self.seconds(b * m * k * UNFOLDING_CYCLES).max(moving_s);
                let transposing_s =
                    each_s(thread_cycles(Function::Copy) + view_cycles(4, Stride::Far));
                (
                    6.0,
                    Term::Unfolding,
                    traffic_s + unfolding_s + transposing_s,
                )
            }
            // A thread for each result loads both factors of every product, and uses no tensor cores.
            KernelKind::TransposedConvolution(sizes @ [taps, ..]) => {
                let products_s = self.seconds(sizes.iter().product::<f64>() * MULTIPLY_ADD_CYCLES);
                (
                    2.0,
                    Term::TransposedConvolutions,
                    each_s(taps * TAP_CYCLES) + products_s,
                )
            }
            KernelKind::Window(_) | KernelKind::Gather(_) => {
                (2.0, Term::Indices, each_s(GATHER_CYCLES))
            }
            // After a copy, a thread for each column goes through the slices, and waits for the loads of each.
            // Narrow slices often find theirs in the cache.
            KernelKind::IndexAdd { slices, width } => {
                let waves = (width / (self.sms * THREADS_PER_SM)).ceil();
                let loads = 1.4 + 0.8 * (width / MAX_BLOCK).min(1.0);
                let waiting_s = waves * slices * loads * LOAD_CYCLES / self.cycles_per_s;
                (2.0, Term::Lookups, traffic_s + waiting_s)
            }
        };
        cost.add(&Cost::of_launches(launches), 1.0);
        cost[Term::Traffic] = traffic_s;
        cost[term] = (seconds - traffic_s).max(0.0);
        cost
    }

    /// The time of so many cycles, when all multiprocessors share them.
    fn seconds(&self, cycles: f64) -> f64 {
        cycles / (self.sms * self.cycles_per_s)
    }

    fn product_s(&self, sizes: [f64; 4], element_bytes: f64) -> f64 {
        let [half, single, double] = self.flops_per_s;
        let rate = match element_bytes {
            ..4.0 => half,
            8.0.. => double,
            _ => single,
        };
        2.0 * sizes.iter().product::<f64>() / rate
    }

    /// A block makes each result. So a sum of everything runs on one multiprocessor.
    fn reduction_s(&self, elements: f64, reduction: Reduction) -> f64 {
        let Reduction {
            length,
            rank,
            is_sum,
            is_contiguous,
            ..
        } = reduction;
        let results = elements / length.max(1.0);
        if is_sum && length <= SHORT_SUM {
            let waves = (results / (self.sms * THREADS_PER_SM)).ceil();
            let waiting_s = waves * length * LOAD_CYCLES / self.cycles_per_s;
            let cycles = f64::from(!is_contiguous) * view_cycles(rank, Stride::One);
            return waiting_s.max(self.seconds(elements * cycles));
        }
        let threads = length.clamp(1.0, MAX_BLOCK).log2().ceil().exp2();
        let further_cycles = if is_sum && is_contiguous {
            VECTOR_CYCLES
        } else {
            REDUCTION_CYCLES
        };
        let block_cycles = (threads * REDUCTION_CYCLES
            + (length - threads).max(0.0) * further_cycles)
            .max(BLOCK_CYCLES);
        self.seconds(results.max(self.sms) * block_cycles)
    }
}

/// candle starts a thread for each element, even where one thread loads several. On a GPU with fast memory that
/// takes longer than the traffic, so 16-bit floats gain little.
fn thread_cycles(function: Function) -> f64 {
    match function {
        Function::Binary => 1.65,
        Function::Erf | Function::Pow => 1.3,
        _ => 1.0,
    }
}

fn view_cycles(rank: usize, stride: Stride) -> f64 {
    rank as f64 * DIMENSION_CYCLES + f64::from(stride == Stride::Far) * FAR_CYCLES
}
