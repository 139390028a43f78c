use std::path::PathBuf;

use candle_meter_formats::vertex::Jobs;
use candle_meter_prices::Terms;
use candle_meter_report::{StoredRun, Study};
use clap::Args;
use jiff::Timestamp;

use crate::error::Error;
use crate::output::Output;
use crate::tell::tell;
use crate::values::{prices, usd};

const PRICES: &str = "Prices, in place of those that a run recorded";

#[derive(Args)]
pub(crate) struct Cost {
    /// Run folders. With --vertex, the runs that were made in those jobs
    #[arg(value_name = "RUN", required_unless_present = "vertex")]
    runs: Vec<PathBuf>,
    /// What gcloud or the REST API printed, in JSON: jobs, trials, pipelines, and Cloud Monitoring's replies
    #[arg(long, num_args = 1.., value_name = "FILE")]
    vertex: Vec<PathBuf>,
    /// Until when running jobs are priced, such as 2026-07-30T12:00Z [default: when their file was saved]
    #[arg(long, requires = "vertex", value_name = "TIME")]
    now: Option<Timestamp>,
    /// Such as gcp:a2-highgpu-1g, aws:g5.xlarge or vertex:n1-standard-8+2xT4
    #[arg(long, help_heading = PRICES, value_name = "NAME")]
    machine: Option<String>,
    /// The machine's region [default: us-central1, us-east-1 or eastus]
    #[arg(long, help_heading = PRICES, conflicts_with = "vertex")]
    region: Option<String>,
    /// At the machine's spot price
    #[arg(long, help_heading = PRICES, conflicts_with = "vertex")]
    spot: bool,
    /// The price of one machine
    #[arg(long, help_heading = PRICES, conflicts_with = "vertex", value_name = "USD", value_parser = usd)]
    usd_per_hour: Option<f64>,
    /// The price of electricity
    #[arg(long, help_heading = PRICES, conflicts_with = "vertex", value_name = "USD", value_parser = usd)]
    usd_per_kwh: Option<f64>,
    /// Your own CSV file, a SkyPilot catalog or Cloud Billing's SKUs. It may be given several times
    #[arg(long, help_heading = PRICES, value_name = "FILE")]
    prices: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
}

impl Cost {
    pub(crate) fn run(self) -> Result<(), Error> {
        let prices = prices(&self.prices)?;
        let runs = self.runs.iter().map(|path| StoredRun::open(path));
        let runs = runs.collect::<Result<Vec<_>, _>>()?;
        if let Some(folder) = self.vertex.iter().find(|path| path.is_dir()) {
            return Err(Error::NotAJob(folder.clone()));
        }
        if !self.vertex.is_empty() {
            let mut jobs = Jobs::read(&self.vertex)?;
            runs.iter().for_each(|run| jobs.add_run(run));
            let machine = self
                .machine
                .as_ref()
                .map(|name| prices.find_at("vertex", name, None, false))
                .transpose()?;
            let bill = jobs.bill(&prices, machine.as_ref(), self.now);
            if !self.prices.is_empty() && !bill.uses_a_file {
                tell!(
                    "warning: no price of --prices was used. A row for these jobs needs the provider `vertex`"
                );
            }
            return self.output.deliver(&bill);
        }

        let terms = Terms {
            machine: self.machine.clone(),
            region: self.region.clone(),
            spot: self.spot,
            usd_per_hour: self.usd_per_hour,
            usd_per_kwh: self.usd_per_kwh,
            files: self.prices.clone(),
        };
        let mut study = Study::default();
        for run in &runs {
            let header = &run.first().run;
            let tariff = terms.tariff(&prices, header.tariff.as_ref())?;
            study.add(
                run,
                &tariff.ok_or_else(|| Error::NoPrice(header.label().to_owned()))?,
            );
        }
        self.output.deliver(&study)
    }
}
