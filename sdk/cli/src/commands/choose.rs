//! `choose`: predicts a workload on every machine that has a price, and ranks the machines.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use candle_meter_energy::{GridChoice, Setting};
use candle_meter_predict::{Goal, Prior, Search, TimeModels};
use clap::{ArgGroup, Args};

use crate::args::parse;
use crate::args::timings::TimingArgs;
use crate::args::workload::WorkloadArgs;
use crate::error::Error;
use crate::output::OutputArgs;

const MACHINES: &str = "Machines";

#[derive(Args)]
#[command(group(ArgGroup::new("subject").args(["runs", "model"]).required(true).multiple(true)))]
pub(crate) struct Choose {
    /// Recorded runs to base the prediction on. Without --model, the last one is the workload
    #[arg(value_name = "RUN")]
    runs: Vec<PathBuf>,
    #[command(flatten)]
    workload: WorkloadArgs,

    /// Only machines that would finish within this time, such as 8h
    #[arg(long, help_heading = MACHINES, value_name = "TIME", value_parser = parse::duration)]
    deadline: Option<Duration>,
    /// Only machines on which the whole run would cost at most this much
    #[arg(long, help_heading = MACHINES, value_name = "USD", value_parser = parse::usd)]
    budget: Option<f64>,
    /// Only these providers: gcp, vertex, aws, azure, or one from --prices
    #[arg(long, help_heading = MACHINES, value_name = "NAME,...", value_delimiter = ',')]
    provider: Vec<String>,
    /// Only these regions
    #[arg(long, help_heading = MACHINES, value_name = "NAME,...", value_delimiter = ',')]
    region: Vec<String>,
    /// Only machines with these GPU models
    #[arg(long, help_heading = MACHINES, value_name = "NAME,...", value_delimiter = ',')]
    gpu: Vec<String>,
    /// Only machines with at most this many GPUs. Give 1 if your program uses only one
    #[arg(long, help_heading = MACHINES, value_name = "N")]
    max_gpus: Option<u32>,
    /// Only on-demand prices, not spot prices
    #[arg(long, help_heading = MACHINES)]
    no_spot: bool,
    /// Add prices from your own CSV file, a SkyPilot catalog or Cloud Billing SKUs. Can be repeated
    #[arg(long, help_heading = MACHINES, value_name = "FILE")]
    prices: Vec<PathBuf>,
    /// What to rank by: cost, time, emissions or utilization
    #[arg(long, help_heading = MACHINES, default_value_t)]
    by: Goal,

    #[command(flatten)]
    timing: TimingArgs,
    #[command(flatten, next_help_heading = None)]
    output: OutputArgs,
}

impl Choose {
    pub(crate) fn run(self) -> Result<ExitCode, Error> {
        let mut predictor = self.timing.open_predictor(None)?;
        let framework = self.workload.framework;
        let runs = self
            .timing
            .load_into(&mut predictor, &self.runs, framework)?;
        let search = Search {
            question: self.workload.request()?,
            providers: self.provider,
            regions: self.region,
            gpus: self.gpu,
            max_gpus: self.max_gpus,
            avoids_spot: self.no_spot,
            deadline_s: self.deadline.map(|time| time.as_secs_f64()),
            budget_usd: self.budget,
            goal: self.by,
        };
        let mut time_models = TimeModels::new(&predictor, Prior::built_in());
        let prices = parse::price_files(&self.prices)?;
        let ranking = search.rank(&prices, &mut time_models, &runs, g_per_kwh)?;
        self.output.print(&ranking)?;
        Ok(ExitCode::from(u8::from(ranking.shapes.is_empty())))
    }
}

/// A cloud region's carbon intensity, if it is known.
fn g_per_kwh(region: &str) -> Option<f64> {
    let choice = GridChoice {
        region: Some(Setting::new("", region)),
        ..GridChoice::default()
    };
    let grid = choice.resolve(jiff::Timestamp::now(), None).ok()?;
    Some(grid.intensity.g_per_kwh)
}
