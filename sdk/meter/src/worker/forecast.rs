//! The forecaster of a live run, and the predictor file that passes its timings on to later runs.

use std::path::PathBuf;

use candle_meter_analysis::forecast::{ForecastUpdate, Forecaster, Profiles};
use candle_meter_record::Record;

use crate::config::Settings;
use crate::error::Error;
use crate::warning::Warning;

#[derive(Default)]
pub(crate) struct LiveForecast {
    earlier: Profiles,
    /// Where to save the timings. Only rank 0 does.
    file: Option<PathBuf>,
    forecaster: Option<Forecaster>,
}

impl LiveForecast {
    pub(crate) fn new(settings: &Settings) -> Result<Self, Error> {
        let Some(path) = &settings.predictor else {
            return Ok(Self::default());
        };
        let earlier = Profiles::open_or_new(path).map_err(|error| {
            let expected =
                format!("a saved predictor, or a file that does not exist yet ({error})");
            let setting = "predictor (CANDLE_METER_PREDICTOR)";
            Error::expected(setting, path.display(), &expected)
        })?;
        // The program may change its directory before the run ends.
        let file = std::path::absolute(path).unwrap_or(path.clone());
        Ok(Self {
            earlier,
            file: Some(file).filter(|_| settings.job.job.rank == 0),
            forecaster: None,
        })
    }

    pub(super) fn update(&mut self, record: &Record) -> ForecastUpdate {
        if let Record::Run(run) = record {
            let earlier = std::mem::take(&mut self.earlier).for_run(run);
            self.forecaster = Some(Forecaster::new(run, earlier));
        }
        self.forecaster
            .as_mut()
            .map(|forecaster| forecaster.add(record))
            .unwrap_or_default()
    }

    pub(super) fn save(&mut self) -> Option<Warning> {
        let (file, profile) = (self.file.take()?, self.forecaster.take()?.into_profile()?);
        let mut profiles = Profiles::default();
        profiles.keep(profile);
        profiles.save(&file).err().map(Warning::PredictorFile)
    }
}
