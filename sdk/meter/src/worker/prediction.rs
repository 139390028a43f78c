//! The forecaster of a live run, and the file that carries what it learns to the next.

use std::path::PathBuf;

use candle_meter_analysis::forecast::{ForecastUpdate, Forecaster, Profiles};
use candle_meter_record::Record;

use crate::Error;
use crate::settings::Settings;
use crate::warning::Warning;

#[derive(Default)]
pub(crate) struct Prediction {
    earlier: Profiles,
    /// Where to save. Only the first rank does.
    file: Option<PathBuf>,
    forecaster: Option<Forecaster>,
}

impl Prediction {
    pub(crate) fn new(settings: &Settings) -> Result<Self, Error> {
        let Some(path) = &settings.predictor else {
            return Ok(Self::default());
        };
        let earlier = Profiles::open_or_new(path).map_err(|error| {
            let expected =
                format!("a saved predictor, or a file that does not exist yet ({error})");
            Error::expected(
                "predictor (CANDLE_METER_PREDICTOR)",
                path.display(),
                &expected,
            )
        })?;
        // The program may change its directory before the run ends.
        let file = std::path::absolute(path).unwrap_or(path.clone());
        Ok(Self {
            earlier,
            file: Some(file).filter(|_| settings.job.job.rank == 0),
            forecaster: None,
        })
    }

    pub(super) fn take(&mut self, record: &Record) -> ForecastUpdate {
        if let Record::Run(run) = record {
            let earlier = std::mem::take(&mut self.earlier).for_run(run);
            self.forecaster = Some(Forecaster::new(run, earlier));
        }
        self.forecaster
            .as_mut()
            .map(|forecaster| forecaster.take(record))
            .unwrap_or_default()
    }

    pub(super) fn save(&mut self) -> Option<Warning> {
        let (file, profile) = (self.file.take()?, self.forecaster.take()?.into_profile()?);
        let mut learnt = Profiles::default();
        learnt.keep(profile);
        learnt.save(&file).err().map(Warning::PredictorFile)
    }
}
