//! What a predictor learns from.

use std::path::{Path, PathBuf};

use candle_meter_predict::{Framework, Predictor, Table};
use candle_meter_record::Host;
use candle_meter_report::StoredRun;
use clap::Args;

use crate::error::Error;
use crate::tell::tell;

const LEARN: &str = "What to learn from, beside the runs";

#[derive(Args)]
pub(crate) struct TimingArgs {
    /// A CSV file of steps or operators, with measured times in a column `ms`. It may be given several times
    #[arg(long, help_heading = LEARN, value_name = "FILE")]
    timings: Vec<PathBuf>,
    /// The spec sheets of further GPUs, in CSV
    #[arg(long, help_heading = LEARN, value_name = "FILE")]
    gpus: Option<PathBuf>,
    /// What was saved earlier
    #[arg(long, help_heading = LEARN, value_name = "FILE")]
    pub(crate) predictor: Option<PathBuf>,
}

impl TimingArgs {
    /// What is at `save` already is added to, not replaced.
    pub(crate) fn open(&self, save: Option<&Path>) -> Result<Predictor, Error> {
        let mut predictor = match (&self.predictor, save) {
            (Some(path), _) => Predictor::open(path)?,
            (None, Some(path)) => Predictor::open_or_new(path)?,
            (None, None) => Predictor::default(),
        };
        predictor.processor = Some(Host::here(candle_meter_calibrate::threads()).processor());
        self.gpus
            .iter()
            .try_for_each(|path| predictor.gpus.add_file(path))?;
        Ok(predictor)
    }

    /// Returns the runs. `framework` is for the rows of tables that name none.
    pub(crate) fn teach(
        &self,
        predictor: &mut Predictor,
        runs: &[PathBuf],
        framework: Option<Framework>,
    ) -> Result<Vec<StoredRun>, Error> {
        for path in &self.timings {
            let table = Table::read(
                path,
                &predictor.gpus,
                framework.unwrap_or(Framework::Pytorch),
            )?;
            predictor.learn_timings(&table.timings()?);
        }
        let mut learnt = Vec::new();
        for path in runs {
            let run = StoredRun::open(path)?;
            let (summary, label) = (&run.first().summary, run.first().run.label());
            if !path.ends_with(label) && path.is_dir() {
                tell!("note: {} stands for the run {label:?}", path.display());
            }
            for damage in summary
                .findings
                .iter()
                .filter(|finding| finding.code == "damaged-file")
            {
                tell!(
                    "warning: layers may be missing from {label:?}. {}",
                    damage.message
                );
            }
            predictor.learn_run(&run)?;
            learnt.push(run);
        }
        Ok(learnt)
    }
}
