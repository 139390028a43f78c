use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use candle_meter_energy::{GridChoice, Setting};
use candle_meter_predict::{
    Dtype, Framework, Goal, Network, Optimizer, Prior, Question, Search, Timers,
};
use clap::{ArgGroup, Args, value_parser};

use crate::error::Error;
use crate::lessons::Lessons;
use crate::output::Output;
use crate::values::{duration, prices, usd};

const WORK: &str = "The work";
const MACHINES: &str = "Which machines";

#[derive(Args)]
#[command(group(ArgGroup::new("subject").required(true).multiple(true)))]
pub(crate) struct Choose {
    /// Runs to learn from. With no --model, the work is that of the last
    #[arg(group = "subject", value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// A Hugging Face config.json or its folder, or a JSON list of layers
    #[arg(long, group = "subject", help_heading = WORK, value_name = "FILE")]
    model: Option<PathBuf>,
    /// Steps in the run [default: those that the run planned]
    #[arg(long, help_heading = WORK, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    steps: Option<u64>,
    /// Samples in a step, on all the GPUs together
    #[arg(long, help_heading = WORK, value_name = "N")]
    batch: Option<u64>,
    /// Tokens in a sample
    #[arg(long, help_heading = WORK, value_name = "N")]
    seq: Option<u64>,
    /// f32, tf32, f16, bf16 or f64 [default: the run's, or f32]
    #[arg(long, help_heading = WORK)]
    dtype: Option<Dtype>,
    /// none, sgd, adam, adamw, rmsprop, adagrad or adadelta [default: adamw]
    #[arg(long, help_heading = WORK)]
    optimizer: Option<Optimizer>,
    /// With no backward pass
    #[arg(long, help_heading = WORK, conflicts_with = "optimizer")]
    forward_only: bool,
    /// Whose operators to count: candle or pytorch [default: candle]
    #[arg(long, help_heading = WORK)]
    framework: Option<Framework>,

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
    lessons: Lessons,
    #[command(flatten, next_help_heading = None)]
    output: Output,
}

impl Choose {
    pub(crate) fn run(self) -> Result<ExitCode, Error> {
        let mut predictor = self.lessons.open(None)?;
        let runs = self
            .lessons
            .teach(&mut predictor, &self.runs, self.framework)?;
        let search = Search {
            question: Question {
                model: self.model.as_deref().map(Network::read).transpose()?,
                batch: self.batch,
                seq: self.seq,
                dtype: self.dtype,
                framework: self.framework,
                optimizer: self.optimizer,
                is_forward_only: self.forward_only,
                steps: self.steps,
                ..Question::default()
            },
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
        self.output.deliver(
            &ranking,
            self.model
                .iter()
                .chain(&self.prices)
                .chain(self.lessons.files()),
        )?;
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
