//! `cost`: prices recorded runs, a predicted run, or the jobs that Vertex AI reports.

use std::path::PathBuf;

use candle_meter_analysis::CPU;
use candle_meter_formats::vertex::Jobs;
use candle_meter_predict::{PredictionRequest, Predictor, Prior, TimeModels};
use candle_meter_prices::{PriceSettings, Prices};
use candle_meter_record::Tariff;
use candle_meter_report::{CostReport, StoredRun};
use clap::{ArgGroup, Args, value_parser};
use jiff::Timestamp;

use crate::args::parse;
use crate::args::runs::open_run;
use crate::error::Error;
use crate::output::OutputArgs;
use crate::stderr::log;

const PRICES: &str = "Prices, overriding those that a run recorded";

const PREDICTED: &str = "The cost of a longer or larger run, as `predict` times it";

#[derive(Args)]
#[command(group(ArgGroup::new("predicted").multiple(true).conflicts_with("vertex")))]
pub(crate) struct Cost {
    /// Run folders. With --vertex, the runs that those jobs recorded
    #[arg(value_name = "RUN", required_unless_present = "vertex")]
    runs: Vec<PathBuf>,
    /// JSON files from gcloud or the REST API: Vertex AI jobs, trials and pipelines, and Cloud Monitoring responses
    #[arg(long, num_args = 1.., value_name = "FILE")]
    vertex: Vec<PathBuf>,
    /// Price jobs that are still running up to this time, such as 2026-07-30T12:00Z [default: when their file was saved]
    #[arg(long, requires = "vertex", value_name = "TIME")]
    now: Option<Timestamp>,
    /// The machine type, such as gcp:a2-highgpu-1g, aws:g5.xlarge or vertex:n1-standard-8+2xT4
    #[arg(long, help_heading = PRICES, value_name = "NAME")]
    machine: Option<String>,
    /// The machine's region [default: us-central1, us-east-1 or eastus]
    #[arg(long, help_heading = PRICES, conflicts_with = "vertex")]
    region: Option<String>,
    /// Use the machine's spot price
    #[arg(long, help_heading = PRICES, conflicts_with = "vertex")]
    spot: bool,
    /// The hourly price of one machine
    #[arg(long, help_heading = PRICES, conflicts_with = "vertex", value_name = "USD", value_parser = parse::usd)]
    usd_per_hour: Option<f64>,
    /// The price of electricity per kWh
    #[arg(long, help_heading = PRICES, conflicts_with = "vertex", value_name = "USD", value_parser = parse::usd)]
    usd_per_kwh: Option<f64>,
    /// Add prices from your own CSV file, a SkyPilot catalog or Cloud Billing SKUs. Can be repeated
    #[arg(long, help_heading = PRICES, value_name = "FILE")]
    prices: Vec<PathBuf>,
    /// The number of training steps [default: the number that RUN planned]
    #[arg(long, help_heading = PREDICTED, group = "predicted", value_name = "N", value_parser = value_parser!(u64).range(1..))]
    steps: Option<u64>,
    /// The batch size of each rank
    #[arg(long, help_heading = PREDICTED, group = "predicted", value_name = "N")]
    batch: Option<u64>,
    /// The sequence length
    #[arg(long, help_heading = PREDICTED, group = "predicted", value_name = "N")]
    seq: Option<u64>,
    #[command(flatten)]
    output: OutputArgs,
}

impl Cost {
    pub(crate) fn run(self) -> Result<(), Error> {
        let prices = parse::price_files(&self.prices)?;
        let runs = self.runs.iter().map(|path| open_run(path));
        let runs = runs.collect::<Result<Vec<_>, _>>()?;
        if let Some(folder) = self.vertex.iter().find(|path| path.is_dir()) {
            return Err(Error::VertexFolder(folder.clone()));
        }
        if !self.vertex.is_empty() {
            let mut jobs = Jobs::read(&self.vertex)?;
            runs.iter().for_each(|run| jobs.add_run(run));
            let find_machine = |name| prices.find_with_provider("vertex", name, None, false);
            let machine = self.machine.as_deref().map(find_machine).transpose()?;
            let bill = jobs.bill(&prices, machine.as_ref(), self.now);
            if !self.prices.is_empty() && !bill.uses_price_file {
                log!(
                    "warning: no price from --prices was used. To apply to these jobs, a row must have the provider `vertex`"
                );
            }
            return self.output.print(&bill);
        }

        let terms = PriceSettings {
            machine: self.machine.clone(),
            region: self.region.clone(),
            spot: self.spot,
            usd_per_hour: self.usd_per_hour,
            usd_per_kwh: self.usd_per_kwh,
            files: self.prices.clone(),
        };
        let tariff = |run: &StoredRun| {
            let header = &run.first().run;
            terms
                .tariff(&prices, header.tariff.as_ref())?
                .ok_or_else(|| Error::NoPrice(header.label().to_owned()))
        };
        if let Some(last) = runs
            .last()
            .filter(|_| self.steps.or(self.batch).or(self.seq).is_some())
        {
            return self.price_prediction(&runs, last, &tariff(last)?, &prices);
        }
        let mut costs = CostReport::default();
        for run in &runs {
            costs.add(run, &tariff(run)?);
        }
        self.output.print(&costs)
    }

    /// Predicts the last run's model, on the GPU of `--machine` if that is given.
    fn price_prediction(
        &self,
        runs: &[StoredRun],
        last: &StoredRun,
        tariff: &Tariff,
        prices: &Prices,
    ) -> Result<(), Error> {
        let mut predictor = Predictor::default();
        runs.iter().try_for_each(|run| predictor.learn_run(run))?;
        let machine = self
            .machine
            .as_ref()
            .and_then(|name| prices.find(name, None, self.spot).ok());
        if let Some(machine) = machine.as_ref().filter(|machine| machine.gpu.is_none())
            && last.first().run.device != CPU
        {
            return Err(Error::NoGpu(machine.machine.clone()));
        }
        let request = PredictionRequest {
            device: machine
                .as_ref()
                .and_then(|machine| machine.spec_sheet_name().map(String::from)),
            steps: self.steps,
            batch: self.batch,
            seq: self.seq,
            ..PredictionRequest::default()
        };
        let mut prediction =
            request.answer(&mut TimeModels::new(&predictor, Prior::built_in()), None)?;
        if let Some(name) = self.machine.as_ref().filter(|_| request.device.is_none()) {
            prediction.extrapolations.push(format!(
                "no GPU is known for `{name}`, so the times are those of the run's own device"
            ));
        }
        prediction.price(last, tariff)?;
        self.output.print(&prediction)
    }
}
