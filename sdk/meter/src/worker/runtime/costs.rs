//! Times the few operations from which advice estimates what other code would take on this processor.

use std::hint::black_box;

use candle_core::{DType, Device, Tensor, utils};
use candle_meter_analysis::quantile;
use candle_meter_record::{
    CpuCosts, MIN_PARALLEL_ELEMENTS, MIN_PARALLEL_PRODUCT, ParallelCosts, clock,
};

const ROUNDS: usize = 7;

/// It makes no tensor and wakes no thread, so it may run during training.
pub(super) fn serial() -> CpuCosts {
    const VALUES: usize = 512;
    let exps = || black_box([0.5_f32; VALUES]).map(f32::exp);
    CpuCosts {
        exp_ns: median_ns(exps) / VALUES as f64,
        count_cores_ns: median_ns(utils::get_num_threads),
        parallel: None,
    }
}

pub(super) fn parallel(serial: CpuCosts) -> Option<ParallelCosts> {
    const SIDE: usize = 96;
    let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, &Device::Cpu).ok();
    let sum_ns = |elements| ones(&[elements]).map(|x| median_ns(|| x.add(&x)));
    let depth = MIN_PARALLEL_PRODUCT / SIDE.pow(2) - 1;
    let (x, y) = (ones(&[SIDE, depth])?, ones(&[depth, SIDE])?);
    let serial_ns = median_ns(|| x.matmul(&y)) - serial.count_cores_ns;
    (serial_ns > 0.0).then_some(ParallelCosts {
        elementwise_ns: sum_ns(MIN_PARALLEL_ELEMENTS)? - sum_ns(MIN_PARALLEL_ELEMENTS - 1)?,
        serial_flops_per_s: 2e9 * MIN_PARALLEL_PRODUCT as f64 / serial_ns,
    })
}

fn median_ns<T>(work: impl Fn() -> T) -> f64 {
    let round = |_| {
        let start = clock::now();
        black_box(work());
        clock::since(start).as_nanos() as f64
    };
    quantile((0..ROUNDS).map(round).collect(), 0.5).unwrap_or(0.0)
}
