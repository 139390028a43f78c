//! Whether candle was compiled with optimisation.
//!
//! A profile may optimise one package and not another, so this crate's own flags tell nothing.
//! Instead a small operation of candle's is timed against a copy of the same memory, which the C
//! library does at full speed in any build.

use std::hint::black_box;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use candle_core::{Device, Tensor};

const ELEMENTS: usize = 4096;
/// The quickest of so many rounds counts, so that an interruption does not.
const ROUNDS: usize = 8;
/// Optimised, the operation takes a few times as long as the copy, and otherwise some hundred.
const MOST_COPIES: f64 = 40.0;

/// How many times as long as the copy candle took, if that shows it to be unoptimised.
pub(crate) fn shortfall() -> Option<f64> {
    static COPIES: LazyLock<Option<f64>> = LazyLock::new(measure);
    COPIES.filter(|&copies| copies > MOST_COPIES)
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
