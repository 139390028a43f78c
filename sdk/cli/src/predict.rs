use std::path::{Path, PathBuf};

use candle_meter_predict::{Framework, PredictionRequest, Predictor, Prior, Table, Timers};
use candle_meter_record::{Host, files};
use clap::{ArgGroup, Args, value_parser};

use crate::error::Error;
use crate::lessons::TimingArgs;
use crate::output::{Format, Output, check, deliver, deliver_text, json};
use crate::tell::tell;
use crate::work::{HEADING, Work};

#[derive(Args)]
#[command(group(ArgGroup::new("question").args(["model", "batch", "seq", "steps", "dtype", "optimizer", "forward_only"]).multiple(true).conflicts_with("table")))]
pub(crate) struct Predict {
    /// Runs to learn from. With no --model, the question is about the last one's model
    #[arg(value_name = "RUN")]
    runs: Vec<PathBuf>,
    #[command(flatten)]
    work: Work,
    /// Such as A100-80GB, "Tesla T4" or cpu [default: the run's, or cpu]
    #[arg(long, help_heading = HEADING, group = "question", value_name = "NAME", alias = "device")]
    gpu: Option<String>,
    /// Samples in an epoch
    #[arg(long, help_heading = HEADING, group = "question", value_name = "N", value_parser = value_parser!(u64).range(1..))]
    samples: Option<u64>,
    /// Epochs in the run
    #[arg(long, help_heading = HEADING, group = "question", value_name = "N", value_parser = value_parser!(u64).range(1..), conflicts_with = "steps", requires = "samples")]
    epochs: Option<u64>,
    /// Predict each row of this CSV file of steps or operators instead. Its text is CSV
    #[arg(long, help_heading = HEADING, value_name = "FILE", conflicts_with = "runs")]
    table: Option<PathBuf>,
    #[command(flatten)]
    lessons: TimingArgs,
    /// Save all that was learnt
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

impl Predict {
    pub(crate) fn run(self) -> Result<(), Error> {
        self.save.iter().for_each(|path| files::protect(path));
        self.output.file().map(check).transpose()?;
        if let Some((source, target)) = self.lessons.predictor.as_ref().zip(self.save.as_ref())
            && target.exists()
            && !files::is_same(source, target)
        {
            return Err(Error::WouldReplacePredictor(target.clone()));
        }
        let mut predictor = self.lessons.open(self.save.as_deref())?;
        self.lessons
            .teach(&mut predictor, &self.runs, self.work.framework)?;
        let asks = self.work.is_given()
            || self.gpu.is_some()
            || self.samples.is_some()
            || self.output.file().is_some();
        let only_saves = self.save.is_some() && self.runs.is_empty() && !asks;
        match &self.table {
            Some(path) => self.predict_table(path, &predictor)?,
            None if only_saves => {}
            None => self.answer(&mut predictor)?,
        }
        Ok(self.save.map_or(Ok(()), |path| predictor.save(&path))?)
    }

    fn predict_table(&self, path: &Path, predictor: &Predictor) -> Result<(), Error> {
        let table = Table::read(
            path,
            &predictor.gpus,
            self.work.framework.unwrap_or(Framework::Pytorch),
        )?;
        let mut timers = Timers::new(predictor, Prior::built_in());
        let predictions = table.predict(&mut timers)?;
        timers.notes().iter().for_each(|note| tell!("note: {note}"));
        match self.output.format() {
            Format::Text => deliver(self.output.file(), |output| {
                Ok(table.write_csv(&predictions, output)?)
            }),
            Format::Json => deliver_text(self.output.file(), &json(&table.to_json(&predictions))?),
        }
    }

    fn answer(&self, predictor: &mut Predictor) -> Result<(), Error> {
        let question = PredictionRequest {
            device: self.gpu.clone(),
            samples: self.samples,
            epochs: self.epochs,
            ..self.work.question()?
        };
        for dtype in question.calibrations(&Timers::new(predictor, Prior::built_in()))? {
            tell!(
                "Timing candle's operators in {dtype} on this processor, which takes a few seconds. --save keeps them."
            );
            if cfg!(debug_assertions) {
                tell!("warning: this is a debug build, whose times are not those of a release");
            }
            predictor.learn_calibration(&candle_meter_calibrate::sweep_processor(dtype)?);
        }
        let prediction = question.answer(
            &mut Timers::new(predictor, Prior::built_in()),
            Host::allowed_memory_bytes_here(),
        )?;
        self.output.deliver(&prediction)
    }
}
