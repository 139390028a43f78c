use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use candle_meter_energy::{GridChoice, Setting};
use candle_meter_predict::{Goal, Prior, Search, Timers};
use clap::{ArgGroup, Args};

use crate::error::Error;
use crate::lessons::TimingArgs;
use crate::output::Output;
use crate::values::{duration, prices, usd};
use crate::work::Work;

const MACHINES: &str = "Which machines";

#[derive(Args)]
#[command(group(ArgGroup::new("subject").args(["runs", "model"]).required(true).multiple(true)))]
pub(crate) struct Choose {
    /// Runs to learn from. With no --model, the work is that of the last
    #[arg(value_name = "RUN")]
    runs: Vec<PathBuf>,
    #[command(flatten)]
    work: Work,

    /// Only those that are done in this time, such as 8h
    #[arg(long, help_heading = MACHINES, value_name = "TIME", value_parser = duration)]
    deadline: Option<Duration>,
    /// Only those that cost no more than this
    #[arg(long, help_heading = MACHINES, value_name = "USD", value_parser = usd)]
    budget: Option<f64>,
    /// Only these of gcp, vertex, aws, azure and those of --prices
    #[arg(long, help_heading = MACHINES, value_name = "NAME,...", value_delimiter = ',')]
    provider: Vec<String>,
    /// Only in these regions
    #[arg(long, help_heading = MACHINES, value_name = "NAME,...", value_delimiter = ',')]
    region: Vec<String>,
    /// Only with these GPUs
    #[arg(long, help_heading = MACHINES, value_name = "NAME,...", value_delimiter = ',')]
    gpu: Vec<String>,
    /// With at most so many. 1 is for a program that cannot use several
    #[arg(long, help_heading = MACHINES, value_name = "N")]
    max_gpus: Option<u32>,
    /// Only on demand
    #[arg(long, help_heading = MACHINES)]
    no_spot: bool,
    /// Your own CSV file, a SkyPilot catalog or Cloud Billing's SKUs. It may be given several times
    #[arg(long, help_heading = MACHINES, value_name = "FILE")]
    prices: Vec<PathBuf>,
    /// What to rank by: cost, time, emissions or utilization
    #[arg(long, help_heading = MACHINES, default_value_t)]
    by: Goal,

    #[command(flatten)]
    lessons: TimingArgs,
    #[command(flatten, next_help_heading = None)]
    output: Output,
}

impl Choose {
    pub(crate) fn run(self) -> Result<ExitCode, Error> {
        let mut predictor = self.lessons.open(None)?;
        let runs = self
            .lessons
            .teach(&mut predictor, &self.runs, self.work.framework)?;
        let search = Search {
            question: self.work.question()?,
            providers: self.provider,
            regions: self.region,
            gpus: self.gpu,
            max_gpus: self.max_gpus,
            avoids_spot: self.no_spot,
            deadline_s: self.deadline.map(|time| time.as_secs_f64()),
            budget_usd: self.budget,
            goal: self.by,
        };
        let mut timers = Timers::new(&predictor, Prior::built_in());
        let ranking = search.rank(&prices(&self.prices)?, &mut timers, &runs, g_per_kwh)?;
        self.output.deliver(&ranking)?;
        Ok(ExitCode::from(u8::from(ranking.shapes.is_empty())))
    }
}

fn g_per_kwh(region: &str) -> Option<f64> {
    let choice = GridChoice {
        region: Some(Setting::new("", region)),
        ..GridChoice::default()
    };
    Some(
        choice
            .resolve(jiff::Timestamp::now(), None)
            .ok()?
            .intensity
            .g_per_kwh,
    )
}
