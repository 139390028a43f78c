use std::path::PathBuf;

use candle_meter_energy::{GridChoice, Setting};
use candle_meter_record::Run;
use candle_meter_report::StoredRun;
use clap::Args;

use crate::error::Error;

const ELSEWHERE: &str = "As if the run had been elsewhere";

/// The runs that a command is about.
#[derive(Args)]
pub(crate) struct Runs {
    /// A run folder, or a folder of runs, meaning its newest
    #[arg(value_name = "RUN", required = true)]
    paths: Vec<PathBuf>,
    /// A country, such as FR, FRA or France
    #[arg(long, help_heading = ELSEWHERE)]
    country: Option<String>,
    /// A cloud's region, a state or a province, such as gcp:europe-west9 or usa:texas
    #[arg(long, help_heading = ELSEWHERE)]
    region: Option<String>,
    /// Grams of CO2e per kWh, or a CSV file of them by the hour
    #[arg(long, help_heading = ELSEWHERE, value_name = "NUMBER|FILE", allow_negative_numbers = true)]
    intensity: Option<String>,
    /// The building's energy over its computers'
    #[arg(long, help_heading = ELSEWHERE, allow_negative_numbers = true)]
    pue: Option<String>,
}

impl Runs {
    pub(crate) fn read(&self) -> Result<Vec<StoredRun>, Error> {
        let setting = |flag, value: &Option<String>| Some(Setting::new(flag, value.as_ref()?));
        let choice = GridChoice {
            country: setting("--country", &self.country),
            region: setting("--region", &self.region),
            intensity: setting("--intensity", &self.intensity),
            pue: setting("--pue", &self.pue),
        };
        let regrid = |run: &Run| match choice == GridChoice::default() {
            true => Ok(None),
            false => Ok(Some(choice.resolve(run.started, run.grid.as_ref())?)),
        };
        self.paths
            .iter()
            .map(|path| StoredRun::read(path, regrid))
            .collect()
    }
}
