use std::path::{Path, PathBuf};

use candle_meter_energy::{GridChoice, Setting};
use candle_meter_record::{RunReader, find_run_file};
use candle_meter_report::Summarizer;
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
    pub(crate) fn read(&self) -> impl Iterator<Item = Result<Summarizer, Error>> {
        self.paths.iter().map(|path| self.read_one(path))
    }

    fn read_one(&self, path: &Path) -> Result<Summarizer, Error> {
        let setting = |flag, value: &Option<String>| Some(Setting::new(flag, value.as_ref()?));
        let choice = GridChoice {
            country: setting("--country", &self.country),
            region: setting("--region", &self.region),
            intensity: setting("--intensity", &self.intensity),
            pue: setting("--pue", &self.pue),
        };
        let mut reader = RunReader::open(&find_run_file(path)?)?;
        if choice != GridChoice::default() {
            let run = reader.run();
            reader.set_grid(choice.resolve(run.started, run.grid.as_ref())?);
        }
        Ok(Summarizer::read(reader)?)
    }
}
