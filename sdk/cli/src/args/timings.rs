//! The flags of `predict` and `choose` that supply measured times, and the code that loads those
//! times and the runs into a predictor.

use std::path::{Path, PathBuf};

use candle_meter_predict::{Framework, Predictor, Table};
use candle_meter_record::{Finding, FindingCode, Host};
use candle_meter_report::StoredRun;
use clap::Args;

use super::runs::open_run;
use crate::error::Error;
use crate::stderr::log;

const TIMINGS: &str = "Measurements to use in addition to the runs";

#[derive(Args)]
pub(crate) struct TimingArgs {
    /// A CSV file of steps or operators, with their measured times in a column `ms`. Can be repeated
    #[arg(long, help_heading = TIMINGS, value_name = "FILE")]
    timings: Vec<PathBuf>,
    /// A CSV file with the specifications of additional GPUs
    #[arg(long, help_heading = TIMINGS, value_name = "FILE")]
    gpus: Option<PathBuf>,
    /// Start from a predictor that `predict --save` wrote
    #[arg(long, help_heading = TIMINGS, value_name = "FILE")]
    pub(crate) predictor: Option<PathBuf>,
}

impl TimingArgs {
    /// Opens the predictor of `--predictor`, or else the one at `save`, so that saving adds to it.
    pub(crate) fn open_predictor(&self, save: Option<&Path>) -> Result<Predictor, Error> {
        let mut predictor = match (&self.predictor, save) {
            (Some(path), _) => Predictor::open(path)?,
            (None, Some(path)) => Predictor::open_or_new(path)?,
            (None, None) => Predictor::default(),
        };
        predictor.host = Some(Host::here(candle_meter_calibrate::threads()));
        if let Some(path) = &self.gpus {
            predictor.gpus.add_file(path)?;
        }
        Ok(predictor)
    }

    /// Adds the `--timings` files and the `runs` to `predictor`, and returns the opened runs.
    /// `framework` applies to the rows of those files that name none.
    pub(crate) fn load_into(
        &self,
        predictor: &mut Predictor,
        runs: &[PathBuf],
        framework: Option<Framework>,
    ) -> Result<Vec<StoredRun>, Error> {
        let framework = framework.unwrap_or(Framework::Pytorch);
        for path in &self.timings {
            let table = Table::read(path, &predictor.gpus, framework)?;
            predictor.learn_timings(&table.timings()?);
        }
        let mut opened = Vec::new();
        for path in runs {
            let run = open_run(path)?;
            let (summary, label) = (&run.first().summary, run.first().run.label());
            for Finding { code, message, .. } in &summary.findings {
                if *code == FindingCode::DamagedFile {
                    log!("warning: layers may be missing from {label:?}. {message}");
                }
            }
            predictor.learn_run(&run)?;
            opened.push(run);
        }
        Ok(opened)
    }
}
