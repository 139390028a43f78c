//! [`PredictionRequest`], the input of a prediction, as the `predict` command's flags give it.

use candle_meter_analysis::Dtype;
use candle_meter_input::{Error, invalid};

use crate::network::{Framework, Network, Optimizer, Pass, Workload};

/// What to predict. A field that is left out is taken from the latest run, or has a default.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the names say it")]
pub struct PredictionRequest {
    /// A described model, or `None` for the model of the latest run.
    pub model: Option<Network>,
    /// A GPU's name, or `cpu`.
    pub device: Option<String>,
    pub batch: Option<u64>,
    pub seq: Option<u64>,
    pub dtype: Option<Dtype>,
    pub framework: Option<Framework>,
    pub optimizer: Option<Optimizer>,
    pub is_forward_only: bool,
    pub steps: Option<u64>,
    /// The number of samples in an epoch.
    pub samples: Option<u64>,
    pub epochs: Option<u64>,
}

impl PredictionRequest {
    pub(super) fn framework(&self) -> Framework {
        self.framework.unwrap_or(Framework::Candle)
    }

    /// The requested workload. The arguments are the defaults for what the request leaves out.
    pub(super) fn workload(&self, batch: f64, seq: f64, dtype: Dtype) -> Result<Workload, Error> {
        let (pass, optimizer) = match self.is_forward_only {
            true => (Pass::Forward, Optimizer::None),
            false => (Pass::Step, self.optimizer.unwrap_or(Optimizer::AdamW)),
        };
        let workload = Workload {
            batch: self.batch.map_or(batch, |batch| batch as f64),
            seq: self.seq.map_or(seq, |seq| seq as f64),
            dtype: self.dtype.unwrap_or(dtype),
            framework: self.framework(),
            pass,
            optimizer,
        };
        workload.check().map(|()| workload)
    }
}

pub(super) fn nothing_to_predict() -> Error {
    invalid!("there is nothing to predict: give a run, --model FILE or --table FILE")
}
