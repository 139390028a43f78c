//! The [`Prior`]: operator weights that were fitted on public timings of several GPUs. Predictions
//! use it where the user has no timings of their own. `data/README.md` says how it is made.

mod build;

use std::sync::LazyLock;

use candle_meter_analysis::{Device, Dtype};
use serde::{Deserialize, Serialize};

use crate::network::Framework;
use crate::operator::Family;

static BUILT_IN: LazyLock<Prior> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../data/prior.json")).unwrap_or_default()
});

/// 1 for a GPU that its power limit slows by half or more, and otherwise 0.
pub(crate) fn power_class(device: &Device) -> usize {
    usize::from(device.throttling() >= 1.5)
}

/// The fitted weights of each GPU that was measured, and the errors that they gave on the others.
///
/// A spread is the log error that nine in ten predictions stay within. An array holds one for each
/// `power_class`, since GPUs that are short of power slow down as they heat up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Prior {
    #[serde(rename = "cards")]
    pub(crate) gpus: Vec<PriorGpu>,
    /// The spread on whole steps, for a GPU that is not in the prior.
    pub(crate) unseen_step_spread: Option<f64>,
    /// The spread on whole steps, for a GPU that is in the prior.
    pub(crate) known_step_spread: [Option<f64>; 2],
    /// The spread on whole steps, after steps of other models on the same GPU have been learnt.
    pub(crate) learnt_step_spread: [Option<f64>; 2],
}

/// The weights for one framework on one GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PriorGpu {
    pub(crate) device: Device,
    pub(crate) framework: Framework,
    /// The measured time of whole steps, divided by the sum of their operators' times.
    pub(crate) step_scale: f64,
    pub(crate) curves: Vec<PriorCurve>,
}

/// The weights for one family of operators in one dtype.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PriorCurve {
    pub(crate) family: Family,
    pub(crate) dtype: Dtype,
    pub(crate) weights: Vec<f64>,
    /// The spread on the GPU that it was fitted on.
    pub(crate) spread: Option<f64>,
    /// The spread of this family on a GPU that is not in the prior.
    pub(crate) unseen_spread: Option<f64>,
}

impl Prior {
    /// The prior that comes with the program.
    pub fn built_in() -> &'static Self {
        &BUILT_IN
    }

    /// The GPUs that have a curve for this family, each with that curve.
    pub(crate) fn curves(
        &self,
        framework: Framework,
        family: Family,
        dtype: Dtype,
    ) -> Vec<(&PriorGpu, &PriorCurve)> {
        let gpus = self.gpus.iter().filter(|gpu| gpu.framework == framework);
        gpus.flat_map(|gpu| gpu.curves.iter().map(move |curve| (gpu, curve)))
            .filter(|(_, curve)| (curve.family, curve.dtype) == (family, dtype))
            .collect()
    }

    pub(crate) fn gpu(&self, device: &Device, framework: Framework) -> Option<&PriorGpu> {
        self.gpus
            .iter()
            .find(|gpu| gpu.framework == framework && gpu.device.has_same_speed(device))
    }

    /// Whether `device` is newer than every GPU that the prior has 32-bit timings of.
    pub(crate) fn predates(&self, device: &Device) -> bool {
        let is_as_new = |gpu: &PriorGpu| {
            gpu.device.capability >= device.capability
                && gpu.curves.iter().any(|curve| curve.dtype == Dtype::F32)
        };
        device.capability.is_none() || !self.gpus.iter().any(is_as_new)
    }
}
