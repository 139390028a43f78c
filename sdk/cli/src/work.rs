use std::path::PathBuf;

use candle_meter_analysis::Dtype;
use candle_meter_predict::{Framework, Network, Optimizer, PredictionRequest};
use clap::{Args, value_parser};

use crate::error::Error;

pub(crate) const HEADING: &str = "The work";

/// What `predict` and `choose` are asked about.
#[derive(Args)]
pub(crate) struct Work {
    /// A Hugging Face config.json or its folder, or a JSON list of layers
    #[arg(long, help_heading = HEADING, value_name = "FILE")]
    model: Option<PathBuf>,
    /// Samples in a step, on all the GPUs together
    #[arg(long, help_heading = HEADING, value_name = "N")]
    batch: Option<u64>,
    /// Tokens in a sample
    #[arg(long, help_heading = HEADING, value_name = "N")]
    seq: Option<u64>,
    /// Steps in the run [default: those that the run planned]
    #[arg(long, help_heading = HEADING, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    steps: Option<u64>,
    /// f32, tf32, f16, bf16 or f64 [default: the run's, or f32]
    #[arg(long, help_heading = HEADING)]
    dtype: Option<Dtype>,
    /// none, sgd, adam, adamw, rmsprop, adagrad or adadelta [default: adamw]
    #[arg(long, help_heading = HEADING)]
    optimizer: Option<Optimizer>,
    /// With no backward pass
    #[arg(long, help_heading = HEADING, conflicts_with = "optimizer")]
    forward_only: bool,
    /// Whose operators to count: candle or pytorch [default: candle, but pytorch for a table's rows]
    #[arg(long, help_heading = HEADING)]
    pub(crate) framework: Option<Framework>,
}

impl Work {
    pub(crate) fn is_given(&self) -> bool {
        let sizes = self.batch.or(self.seq).or(self.steps);
        sizes.is_some() || self.dtype.is_some() || self.model.is_some()
    }

    pub(crate) fn question(&self) -> Result<PredictionRequest, Error> {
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
