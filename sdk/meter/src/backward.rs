use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};

use crate::capture::{self, Activity};
use crate::recompute;

/// A drop-in for `loss.backward()` that times each layer's part of it. The gradients are the same,
/// bit for bit.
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
    let pass = capture::with_active_lane(|lane| lane.begin_backward(loss));
    let (_pass, probed) = pass.map_or((None, None), |(span, probed)| (Some(span), probed));
    let gradients = probed.as_ref().unwrap_or(loss).backward();
    if probed.is_some() {
        // What follows is the meter's work, not that of the layer that happened to come last.
        capture::with_active_trace(|trace| trace.switch(Activity::Meter));
    }
    drop(probed);
    if let Ok(gradients) = &gradients {
        recompute::after_backward(loss, gradients);
    }
    gradients
}
