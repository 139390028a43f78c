//! [`Target`], the device that a request is about, with its spec sheet and the stored run on it
//! that the prediction can be based on.

use candle_meter_analysis::forecast::Profile;
use candle_meter_analysis::{CPU, Device, Dtype};
use candle_meter_input::Error;
use candle_meter_record::Backend;

use super::request::{PredictionRequest, nothing_to_predict};
use crate::network::Framework;
use crate::predictor::Predictor;

/// CUDA's context and libraries take about this much of a GPU's memory.
const CUDA_CONTEXT_BYTES: f64 = (512 << 20) as f64;

pub(super) struct Target<'a> {
    /// It has round figures if `is_known` is false: for a device that is known only from a run on it.
    pub(super) device: Device,
    pub(super) is_known: bool,
    /// The name as the user or the run spells it.
    given_name: String,
    /// For a CPU, its name and threads.
    pub(super) processor: Option<String>,
    /// The latest run on it in the requested framework and dtype. If the request has no model, this
    /// run is also of the same model as the latest run of all.
    pub(super) run: Option<&'a Profile>,
}

impl<'a> Target<'a> {
    pub(super) fn new(
        request: &PredictionRequest,
        predictor: &'a Predictor,
    ) -> Result<Self, Error> {
        let (profiles, latest) = (predictor.profiles(), predictor.profiles().last());
        let given_name = match (&request.device, latest) {
            (Some(name), _) => name,
            (None, Some(latest)) => &latest.identity.device,
            (None, None) if request.model.is_some() => CPU,
            (None, None) => return Err(nothing_to_predict()),
        };
        let (device, is_known) = match predictor.spec_sheet(given_name) {
            Ok(device) => (device, true),
            Err(unknown) => (
                profiles
                    .iter()
                    .rfind(|run| run.identity.device == given_name)
                    .ok_or(unknown)?
                    .spec_sheet(),
                false,
            ),
        };
        let processor = match (&request.device, latest) {
            _ if !device.is_cpu() => None,
            (None, Some(latest)) => latest.identity.processor.clone(),
            // This machine's, with the threads that a run on it had.
            _ => (profiles.iter().rev())
                .find_map(|run| {
                    run.identity
                        .processor
                        .clone()
                        .filter(|name| predictor.is_here(name))
                })
                .or(predictor.processor()),
        };
        let run = predictor
            .runs_on(&device, processor.as_deref())
            .into_iter()
            .rfind(|run| {
                request.framework() == Framework::Candle
                    && request.dtype.is_none_or(|dtype| dtype == run.dtype)
                    && (request.model.is_some()
                        || latest.is_some_and(|latest| run.is_same_model(latest)))
            });
        Ok(Self {
            device,
            is_known,
            given_name: given_name.to_owned(),
            processor,
            run,
        })
    }

    /// Whose kernels a step on it has.
    pub(super) fn backend(&self) -> Backend {
        match self.device.is_cpu() {
            true => Backend::Cpu(1),
            false => Backend::Gpu,
        }
    }

    /// Fails if the device is known not to have this dtype.
    pub(super) fn check(&self, dtype: Dtype) -> Result<(), Error> {
        if self.is_known {
            self.device.check(dtype)
        } else {
            Ok(())
        }
    }

    /// The memory that a step may use. `host_bytes` counts only for the CPU of this machine.
    pub(super) fn available_bytes(
        &self,
        predictor: &Predictor,
        host_bytes: Option<u64>,
    ) -> Option<f64> {
        if self.device.is_cpu() {
            let is_here = self
                .processor
                .as_ref()
                .is_none_or(|name| predictor.is_here(name));
            return host_bytes.filter(|_| is_here).map(|bytes| bytes as f64);
        }
        Some(predictor.usable_bytes(&self.given_name, &self.device)? - CUDA_CONTEXT_BYTES)
    }
}
