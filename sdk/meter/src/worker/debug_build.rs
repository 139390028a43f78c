//! Detects whether candle was compiled without optimisation.
//!
//! A Cargo profile may optimise one package and not another, so this crate's own flags tell
//! nothing. Instead, a small candle operation is timed against a copy of the same memory, which the
//! C library does at full speed in any build.

use std::hint::black_box;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use candle_core::{Device, Tensor};

const ELEMENTS: usize = 4096;
/// The quickest of this many rounds counts, so that an interruption does not.
const ROUNDS: usize = 8;
/// The operation takes a few times as long as the copy when optimised, and hundreds of times when
/// not.
const MAX_OPTIMISED_RATIO: f64 = 40.0;

/// How many times as long as the copy the operation took, if that shows candle to be unoptimised.
pub(super) fn debug_build_slowdown() -> Option<f64> {
    static RATIO: LazyLock<Option<f64>> = LazyLock::new(measure);
    RATIO.filter(|&ratio| ratio > MAX_OPTIMISED_RATIO)
}

fn measure() -> Option<f64> {
    let values = vec![1f32; ELEMENTS];
    let tensor = Tensor::from_slice(&values, ELEMENTS, &Device::Cpu).ok()?;
    let copy = quickest(|| black_box(&values).clone());
    let operation = quickest(|| tensor.affine(2.0, 1.0));
    (!copy.is_zero()).then(|| operation.div_duration_f64(copy))
}

fn quickest<T>(work: impl Fn() -> T) -> Duration {
    let round = |_| {
        let start = Instant::now();
        black_box(work());
        start.elapsed()
    };
    (0..ROUNDS).map(round).min().unwrap_or_default()
}
