//! Predicts the time of operators and of whole steps. A [`TimeModel`] does that for one framework
//! on one device, from the prior and from the user's timings there, and [`TimeModels`] caches those
//! models.

mod breakdown;
mod candle;
mod curve;
mod device;

use std::collections::hash_map::Entry;

use candle_meter_analysis::Device;
use candle_meter_analysis::forecast::Profile;
use candle_meter_input::Error;
use candle_meter_record::Estimate;
use rustc_hash::FxHashMap;

pub(crate) use self::breakdown::TimeBreakdown;
pub(crate) use self::candle::CandleModel;
pub(crate) use self::device::TimeModel;
use crate::case::Case;
use crate::network::Framework;
use crate::predictor::Predictor;
use crate::prior::Prior;

/// The time model of each device and framework, fitted when it is first needed.
pub struct TimeModels<'a> {
    pub(crate) predictor: &'a Predictor,
    prior: &'a Prior,
    fitted: FxHashMap<(String, Option<String>, Framework), TimeModel<'a>>,
}

impl<'a> TimeModels<'a> {
    /// Predicts from what `predictor` has learnt, and from `prior` where it has learnt nothing.
    pub fn new(predictor: &'a Predictor, prior: &'a Prior) -> Self {
        Self {
            predictor,
            prior,
            fitted: FxHashMap::default(),
        }
    }

    /// Predicts a case's time in milliseconds.
    pub fn predict(&mut self, case: &Case) -> Result<Estimate, Error> {
        let processor = case
            .device
            .is_cpu()
            .then(|| self.predictor.processor())
            .flatten();
        self.get(&case.device, processor.as_deref(), case.framework)?
            .predict(&case.subject)
    }

    /// For each device, what the predictions so far are based on and where they extrapolate.
    pub fn notes(&self) -> Vec<String> {
        let models = self.fitted.values();
        let mut notes: Vec<_> = models
            .flat_map(|model| [model.basis(), model.extrapolations()].concat())
            .collect();
        notes.sort();
        notes
    }

    /// That of the device on which a run was.
    pub(crate) fn of_run(&mut self, run: &Profile) -> Result<&mut TimeModel<'a>, Error> {
        let device = self
            .predictor
            .spec_sheet(&run.identity.device)
            .unwrap_or_else(|_| run.spec_sheet());
        self.get(
            &device,
            run.identity.processor.as_deref(),
            Framework::Candle,
        )
    }

    /// `processor` tells one CPU from another.
    pub(crate) fn get(
        &mut self,
        device: &Device,
        processor: Option<&str>,
        framework: Framework,
    ) -> Result<&mut TimeModel<'a>, Error> {
        Ok(
            match self
                .fitted
                .entry((device.name.clone(), processor.map(String::from), framework))
            {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let measured = self.predictor.measured_on(device, processor, framework);
                    let candle = (framework == Framework::Candle)
                        .then(|| CandleModel::new(self.prior, self.predictor, device, processor));
                    let mut model =
                        TimeModel::new(self.prior, device, framework, measured, candle)?;
                    let mut all = self.predictor.measured().iter();
                    model.has_unused_timings =
                        measured.is_none() && all.any(|other| other.device.has_same_speed(device));
                    entry.insert(model)
                }
            },
        )
    }
}
