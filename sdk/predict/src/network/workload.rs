//! [`Workload`]: what one step does with a model, such as its batch size, dtype and optimizer.

use candle_meter_analysis::Dtype;
use candle_meter_input::{Error, named};
use serde::{Deserialize, Serialize};

use super::sizes::check_sizes;

named! {
    /// The framework whose operators run the model.
    pub enum Framework: "framework" {
        Candle = "candle",
        Pytorch = "pytorch" | "pytorch-eager" | "torch",
    }
}

named! {
    /// The algorithm that updates the weights.
    pub enum Optimizer: "optimizer" {
        None = "none",
        Sgd = "sgd",
        Adam = "adam",
        AdamW = "adamw",
        RmsProp = "rmsprop",
        Adagrad = "adagrad",
        Adadelta = "adadelta",
    }
}

named! {
    /// How much of a training step is run.
    pub enum Pass: "part of a step" {
        Forward = "fwd" | "forward" | "inference",
        /// The forward and backward passes, without the loss's forward pass or the optimizer.
        Gradient = "fwd+bwd",
        Step = "wall_step" | "step",
    }
}

/// What a step does with a model.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    /// Samples in a step.
    pub batch: f64,
    /// Tokens in a sample, or 1 for a model that takes no sequence.
    pub seq: f64,
    /// The activations' dtype. Training keeps the weights in at least 32 bits.
    pub dtype: Dtype,
    /// The framework that runs it.
    pub framework: Framework,
    /// How much of the step is run.
    pub pass: Pass,
    /// The optimizer, which runs only in a whole step.
    pub optimizer: Optimizer,
}

impl Workload {
    pub(crate) fn trains(&self) -> bool {
        self.pass != Pass::Forward
    }

    pub(crate) fn weight_dtype(&self) -> Dtype {
        if self.trains() {
            self.dtype.widened()
        } else {
            self.dtype
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_sizes([("batch", self.batch), ("sequence", self.seq)])
    }
}
