//! The cost of candle's CUDA kernels, from their launch shapes in `cuda_backend/mod.rs` and their loops in
//! candle-kernels 0.11. Unlike PyTorch's, several of them leave most of a GPU idle.

use candle_meter_record::{Kernel, KernelKind, Layout, Reduction, Stride};

use super::cost::{Cost, Term};
use crate::{Device, Dtype};

/// The cost of a launch inside a step, where the host queues kernels ahead of the GPU.
pub const LAUNCH_S: f64 = 5e-6;
/// The share of the peak rates that a simple kernel and a large product reach.
const EFFICIENCY: f64 = 0.88;
/// A load that misses the caches takes about 400 cycles (Jia et al. 2018, on Volta).
const LOAD_CYCLES: f64 = 400.0;
/// A round of a reduction's tree is a barrier, and two accesses to shared memory.
const ROUND_CYCLES: f64 = 60.0;
/// A GPU has no integer divider, so a quotient and its remainder take about so many instructions.
const DIVISION_INSTRUCTIONS: f64 = 25.0;
const INTEGER_LANES: f64 = 64.0;
/// A multiprocessor issues the loads of one warp in each cycle, if they are next to each other.
const WARP: f64 = 32.0;
const THREADS_PER_SM: f64 = 2048.0;
const BLOCKS_PER_SM: f64 = 32.0;
const MAX_BLOCK: f64 = 1024.0;
/// A sum of up to so many elements is one thread's.
const SHORT_SUM: f64 = 32.0;
/// The divisions that give an element's place in a convolution's unfolded windows.
const UNFOLDING_DIVISIONS: f64 = 3.0;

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
        // A kernel that takes dimensions and strides needs a copy of them to the GPU first.
        let (launches, term, seconds) = match kernel.kind {
            KernelKind::View => return cost,
            KernelKind::Fill | KernelKind::Map(_, Layout { rank: 0, .. }) => {
                (1.0, Term::Indices, 0.0)
            }
            KernelKind::Map(_, Layout { rank, stride, .. }) => (
                2.0,
                Term::Indices,
                self.strided_s(elements, rank, stride == Stride::Far, self.sms),
            ),
            KernelKind::Join { parts, .. } => {
                (parts, Term::Indices, self.divisions_s(elements, self.sms))
            }
            KernelKind::Reduce(reduction) => {
                let term = if reduction.is_contiguous {
                    Term::RowReductions
                } else {
                    Term::ColumnReductions
                };
                (2.0, term, self.reduction_s(elements, reduction))
            }
            KernelKind::Matmul(sizes) => {
                cost[Term::Call] = LAUNCH_S;
                cost[Term::Products] = self.product_s(sizes, kernel.element_bytes).max(traffic_s);
                return cost;
            }
            // Without cuDNN: the windows are unfolded, multiplied, and then transposed.
            KernelKind::Convolution(sizes @ [b, m, k, _]) => {
                cost[Term::Products] = self.product_s(sizes, kernel.element_bytes);
                let moving_s = 2.0 * b * m * k * kernel.element_bytes / self.bytes_per_s;
                let dividing_s = self.divisions_s(b * m * k * UNFOLDING_DIVISIONS, self.sms);
                let transposing_s = self.strided_s(elements, 4, true, self.sms);
                (
                    5.0,
                    Term::Unfolding,
                    traffic_s + moving_s.max(dividing_s) + transposing_s,
                )
            }
            // A thread for each result loads both factors of every product, and uses no tensor cores.
            KernelKind::TransposedConvolution(sizes) => {
                let loads = 2.0 * sizes.iter().product::<f64>();
                (
                    2.0,
                    Term::TransposedConvolutions,
                    loads / (WARP * self.sms * self.cycles_per_s),
                )
            }
            KernelKind::Window(_) | KernelKind::Gather(_) => (
                2.0,
                Term::Indices,
                self.strided_s(elements, 3, false, self.sms),
            ),
            // After a copy, a thread for each column goes through the slices, and waits for each load.
            KernelKind::IndexAdd { slices, width } => {
                let waves = (width / (self.sms * THREADS_PER_SM)).ceil();
                (
                    2.0,
                    Term::Lookups,
                    traffic_s + waves * slices * LOAD_CYCLES / self.cycles_per_s,
                )
            }
        };
        cost[Term::Call] = launches * LAUNCH_S;
        cost[Term::Traffic] = traffic_s;
        cost[term] = (seconds - traffic_s).max(0.0);
        cost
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

    fn divisions_s(&self, divisions: f64, sms: f64) -> f64 {
        divisions * DIVISION_INSTRUCTIONS / (INTEGER_LANES * sms * self.cycles_per_s)
    }

    /// Each thread divides once for each dimension. If a warp's elements are far apart, each is a load of
    /// its own, and there is no tile in shared memory to prevent that.
    fn strided_s(&self, elements: f64, rank: usize, is_far: bool, sms: f64) -> f64 {
        let loading_s = f64::from(is_far) * elements / (sms * self.cycles_per_s);
        self.divisions_s(elements * rank as f64, sms).max(loading_s)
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
            return waiting_s.max(self.strided_s(elements, rank, false, self.sms));
        }
        let threads = length.clamp(1.0, MAX_BLOCK).log2().ceil().exp2();
        let waves = (results / (self.sms * (THREADS_PER_SM / threads).min(BLOCKS_PER_SM))).ceil();
        let block_cycles = (length / threads).ceil() * LOAD_CYCLES + threads.log2() * ROUND_CYCLES;
        let issuing_s = self.strided_s(
            elements,
            rank,
            !is_contiguous,
            results.clamp(1.0, self.sms.max(1.0)),
        );
        issuing_s.max(waves * block_cycles / self.cycles_per_s)
    }
}
