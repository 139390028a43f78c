//! The metered backward pass. `capture/backward.rs` does the timing.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};

use crate::capture::{self, BackwardGuard};
use crate::graph::{GradientSource, find_variables, keeps_gradient_graphs};
use crate::memory::gauge;
use crate::recompute;

/// A drop-in for `loss.backward()` that times each layer's part of it. The gradients are the same,
/// bit for bit.
///
/// The store has the gradients of variables only. candle's own also has one for each constant in
/// the graph, such as a batch or a dropout mask, and `GradStore::extend` would keep those of every
/// batch.
///
/// ```
/// # use candle_core::{Device, Var};
/// let weight = Var::new(3f32, &Device::Cpu)?;
/// let gradients = candle_meter::backward(&weight.sqr()?)?;
/// assert_eq!(gradients.get(&weight).unwrap().to_scalar::<f32>()?, 6.);
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # Errors
///
/// Those of [`Tensor::backward`], and no others.
pub fn backward(loss: &Tensor) -> Result<GradStore> {
    Ok(keep_variables_only(timed_backward(loss)?, loss))
}

/// Runs and times a backward pass, and returns candle's store as it is.
pub(super) fn timed_backward(loss: &Tensor) -> Result<GradStore> {
    let (pass, probed) = begin_pass(loss, None);
    let gradients = probed.as_ref().unwrap_or(loss).backward();
    let gradients = gradients.inspect_err(capture::note_error)?;
    inspect_pass(&pass, loss, probed, GradientSource::Stored(&gradients));
    Ok(gradients)
}

/// [`capture::begin_backward`], with the thread's `Recompute` blocks.
pub(super) fn begin_pass(loss: &Tensor, end: Option<&Tensor>) -> (BackwardGuard, Option<Tensor>) {
    gauge::sample_metal(loss.device());
    recompute::with_blocks(|blocks| capture::begin_backward(loss, end, blocks))
}

/// Drops the probes of a finished pass, and records what it showed about gradients.
pub(super) fn inspect_pass(
    pass: &BackwardGuard,
    loss: &Tensor,
    probed: Option<Tensor>,
    gradients: GradientSource<'_>,
) {
    if probed.is_some() {
        capture::begin_probe_cleanup();
    }
    gauge::sample_metal(loss.device());
    drop(probed);
    // A nested pass leaves this to the one around it.
    if !pass.is_nested {
        recompute::after_backward(loss);
        capture::inspect_gradients(pass, loss, gradients);
    }
}

/// A gradient from candle keeps the graph of its batch alive, so those of weights are detached. Any
/// other variable may be an input, whose gradient goes into a penalty.
fn keep_variables_only(mut all: GradStore, loss: &Tensor) -> GradStore {
    let optimizers = capture::optimizers();
    let mut kept = GradStore::default();
    for variable in find_variables(loss) {
        if let Some(mut gradient) = all.remove(variable) {
            if optimizers.has_weight(variable) && !keeps_gradient_graphs() {
                gradient = gradient.detach();
            }
            kept.insert(variable, gradient);
        }
    }
    kept
}
