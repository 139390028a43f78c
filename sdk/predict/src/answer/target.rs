//! [`Target`], the device that a request is about, with its spec sheet and the stored run on it
//! that the prediction can be based on.

use candle_meter_analysis::forecast::Profile;
use candle_meter_analysis::{CPU, Device};
use candle_meter_input::Error;

use super::request::{PredictionRequest, nothing_to_predict};
use crate::network::Framework;
use crate::predictor::Predictor;

/// CUDA's context and libraries take about this much of a GPU's memory.
const CUDA_CONTEXT_BYTES: f64 = (512 << 20) as f64;

pub(super) struct Target<'a> {
    /// The name in its spec sheet, or else `given_name`.
    pub(super) name: String,
    /// The name as the user or the run spells it.
    given_name: String,
    /// `None` for a device that is known only from a run on it.
    pub(super) spec_sheet: Option<Device>,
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
        let spec_sheet = match predictor.spec_sheet(given_name) {
            Ok(device) => Some(device),
            Err(_) if profiles.iter().any(|run| run.identity.device == given_name) => None,
            Err(unknown) => return Err(unknown),
        };
        let name = spec_sheet.as_ref().map_or(given_name, |sheet| &sheet.name);
        let is_same_device = |other_name: &str| {
            let sheets = predictor
                .spec_sheet(other_name)
                .ok()
                .zip(spec_sheet.as_ref());
            other_name == name || sheets.is_some_and(|(other, own)| other.has_same_speed(own))
        };
        let run = profiles.iter().rfind(|run| {
            is_same_device(&run.identity.device)
                && request.framework() == Framework::Candle
                && request.dtype.is_none_or(|dtype| dtype == run.dtype)
                && (request.model.is_some()
                    || latest.is_some_and(|latest| run.is_same_model(latest)))
        });
        Ok(Self {
            name: name.to_owned(),
            given_name: given_name.to_owned(),
            spec_sheet,
            run,
        })
    }

    /// Its spec sheet, or the error that names the nearest known GPUs.
    pub(super) fn required_spec_sheet(&self, predictor: &Predictor) -> Result<Device, Error> {
        let known = self.spec_sheet.clone();
        known.map_or_else(|| predictor.spec_sheet(&self.name), Ok)
    }

    /// The memory that a step may use. `host_bytes` counts only for the CPU of this machine.
    pub(super) fn available_bytes(
        &self,
        predictor: &Predictor,
        host_bytes: Option<u64>,
    ) -> Option<f64> {
        let device = self.spec_sheet.as_ref()?;
        if device.is_cpu() {
            let is_here = self
                .run
                .is_none_or(|run| run.identity.processor == predictor.processor);
            return host_bytes.filter(|_| is_here).map(|bytes| bytes as f64);
        }
        Some(predictor.usable_bytes(&self.given_name, device)? - CUDA_CONTEXT_BYTES)
    }
}
