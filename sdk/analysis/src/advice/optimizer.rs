//! Advises on candle-nn's `AdamW`, which makes fourteen tensors for each variable in each step.

use super::evidence::{Cost, Evidence};
use crate::{Advice, cell};

/// Of its kernels, so many are functions of each element that a CPU divides among threads.
const PARALLEL_KERNELS: f64 = 6.0;
/// The recipe's loop and copies take as long for an element as this many calls of `exp`.
const EXPS_PER_ELEMENT: f64 = 0.8;
const TENSORS_PER_VARIABLE: f64 = 2.0;

pub(super) fn advise(evidence: &Evidence<'_>) -> Option<Advice> {
    let optimizer_ms = evidence.summary.training.breakdown_ms.optimizer?;
    let variables = evidence.trained_variables();
    if !evidence.runtime.has_adamw || variables.clone().any(|variable| variable.dtype != "f32") {
        return None;
    }
    let count = Some(variables.clone().count()).filter(|&count| count > 0)?;
    let elements: f64 = variables.map(|variable| variable.elements()).sum();
    let cost = Cost {
        exps: EXPS_PER_ELEMENT * elements,
        tensors: TENSORS_PER_VARIABLE * count as f64,
        ..Cost::default()
    };
    let message = format!(
        "`AdamW` takes {} ms a step, as it makes 14 tensors for each of {count} variables. `Metered::<FusedAdamW>::new` \
         takes the same arguments, and does the same update in one loop.",
        cell::millis(Some(optimizer_ms)),
    );
    Some(Advice {
        example: Some(include_str!("../../recipes/adamw.rs").to_owned()),
        ..evidence.advice(
            "optimizer",
            Some(optimizer_ms - evidence.estimate_ms(cost)),
            message,
        )
    })
}

/// How many kernels of an update are divided among threads. `SGD` has one for each large variable.
pub(super) fn parallel_update_kernels(evidence: &Evidence<'_>) -> f64 {
    let large = evidence
        .trained_variables()
        .filter(|variable| variable.is_large());
    large.count() as f64
        * if evidence.runtime.has_adamw {
            PARALLEL_KERNELS
        } else {
            1.0
        }
}
