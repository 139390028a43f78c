use std::path::PathBuf;

use candle_meter_formats::codecarbon::{self, Row};
use clap::{Args, ValueEnum};

use crate::error::Error;
use crate::output::{STANDARD_OUTPUT, deliver};
use crate::runs::Runs;

#[derive(Args)]
pub(crate) struct Export {
    /// The format
    #[arg(long, value_enum, ignore_case = true)]
    to: Target,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    runs: Runs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Target {
    /// A row of emissions.csv for each run. A file that exists is added to, under its own header
    Codecarbon,
}

impl Export {
    pub(crate) fn run(self) -> Result<(), Error> {
        match self.to {
            Target::Codecarbon => self.codecarbon(),
        }
    }

    fn codecarbon(self) -> Result<(), Error> {
        let rows = self.runs.read().map(|run| {
            let run = run?;
            let summary = run.summary();
            if summary.energy.total_j.is_none() {
                return Err(Error::NoEnergy(summary.name));
            }
            if !summary.complete {
                eprintln!(
                    "warning: the run {:?} is incomplete, and its row covers only what it recorded",
                    summary.name
                );
            }
            let gaps = ["energy-gap", "no-gpu-energy"];
            for gap in summary
                .findings
                .iter()
                .filter(|finding| gaps.contains(&&*finding.code))
            {
                eprintln!(
                    "warning: the row of the run {:?} lacks some energy: see its report's {}",
                    summary.name, gap.code
                );
            }
            Ok(Row::new(run.run(), &summary))
        });
        let rows = rows.collect::<Result<Vec<_>, _>>()?;
        let Some(path) = self.output else {
            let table = codecarbon::table(&rows);
            return deliver(
                &table.map_err(|error| Error::Append(STANDARD_OUTPUT.into(), error))?,
                None,
            );
        };
        match codecarbon::append(&path, &rows) {
            Ok(added) if added < rows.len() => {
                let known = rows.len() - added;
                eprintln!(
                    "warning: runs that {} has already are left as they are: {known}",
                    path.display()
                );
                Ok(())
            }
            Ok(_) => Ok(()),
            Err(error) => Err(Error::Append(path, error)),
        }
    }
}
