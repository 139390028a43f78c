mod codecarbon;
mod optimum;
mod otlp;

use std::path::{Path, PathBuf};

use candle_meter_formats::{perfetto, tables};
use candle_meter_report::StoredRun;
use clap::{Args, ValueEnum};

use self::otlp::Otlp;
use crate::error::Error;
use crate::output::{by_ending, deliver, file};
use crate::runs::Runs;
use crate::tell::tell;

#[derive(Args)]
pub(crate) struct Export {
    /// The format
    #[arg(long, value_enum, ignore_case = true)]
    to: Target,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The one table to write, with --to csv
    #[arg(long, value_enum, ignore_case = true)]
    table: Option<Table>,
    /// With --to optimum: its table or its report [default: by the ending of --output, else csv]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<optimum::Format>,
    #[command(flatten)]
    runs: Runs,
    #[command(flatten)]
    otlp: Otlp,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Target {
    /// A trace for ui.perfetto.dev, with host and device tracks and power counters
    Perfetto,
    /// The table of steps. With a folder for --output, steps.csv and layers.csv in it
    Csv,
    /// Traces and metrics, sent to an OpenTelemetry collector
    Otlp,
    /// A row of emissions.csv for each run. A file that exists is added to, under its own header
    Codecarbon,
    /// A benchmark as optimum-benchmark's inference_results.csv, or as its JSON report
    Optimum,
}

#[derive(Clone, Copy, ValueEnum)]
enum Table {
    /// A row for each step
    Steps,
    /// A row for each layer of each detailed step
    Layers,
}

impl Export {
    pub(crate) fn run(self) -> Result<(), Error> {
        self.refuse_idle_flags()?;
        let (runs, output) = (self.runs.read()?, file(&self.output));
        match self.to {
            Target::Perfetto => deliver(output, |output| perfetto::write(&runs, output)),
            Target::Csv => csv(&runs, self.table, output),
            Target::Otlp => self.otlp.send(&runs),
            Target::Optimum => optimum::export(
                &runs,
                self.format.or_else(|| by_ending(&self.output)),
                output,
            ),
            Target::Codecarbon => codecarbon::export(&runs, output),
        }
    }

    fn refuse_idle_flags(&self) -> Result<(), Error> {
        let idle = match self.to {
            Target::Otlp => self.output.as_ref().map(|_| "--output"),
            _ => self.otlp.given_flag(),
        };
        let idle = idle.or((self.table.is_some() && self.to != Target::Csv).then_some("--table"));
        let idle =
            idle.or((self.format.is_some() && self.to != Target::Optimum).then_some("--format"));
        idle.map_or(Ok(()), |flag| Err(Error::IdleFlag(flag)))
    }
}

fn csv(runs: &[StoredRun], table: Option<Table>, output: Option<&Path>) -> Result<(), Error> {
    let write = |table, output: Option<&Path>| match table {
        Table::Steps => deliver(output, |output| tables::steps(runs, output)),
        Table::Layers => deliver(output, |output| tables::layers(runs, output)),
    };
    let is_a_folder = |path: &&Path| {
        let name = path.to_string_lossy().to_lowercase();
        let is_new_folder = !path.exists() && table.is_none() && !name.ends_with(".csv");
        path.is_dir() || name.ends_with(std::path::is_separator) || is_new_folder
    };
    let Some(folder) = output.filter(is_a_folder) else {
        if table.is_none() {
            tell!("note: these are the steps; --table layers gives the layers");
        }
        return write(table.unwrap_or(Table::Steps), output);
    };
    std::fs::create_dir_all(folder).map_err(|error| Error::Write(folder.into(), error))?;
    let steps = || write(Table::Steps, Some(&folder.join("steps.csv")));
    let layers = || write(Table::Layers, Some(&folder.join("layers.csv")));
    match table {
        Some(Table::Steps) => steps(),
        Some(Table::Layers) => layers(),
        None => steps().and_then(|()| layers()),
    }
}
