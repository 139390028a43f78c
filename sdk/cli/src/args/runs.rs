//! Opens the `RUN` arguments. Those of `report` and `export` have flags that recalculate emissions.

use std::path::{Path, PathBuf};

use candle_meter_energy::{GridChoice, Setting};
use candle_meter_record::Run;
use candle_meter_report::StoredRun;
use clap::Args;

use crate::error::Error;
use crate::stderr::log;

const EMISSIONS: &str = "Recalculate emissions";

/// Opens a run for a command whose output does not name it, and says which it is if `path` is a folder of runs.
pub(crate) fn open_run(path: &Path) -> Result<StoredRun, Error> {
    let run = StoredRun::open(path)?;
    if run.path() != path {
        log!("note: using the run {:?} from {}", run.id(), path.display());
    }
    Ok(run)
}

#[derive(Args)]
pub(crate) struct RunArgs {
    /// A run folder. For a folder of runs, the newest run is used
    #[arg(value_name = "RUN", required = true)]
    paths: Vec<PathBuf>,
    /// Use the carbon intensity of this country, such as FR, FRA or France
    #[arg(long, help_heading = EMISSIONS)]
    country: Option<String>,
    /// Use the carbon intensity of this cloud region, state or province, such as gcp:europe-west9 or usa:texas
    #[arg(long, help_heading = EMISSIONS)]
    region: Option<String>,
    /// The carbon intensity in grams of CO2e per kWh, or a CSV file of hourly values
    #[arg(long, help_heading = EMISSIONS, value_name = "NUMBER|FILE", allow_negative_numbers = true)]
    intensity: Option<String>,
    /// Power usage effectiveness: the data centre's total energy divided by that of its computers
    #[arg(long, help_heading = EMISSIONS, allow_negative_numbers = true)]
    pue: Option<String>,
}

impl RunArgs {
    pub(crate) fn read(&self) -> Result<Vec<StoredRun>, Error> {
        let setting = |flag, value: &Option<String>| Some(Setting::new(flag, value.as_ref()?));
        let choice = GridChoice {
            country: setting("--country", &self.country),
            region: setting("--region", &self.region),
            intensity: setting("--intensity", &self.intensity),
            pue: setting("--pue", &self.pue),
        };
        let new_grid = |run: &Run| match choice == GridChoice::default() {
            true => Ok(None),
            false => Ok(Some(choice.resolve(run.started, run.grid.as_ref())?)),
        };
        let read = |path: &PathBuf| StoredRun::read(path, new_grid);
        self.paths.iter().map(read).collect()
    }
}
