//! Finds the rates that a device can reach: a GPU's from its specifications, and a CPU's by timing
//! candle's own kernels on tensors that fit its caches.

use std::hint::black_box;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use candle_core::{DType, Device, Result, Tensor};
use candle_meter_analysis::{CPU, Gpus};
use candle_meter_record::{Basis, DeviceLimits, Run};
use rustc_hash::FxHashMap;

use crate::sync::lock;

/// No larger size is tried once one has taken this long.
const BUDGET: Duration = Duration::from_millis(8);
const ROUNDS: usize = 4;

/// `dtype` is that of the run's products, if it had any.
pub(super) fn of_device(run: &Run, dtype: Option<DType>) -> Option<DeviceLimits> {
    static CPU_BYTES_PER_S: LazyLock<Option<f64>> = LazyLock::new(bytes_per_s);
    static CPU_FLOPS_PER_S: LazyLock<Mutex<FxHashMap<DType, Option<f64>>>> =
        LazyLock::new(Mutex::default);

    let mut limits = DeviceLimits::default();
    if run.device == CPU {
        let once = |dtype| {
            *lock(&CPU_FLOPS_PER_S)
                .entry(dtype)
                .or_insert_with(|| flops_per_s(dtype))
        };
        (limits.flops_per_s, limits.bytes_per_s) = (dtype.and_then(once), *CPU_BYTES_PER_S);
    } else {
        let name = run.device_name.as_ref()?;
        let of_driver =
            || candle_meter_analysis::Device::of_driver(name, run.device_specs.as_ref()?);
        let gpu = Gpus::default().find(name).ok().or_else(of_driver)?;
        let dtype = dtype.and_then(|dtype| dtype.as_str().parse().ok());
        let dtype = dtype.filter(|&dtype| gpu.has_rate_for(dtype));
        limits.flops_per_s = dtype.map(|dtype| (1e12 * gpu.tflops(dtype)).round());
        (limits.bytes_per_s, limits.basis) = (Some((1e9 * gpu.bw_gbs).round()), Basis::Modelled);
    }
    Some(limits)
}

fn flops_per_s(dtype: DType) -> Option<f64> {
    let square = |size| Tensor::ones((size, size), dtype, &Device::Cpu);
    let flops = |size: usize| 2.0 * (size as f64).powi(3);
    best_rate(&[64, 128, 256, 512], square, flops, Tensor::matmul)
}

fn bytes_per_s() -> Option<f64> {
    let vector = |size| Tensor::ones(size, DType::F32, &Device::Cpu);
    let bytes = |size: usize| (3 * size * size_of::<f32>()) as f64;
    best_rate(&[1 << 12, 1 << 14, 1 << 16], vector, bytes, Tensor::add)
}

/// The most `work` per second that `kernel` does on two operands of any of the `sizes`.
fn best_rate(
    sizes: &[usize],
    operand: impl Fn(usize) -> Result<Tensor>,
    work: fn(usize) -> f64,
    kernel: fn(&Tensor, &Tensor) -> Result<Tensor>,
) -> Option<f64> {
    let mut best = 0.0_f64;
    for &size in sizes {
        let (x, y, began) = (operand(size).ok()?, operand(size).ok()?, Instant::now());
        for _ in 0..ROUNDS {
            let start = Instant::now();
            black_box(kernel(&x, &y)).ok()?;
            best = best.max(work(size) / start.elapsed().as_secs_f64());
        }
        if began.elapsed() > BUDGET {
            break;
        }
    }
    best.is_normal().then_some(best.round())
}
