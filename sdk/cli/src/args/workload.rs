//! The flags of `predict` and `choose` that describe the model and its training.

use std::path::PathBuf;

use candle_meter_analysis::Dtype;
use candle_meter_predict::{Framework, Network, Optimizer, PredictionRequest};
use clap::{Args, value_parser};

use crate::error::Error;

pub(crate) const WORKLOAD: &str = "Workload";

#[derive(Args)]
pub(crate) struct WorkloadArgs {
    /// The model: a Hugging Face config.json or its folder, or a JSON list of layers
    #[arg(long, help_heading = WORKLOAD, value_name = "FILE")]
    model: Option<PathBuf>,
    /// The batch size: samples per step, over all GPUs together
    #[arg(long, help_heading = WORKLOAD, value_name = "N")]
    batch: Option<u64>,
    /// The sequence length: tokens per sample
    #[arg(long, help_heading = WORKLOAD, value_name = "N")]
    seq: Option<u64>,
    /// The number of training steps [default: the number that RUN planned]
    #[arg(long, help_heading = WORKLOAD, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    steps: Option<u64>,
    /// The data type: f32, tf32, f16, bf16 or f64 [default: that of RUN, or f32]
    #[arg(long, help_heading = WORKLOAD)]
    dtype: Option<Dtype>,
    /// The optimizer: none, sgd, adam, adamw, rmsprop, adagrad or adadelta [default: adamw, or sgd if RUN's
    /// optimizer keeps no state]
    #[arg(long, help_heading = WORKLOAD)]
    optimizer: Option<Optimizer>,
    /// Predict inference only, without a backward pass
    #[arg(long, help_heading = WORKLOAD, conflicts_with = "optimizer")]
    forward_only: bool,
    /// The framework whose operators are modelled: candle or pytorch [default: candle, but pytorch for the rows of a CSV file]
    #[arg(long, help_heading = WORKLOAD)]
    pub(crate) framework: Option<Framework>,
}

impl WorkloadArgs {
    /// Whether the flags ask for a prediction, and do not just say how to read timings.
    pub(crate) fn is_given(&self) -> bool {
        let sizes = self.batch.or(self.seq).or(self.steps);
        sizes.is_some() || self.dtype.is_some() || self.model.is_some()
    }

    pub(crate) fn request(&self) -> Result<PredictionRequest, Error> {
        Ok(PredictionRequest {
            model: self.model.as_deref().map(Network::read).transpose()?,
            batch: self.batch,
            seq: self.seq,
            dtype: self.dtype,
            framework: self.framework,
            optimizer: self.optimizer,
            is_forward_only: self.forward_only,
            steps: self.steps,
            ..PredictionRequest::default()
        })
    }
}
