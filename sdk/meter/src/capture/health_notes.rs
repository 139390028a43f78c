//! What [`health`](super::health) keeps between steps, and what it sends to the worker.

use std::sync::Arc;
use std::time::Duration;

use candle_core::{Device, Result, Tensor};
use candle_meter_record::clock::Instant;

use super::optimizers::OptimizerParams;
use crate::device::Readback;
use crate::health::{NonFiniteWatch, NormSample, OpenNormSample, Suspect};

#[derive(Default)]
pub(super) struct HealthState {
    /// The thread's training steps so far, and those of them with detail.
    pub(super) steps: u64,
    pub(super) detailed_steps: u64,
    pub(super) non_finite: NonFiniteWatch,
    pub(super) sample: Option<OpenSample>,
    /// How many samples have begun, and when the next may.
    pub(super) samples: u64,
    pub(super) next_step: u64,
    pub(super) next_time: Option<Instant>,
    /// Copies of what the worker reads, so that it is not the one to free them. On a device, that
    /// could fall into the capture of a CUDA graph.
    pub(super) sent_norms: Option<NormSample>,
    pub(super) sent_suspects: Vec<Suspect>,
    /// Computed once, when it is first needed.
    pub(super) conv1d_error: Option<Option<Readback>>,
}

/// One call of a metered optimizer.
#[derive(Clone)]
pub(crate) struct Update {
    pub(crate) params: Arc<OptimizerParams>,
    pub(crate) learning_rate: f64,
}

/// A sample of norms, from a backward pass until the end of the step that has an update.
pub(super) struct OpenSample {
    pub(super) norms: OpenNormSample,
    pub(super) device: Device,
    pub(super) first_step: u64,
    /// The last of each optimizer.
    pub(super) updates: Vec<Update>,
    pub(super) cost: Duration,
}

pub(crate) struct Sample {
    pub(crate) norms: NormSample,
    pub(crate) updates: Vec<Update>,
    pub(crate) cost: Duration,
}

impl OpenSample {
    pub(super) fn new(device: Device, first_step: u64) -> Self {
        Self {
            norms: OpenNormSample::default(),
            device,
            first_step,
            updates: Vec::new(),
            cost: Duration::ZERO,
        }
    }

    /// Leaves out a variable that cannot train, or that is on another device.
    pub(super) fn add(&mut self, variable: &Tensor) -> Result<()> {
        let has_floats = variable.dtype().is_float() && variable.elem_count() > 0;
        match has_floats && variable.device().same_device(&self.device) {
            true => self.norms.add(variable),
            false => Ok(()),
        }
    }
}

impl Sample {
    pub(crate) fn has_learning_rate(&self) -> bool {
        self.updates.iter().any(|update| update.learning_rate > 0.0)
    }
}
