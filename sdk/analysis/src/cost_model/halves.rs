//! What 16-bit floats add to a kernel on a CPU, which converts them around each arithmetic operation.
//!
//! The times are those of single operators on an AMD EPYC, in a build for any x86-64, less their times in f32.
//! Those of masks, casts, cheap unary functions and custom operations are estimates.

use candle_meter_record::{Function, Kernel, KernelKind};

use crate::Dtype;

/// That EPYC is faster than the nominal CPU: by about this factor, in f32 kernels such as `exp` and `tanh`.
const NOMINAL_PER_MEASURED: f64 = 1.7;

/// The nominal seconds on one thread. Unless `dtype` is bf16, the kernel is taken to be in f16.
pub(super) fn conversion_seconds(kernel: &Kernel, dtype: Dtype) -> f64 {
    let (count, [f16_ns, bf16_ns]) = match kernel.kind {
        KernelKind::Map(function, _) => (kernel.elements, function_ns(function)),
        KernelKind::IndexAdd { .. } => (kernel.elements, [4.6, 0.4]),
        // Along a row, each addition waits for the conversion of the one before.
        KernelKind::Reduce(sum) if sum.is_sum && sum.is_contiguous => (kernel.elements, [8.0, 8.0]),
        KernelKind::Reduce(_) => (kernel.elements, [0.6, 0.5]),
        // A product converts its factors once, and its result.
        KernelKind::Matmul([b, m, k, n]) => (b * (m * k + k * n + m * n), [1.2, 0.25]),
        KernelKind::Convolution([b, m, k, n]) => (b * (m * k + k * n + m * n), [0.3, 0.3]),
        // This one converts the factors of every term.
        KernelKind::TransposedConvolution(sizes) => (sizes.iter().product(), [2.8, 0.8]),
        _ => return 0.0,
    };
    let each_ns = if dtype == Dtype::Bf16 {
        bf16_ns
    } else {
        f16_ns
    };
    count * each_ns * 1e-9 * NOMINAL_PER_MEASURED
}

/// For each element, in f16 and in bf16. Converting an f16 is a call. Converting a bf16 is a shift and a
/// rounding, which the compiler vectorises in the simplest loops.
fn function_ns(function: Function) -> [f64; 2] {
    use Function::*;
    match function {
        Copy | Sign | Random => [0.0, 0.0],
        Mask => [0.8, 0.3],
        Unary | Binary | Custom => [3.5, 0.7],
        Affine => [6.3, 3.7],
        Exp | Tanh => [2.2, 0.3],
        Erf | Pow => [2.3, 3.3],
    }
}
