//! Models and measuring aids that the tests, the benchmarks and the CUDA checks share.

pub mod allocations;
pub mod capped;
#[cfg(feature = "collector")]
pub mod collector;
pub mod described;
pub mod invented;
pub mod manual_clock;
pub mod memory_cases;
pub mod models;
pub mod paired;
pub mod prediction_errors;
pub mod small_models;
#[cfg(unix)]
pub mod terminal;

use anyhow::Context;
use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, Var};

/// A tensor's elements as `f64`, which holds every float type exactly.
pub fn elements(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.flatten_all()?.to_dtype(DType::F64)?.to_vec1()
}

/// The exact bits of each variable's gradient, or `None` where it got none.
pub fn gradient_bits(gradients: &GradStore, variables: &[Var]) -> Result<Vec<Option<Vec<u64>>>> {
    let bits = |gradient| Ok(elements(gradient)?.into_iter().map(f64::to_bits).collect());
    let of_variable = |variable: &Var| gradients.get(variable).map(bits).transpose();
    variables.iter().map(of_variable).collect()
}

/// The middle value, or NaN if there is none.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

/// Prints a benchmark's figure beside its target.
pub fn judge(what: &str, measured: f64, unit: &str, at_most: f64) {
    let verdict = if measured.abs() <= at_most {
        "met"
    } else {
        "MISSED"
    };
    println!("{what:<58} {measured:>8.3} {unit:<4} at most {at_most}: {verdict}");
}

/// This process's memory.
pub fn resident_mib() -> anyhow::Result<f64> {
    let memory = memory_stats::memory_stats().context("the memory cannot be read")?;
    Ok(memory.physical_mem as f64 / 1048576.0)
}
