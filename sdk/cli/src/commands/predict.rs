//! `predict`: loads runs and timings into a predictor, and predicts one workload or each row of a
//! table. It times this processor first if the prediction needs that.

use std::path::{Path, PathBuf};

use candle_meter_predict::{Framework, PredictionRequest, Predictor, Prior, Table, TimeModels};
use candle_meter_record::{Host, files};
use clap::{ArgGroup, Args, value_parser};

use crate::args::timings::TimingArgs;
use crate::args::workload::{WORKLOAD, WorkloadArgs};
use crate::error::Error;
use crate::output::{self, Format, OutputArgs};
use crate::stderr::log;

#[derive(Args)]
#[command(group(ArgGroup::new("request").args(["model", "batch", "seq", "steps", "dtype", "optimizer", "forward_only"]).multiple(true).conflicts_with("table")))]
pub(crate) struct Predict {
    /// Recorded runs to base the prediction on. Without --model, the last one's model is predicted
    #[arg(value_name = "RUN")]
    runs: Vec<PathBuf>,
    #[command(flatten)]
    workload: WorkloadArgs,
    /// The device to predict for, such as A100-80GB, "Tesla T4" or cpu [default: that of RUN, or cpu]
    #[arg(long, help_heading = WORKLOAD, group = "request", value_name = "NAME", alias = "device")]
    gpu: Option<String>,
    /// The number of samples per epoch
    #[arg(long, help_heading = WORKLOAD, group = "request", value_name = "N", value_parser = value_parser!(u64).range(1..))]
    samples: Option<u64>,
    /// The number of epochs
    #[arg(long, help_heading = WORKLOAD, group = "request", value_name = "N", value_parser = value_parser!(u64).range(1..), conflicts_with = "steps", requires = "samples")]
    epochs: Option<u64>,
    /// Predict each row of this CSV file of steps or operators instead. The text output is then CSV
    #[arg(long, help_heading = WORKLOAD, value_name = "FILE", conflicts_with = "runs")]
    table: Option<PathBuf>,
    #[command(flatten)]
    timing: TimingArgs,
    /// Save the predictor, with all its measurements, for later use with --predictor
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    #[command(flatten)]
    output: OutputArgs,
}

impl Predict {
    pub(crate) fn run(self) -> Result<(), Error> {
        self.save.iter().for_each(|path| files::protect(path));
        self.output.file().map(output::check_writable).transpose()?;
        if let Some((source, target)) = self.timing.predictor.as_ref().zip(self.save.as_ref())
            && target.exists()
            && !files::is_same(source, target)
        {
            return Err(Error::WouldReplacePredictor(target.clone()));
        }
        let mut predictor = self.timing.open_predictor(self.save.as_deref())?;
        self.timing
            .load_into(&mut predictor, &self.runs, self.workload.framework)?;
        let wants_prediction = self.workload.is_given()
            || self.gpu.is_some()
            || self.samples.is_some()
            || self.output.file().is_some();
        let only_saves = self.save.is_some() && self.runs.is_empty() && !wants_prediction;
        match &self.table {
            Some(path) => self.predict_table(path, &predictor)?,
            None if only_saves => {}
            None => self.predict_workload(&mut predictor)?,
        }
        Ok(self.save.map_or(Ok(()), |path| predictor.save(&path))?)
    }

    fn predict_table(&self, path: &Path, predictor: &Predictor) -> Result<(), Error> {
        let framework = self.workload.framework.unwrap_or(Framework::Pytorch);
        let table = Table::read(path, &predictor.gpus, framework)?;
        let mut time_models = TimeModels::new(predictor, Prior::built_in());
        let predictions = table.predict(&mut time_models)?;
        time_models
            .notes()
            .iter()
            .for_each(|note| log!("note: {note}"));
        let file = self.output.file();
        match self.output.format() {
            Format::Text => output::write(file, |csv| Ok(table.write_csv(&predictions, csv)?)),
            Format::Json => output::write_text(file, &output::json(&table.to_json(&predictions))?),
        }
    }

    fn predict_workload(&self, predictor: &mut Predictor) -> Result<(), Error> {
        let request = PredictionRequest {
            device: self.gpu.clone(),
            samples: self.samples,
            epochs: self.epochs,
            ..self.workload.request()?
        };
        for dtype in request.dtypes_to_calibrate(&TimeModels::new(predictor, Prior::built_in()))? {
            log!(
                "Timing candle's operators in {dtype} on this processor, which takes a few seconds. Use --save to keep the timings."
            );
            if cfg!(debug_assertions) {
                log!("warning: this is a debug build, whose times differ from a release build's");
            }
            predictor.learn_calibration(&candle_meter_calibrate::sweep_cpu(dtype)?);
        }
        let mut time_models = TimeModels::new(predictor, Prior::built_in());
        let prediction = request.answer(&mut time_models, Host::allowed_memory_bytes_here())?;
        self.output.print(&prediction)
    }
}
