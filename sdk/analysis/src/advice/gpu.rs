//! Advises on a GPU's types, and on its waits for the host.

use candle_meter_record::{FindingCode, Operator};

use super::evidence::Evidence;
use super::timed_graph::TimedNode;
use crate::{Advice, cell};

/// Ampere is the first architecture with TF32 and bf16.
const AMPERE: u32 = 8;
/// Work that takes less than this share of the step is not worth a change that has no figure.
const MIN_SHARE: f64 = 0.15;
/// An update of a variable with fewer elements is over before the next kernel has been launched.
const SMALL_VARIABLE: f64 = 1e5;
const MANY_VARIABLES: usize = 32;

pub(super) fn advise(evidence: &Evidence<'_>) -> impl Iterator<Item = Advice> {
    let waits = evidence.summary.finding(FindingCode::LaunchBound).is_some();
    // Faster kernels do not help a GPU that waits.
    let all = match waits {
        true => [host_waits(evidence), None],
        false => [tf32(evidence), bf16(evidence)],
    };
    all.into_iter().chain([small_variables(evidence)]).flatten()
}

/// The time of the chosen nodes in f32, if that is much and the GPU has faster types.
fn f32_ms(evidence: &Evidence<'_>, is_chosen: impl Fn(&Operator) -> bool) -> Option<String> {
    evidence
        .run
        .device_specs
        .filter(|specs| specs.capability[0] >= AMPERE)?;
    let nodes = evidence
        .nodes()
        .filter(|node| node.dtype == "f32" && is_chosen(&node.op));
    let ms: f64 = nodes.map(TimedNode::total_ms).sum();
    (ms >= MIN_SHARE * evidence.step_ms).then(|| cell::millis(Some(ms)))
}

fn tf32(evidence: &Evidence<'_>) -> Option<Advice> {
    let ms =
        f32_ms(evidence, |op| *op == Operator::Matmul).filter(|_| !evidence.runtime.allows_tf32)?;
    let message = format!(
        "Products in f32 take {ms} ms a step, and leave this GPU's tensor cores idle. To use them, call \
         `candle_core::cuda::set_gemm_reduced_precision_f32(true)` before training. It rounds the factors to 10 bits."
    );
    Some(evidence.advice("tf32", None, message))
}

fn bf16(evidence: &Evidence<'_>) -> Option<Advice> {
    f32_ms(evidence, Operator::is_product)?;
    let ms = f32_ms(evidence, |_| true)?;
    let message = format!(
        "Operators in f32 take {ms} ms a step. bf16 halves the memory that they move. Keep the variables in f32, and \
         pass the input and each weight through `to_dtype(DType::BF16)`. Compute softmax, norms and the loss in f32, \
         and check that the loss still agrees."
    );
    Some(evidence.advice("bf16", None, message))
}

fn host_waits(evidence: &Evidence<'_>) -> Option<Advice> {
    let kernels = |node: TimedNode<'_>| {
        let work = node.facts().work;
        node.facts().calls * (f64::from(work.forward.tensors) + f64::from(work.backward.tensors))
    };
    let count = Some(evidence.nodes().map(kernels).sum::<f64>()).filter(|&count| count > 0.0)?;
    let message = format!(
        "The GPU waits for the host, which launches about {} kernels a step. Double the batch, which adds no launch. \
         Call `to_scalar` and `to_vec1` only every hundred steps, as each waits for the GPU to finish.",
        cell::count(Some(count)),
    );
    Some(evidence.advice("host-waits", None, message))
}

fn small_variables(evidence: &Evidence<'_>) -> Option<Advice> {
    let optimizer_ms = evidence.summary.training.breakdown_ms.optimizer?;
    let small = evidence
        .trained_variables()
        .filter(|own| own.elements() < SMALL_VARIABLE)
        .count();
    let message = format!(
        "The optimizer takes {} ms a step, and launches its kernels once for each of {small} small variables. Merge \
         those that have one input, such as query, key and value, into one `linear`, and `chunk` its result. Use \
         `linear_no_bias` before a batch norm.",
        cell::millis(Some(optimizer_ms)),
    );
    (small >= MANY_VARIABLES && optimizer_ms >= MIN_SHARE * evidence.step_ms)
        .then(|| evidence.advice("small-variables", None, message))
}
