//! Advises on how candle is compiled.
//!
//! Its matrix product and its sums pick their instructions at run time, so these change less than one might expect.

use super::evidence::Evidence;
use super::threads::{CONVOLUTIONS, is_parallel_product};
use crate::{Advice, cell};

/// What the benchmark measured: the share of convolutions' time that AVX2 saves, and of these operators' that MKL does.
const AVX_SAVING: f64 = 0.12;
const MKL_SAVINGS: [(&str, f64); 2] = [("tanh", 1.0), ("gelu", 0.65)];
/// Products must take this share of the step for Accelerate to be worth a trial.
const PRODUCT_SHARE: f64 = 0.3;

pub(super) fn advise(evidence: &Evidence<'_>) -> impl Iterator<Item = Advice> {
    [target_cpu(evidence), mkl(evidence), accelerate(evidence)]
        .into_iter()
        .flatten()
}

fn target_cpu(evidence: &Evidence<'_>) -> Option<Advice> {
    let ms = evidence.operators_ms(&CONVOLUTIONS);
    let message = format!(
        "Convolutions take {} ms a step, and the compiler was not allowed the AVX2 that this processor has. Build with \
         `RUSTFLAGS=\"-C target-cpu=native\"`. The program then runs only on processors like the one that built it.",
        cell::millis(Some(ms)),
    );
    (evidence.has_feature("avx") && evidence.run.build.targets_avx2 == Some(false))
        .then(|| evidence.advice("target-cpu", Some(AVX_SAVING * ms), message))
}

/// MKL's threads and candle's compete for the cores, and convolutions become slower. So it is advised
/// only if no product uses threads now.
fn mkl(evidence: &Evidence<'_>) -> Option<Advice> {
    let host = &evidence.run.host;
    let is_serial = host.threads == 1 || !evidence.nodes().any(is_parallel_product);
    if !evidence.has_feature("avx")
        || evidence.has_feature("mkl")
        || !is_serial
        || evidence.operators_ms(&CONVOLUTIONS) > 0.0
    {
        return None;
    }
    let mut names = MKL_SAVINGS.map(|(name, _)| name).to_vec();
    names.retain(|name| evidence.operators_ms(&[name]) > 0.0);
    let message = format!(
        "{} ms of a step go on `{}`, for which Intel's MKL has faster kernels. Turn on the feature `mkl` of \
         candle-core and candle-nn, and run with `MKL_NUM_THREADS=1`, as MKL's threads would compete with candle's.",
        cell::millis(Some(evidence.operators_ms(&names))),
        names.join("` and `"),
    );
    let saving_ms = MKL_SAVINGS
        .iter()
        .map(|(name, share)| share * evidence.operators_ms(&[name]))
        .sum();
    Some(Advice {
        environment: [("MKL_NUM_THREADS".to_owned(), "1".to_owned())].into(),
        ..evidence.advice("mkl", Some(saving_ms), message)
    })
}

fn accelerate(evidence: &Evidence<'_>) -> Option<Advice> {
    let ms = evidence.operators_ms(&["matmul"]);
    let message = format!(
        "Products take {} ms a step, and candle was compiled without Apple's library for them. Turn on the feature \
         `accelerate` of candle-core and candle-nn. No benchmark on a Mac has confirmed this, so it has no figure.",
        cell::millis(Some(ms)),
    );
    let is_missing = evidence.run.host.os == "macos" && !evidence.has_feature("accelerate");
    (is_missing && ms >= PRODUCT_SHARE * evidence.step_ms)
        .then(|| evidence.advice("accelerate", None, message))
}
