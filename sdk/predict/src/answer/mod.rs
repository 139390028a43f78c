//! Answers a [`PredictionRequest`] with a [`Prediction`]. The time of a step comes from `described`
//! if the request has a model, and from `recorded` if it is about a stored run's model.

mod described;
mod gpu_growth;
mod growth;
mod launches;
mod memory;
mod power;
mod prediction;
mod recorded;
mod request;
mod step;
mod target;
mod text;
mod transfer;

use candle_meter_analysis::Dtype;
use candle_meter_input::{Error, require};

pub use self::memory::Memory;
pub(crate) use self::power::IDLE_SHARE_OF_TDP;
pub use self::prediction::{LayerPrediction, Prediction};
pub(crate) use self::recorded::RUN_TO_RUN_VARIATION;
pub use self::request::PredictionRequest;
use self::request::nothing_to_predict;
use self::target::Target;
use crate::network::{Framework, Optimizer};
use crate::time_model::TimeModels;

impl PredictionRequest {
    /// The dtypes in which candle's operators must be timed on this machine's CPU before the
    /// request can be answered.
    pub fn dtypes_to_calibrate(&self, time_models: &TimeModels<'_>) -> Result<Vec<Dtype>, Error> {
        let predictor = time_models.predictor;
        let target = Target::new(self, predictor)?;
        let processor = target.processor.as_deref();
        let has_run = target
            .run
            .is_some_and(|run| self.model.is_none() || run.samples.main().is_some());
        if !target.device.is_cpu() || has_run || target.processor != predictor.processor() {
            return Ok(Vec::new());
        }
        let latest_dtype = predictor.profiles().last().map(|latest| latest.dtype);
        let dtype = match &self.model {
            // Lowering reports a mistake in the request now, and not after the slow calibration.
            Some(model) => described::lower(self, model, &target, predictor)?.0.dtype,
            None => self.dtype.or(latest_dtype).unwrap_or(Dtype::F32),
        };
        // A 16-bit calibration changes the allocator's thresholds, so it comes last.
        let mut needed = vec![dtype.widened(), dtype];
        needed.dedup();
        if let Some(measured) = predictor.measured_on(&target.device, processor, self.framework()) {
            needed.retain(|&dtype| measured.operators().all(|(timed, _)| timed.dtype != dtype));
        }
        let runs = predictor.runs_on(&target.device, processor);
        for run in runs
            .iter()
            .filter(|run| run.samples.main().is_some() && self.framework() == Framework::Candle)
        {
            needed.retain(|&dtype| dtype != run.dtype);
        }
        require!(
            needed.is_empty() || self.framework() == Framework::Candle,
            "only candle can be timed on this processor: give --gpu"
        );
        target.check(dtype).map(|()| needed)
    }

    /// Makes the prediction. `host_bytes` is the memory that a run on this machine's CPU may use.
    pub fn answer(
        &self,
        time_models: &mut TimeModels<'_>,
        host_bytes: Option<u64>,
    ) -> Result<Prediction, Error> {
        let predictor = time_models.predictor;
        let target = Target::new(self, predictor)?;
        let mut step = match (&self.model, predictor.profiles().last()) {
            (Some(model), _) => described::estimate(self, model, &target, time_models)?,
            (None, Some(latest)) => recorded::estimate(self, latest, &target, time_models)?,
            (None, None) => return Err(nothing_to_predict()),
        };
        if self.model.is_none()
            && target.run.is_some()
            && !matches!(self.optimizer, None | Some(Optimizer::None))
        {
            let note =
                "the time of that run's own optimizer, so --optimizer affects only the memory";
            step.basis.push(note.to_owned());
        }
        if !target.is_known {
            step.extrapolations.push(format!(
                "the specifications of {} are unknown, so how time grows on it is inferred only \
                 from the runs' own operators. --gpus FILE.csv adds them",
                target.device.name
            ));
        }
        Prediction::new(
            self,
            step,
            &target,
            target.available_bytes(predictor, host_bytes),
        )
    }
}
