//! `export`: writes runs in another tool's format, or sends them to a collector. Perfetto and CSV
//! are handled here, and each other target has a submodule.

mod codecarbon;
mod optimum;
mod otlp;

use std::path::{Path, PathBuf};

use candle_meter_formats::{perfetto, tables};
use candle_meter_report::StoredRun;
use clap::{Args, ValueEnum};

use self::otlp::OtlpArgs;
use crate::args::runs::RunArgs;
use crate::error::Error;
use crate::output;
use crate::stderr::log;

#[derive(Args)]
pub(crate) struct Export {
    /// The format or destination
    #[arg(long, value_enum, ignore_case = true)]
    to: Target,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// With --to csv: write only this table
    #[arg(long, value_enum, ignore_case = true)]
    table: Option<Table>,
    /// With --to optimum: the CSV table or the JSON report [default: from the extension of --output, else csv]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<optimum::Format>,
    #[command(flatten)]
    runs: RunArgs,
    #[command(flatten)]
    otlp: OtlpArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Target {
    /// A trace for ui.perfetto.dev, with host and device tracks and power counters
    Perfetto,
    /// A CSV table of steps. If --output is a folder, steps.csv, layers.csv, operators.csv and shapes.csv
    Csv,
    /// Traces and metrics, sent to an OpenTelemetry collector
    Otlp,
    /// A row of codecarbon's emissions.csv for each run. An existing file is appended to, and keeps its columns
    Codecarbon,
    /// An inference benchmark, as optimum-benchmark's inference_results.csv, or as its JSON report
    Optimum,
}

#[derive(Clone, Copy, ValueEnum)]
enum Table {
    /// A row for each step
    Steps,
    /// A row for each layer of each detailed step
    Layers,
    /// A row for each operator in each layer of each detailed step
    Operators,
    /// A row for each shape of each operator of each detailed step
    Shapes,
}

impl Table {
    fn file_name(self) -> &'static str {
        match self {
            Self::Steps => "steps.csv",
            Self::Layers => "layers.csv",
            Self::Operators => "operators.csv",
            Self::Shapes => "shapes.csv",
        }
    }
}

impl Export {
    pub(crate) fn run(self) -> Result<(), Error> {
        self.refuse_unused_flags()?;
        let (runs, file) = (self.runs.read()?, output::file(&self.output));
        match self.to {
            Target::Perfetto => output::write(file, |writer| perfetto::write(&runs, writer)),
            Target::Csv => csv(&runs, self.table, file),
            Target::Otlp => self.otlp.send(&runs),
            Target::Optimum => {
                optimum::export(&runs, output::format(self.format, &self.output), file)
            }
            Target::Codecarbon => codecarbon::export(&runs, file),
        }
    }

    /// Fails if a flag was given that has no effect on the chosen target.
    fn refuse_unused_flags(&self) -> Result<(), Error> {
        let unused = match self.to {
            Target::Otlp => self.output.as_ref().map(|_| "--output"),
            _ => self.otlp.given_flag(),
        };
        let unused = unused
            .or((self.table.is_some() && self.to != Target::Csv).then_some("--table"))
            .or((self.format.is_some() && self.to != Target::Optimum).then_some("--format"));
        unused.map_or(Ok(()), |flag| Err(Error::UnusedFlag(flag)))
    }
}

/// Writes one table to a file or to standard output, or the tables to a folder.
fn csv(runs: &[StoredRun], table: Option<Table>, path: Option<&Path>) -> Result<(), Error> {
    let write = |table, file: Option<&Path>| match table {
        Table::Steps => output::write(file, |writer| tables::steps(runs, writer)),
        Table::Layers => output::write(file, |writer| tables::layers(runs, writer)),
        Table::Operators => output::write(file, |writer| tables::operators(runs, writer)),
        Table::Shapes => output::write(file, |writer| tables::shapes(runs, writer)),
    };
    let is_a_folder = |path: &&Path| {
        let name = path.to_string_lossy().to_lowercase();
        let is_new_folder = !path.exists() && table.is_none() && !name.ends_with(".csv");
        path.is_dir() || name.ends_with(std::path::is_separator) || is_new_folder
    };
    let Some(folder) = path.filter(is_a_folder) else {
        if table.is_none() {
            log!(
                "note: this is the table of steps. For another, give --table layers, operators or shapes"
            );
        }
        return write(table.unwrap_or(Table::Steps), path);
    };
    std::fs::create_dir_all(folder).map_err(|error| Error::Write(folder.into(), error))?;
    let chosen = match &table {
        Some(table) => std::slice::from_ref(table),
        None => Table::value_variants(),
    };
    (chosen.iter()).try_for_each(|&table| write(table, Some(&folder.join(table.file_name()))))
}
