use std::path::{Path, PathBuf};

use candle_meter_predict::{
    Dtype, Framework, Network, Optimizer, Predictor, Prior, Question, Table, Timers,
};
use clap::{ArgGroup, Args, value_parser};

use crate::error::Error;
use crate::lessons::Lessons;
use crate::output::{Format, deliver, deliver_text, file, is_one_file, json, refuse_to_overwrite};

const ABOUT: &str = "What to predict";

#[derive(Args)]
#[command(group(ArgGroup::new("question").multiple(true).conflicts_with("table")))]
pub(crate) struct Predict {
    /// Runs to learn from. With no --model, the question is about the last one's model
    #[arg(value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// A Hugging Face config.json or its folder, or a JSON list of layers
    #[arg(long, help_heading = ABOUT, group = "question", value_name = "FILE")]
    model: Option<PathBuf>,
    /// Such as A100-80GB, "Tesla T4" or cpu [default: the run's, or cpu]
    #[arg(long, help_heading = ABOUT, group = "question", value_name = "NAME", alias = "device")]
    gpu: Option<String>,
    /// Samples in a step
    #[arg(long, help_heading = ABOUT, group = "question", value_name = "N")]
    batch: Option<u64>,
    /// Tokens in a sample
    #[arg(long, help_heading = ABOUT, group = "question", value_name = "N")]
    seq: Option<u64>,
    /// f32, tf32, f16, bf16 or f64 [default: the run's, or f32]
    #[arg(long, help_heading = ABOUT, group = "question")]
    dtype: Option<Dtype>,
    /// none, sgd, adam, adamw, rmsprop, adagrad or adadelta [default: adamw]
    #[arg(long, help_heading = ABOUT, group = "question")]
    optimizer: Option<Optimizer>,
    /// With no backward pass
    #[arg(long, help_heading = ABOUT, group = "question", conflicts_with = "optimizer")]
    forward_only: bool,
    /// Whose operators to count: candle or pytorch [default: candle, but pytorch for a table's rows]
    #[arg(long, help_heading = ABOUT)]
    framework: Option<Framework>,
    /// Steps in the run
    #[arg(long, help_heading = ABOUT, group = "question", value_name = "N", value_parser = value_parser!(u64).range(1..))]
    steps: Option<u64>,
    /// Samples in an epoch
    #[arg(long, help_heading = ABOUT, group = "question", value_name = "N", value_parser = value_parser!(u64).range(1..))]
    samples: Option<u64>,
    /// Epochs in the run
    #[arg(long, help_heading = ABOUT, group = "question", value_name = "N", value_parser = value_parser!(u64).range(1..), conflicts_with = "steps", requires = "samples")]
    epochs: Option<u64>,
    /// Predict each row of this CSV file of steps or operators instead
    #[arg(long, help_heading = ABOUT, value_name = "FILE", conflicts_with = "runs")]
    table: Option<PathBuf>,
    #[command(flatten)]
    lessons: Lessons,
    /// Save all that was learnt
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// How to print it. A table's text is CSV
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    format: Format,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Predict {
    pub(crate) fn run(self) -> Result<(), Error> {
        let inputs = [&self.model, &self.table, &self.save];
        refuse_to_overwrite(
            file(&self.output),
            inputs.into_iter().flatten().chain(self.lessons.files()),
        )?;
        if let Some((source, target)) = self.lessons.predictor.as_ref().zip(self.save.as_ref())
            && target.exists()
            && !is_one_file(source, target)
        {
            return Err(Error::WouldReplacePredictor(target.clone()));
        }
        let mut predictor = self.lessons.open(self.save.as_deref())?;
        self.lessons
            .teach(&mut predictor, &self.runs, self.framework)?;
        let has_sizes = [self.batch, self.seq, self.steps, self.samples]
            .iter()
            .any(Option::is_some);
        let asks = has_sizes
            || self.gpu.is_some()
            || self.dtype.is_some()
            || self.model.is_some()
            || self.output.is_some();
        let only_saves = self.save.is_some() && self.runs.is_empty() && !asks;
        match &self.table {
            Some(path) => self.predict_table(path, &predictor)?,
            None if only_saves => {}
            None => self.answer(&mut predictor)?,
        }
        Ok(self.save.iter().try_for_each(|path| predictor.save(path))?)
    }

    fn predict_table(&self, path: &Path, predictor: &Predictor) -> Result<(), Error> {
        let table = Table::read(
            path,
            &predictor.gpus,
            self.framework.unwrap_or(Framework::Pytorch),
        )?;
        let mut timers = Timers::new(predictor, Prior::built_in());
        let predictions = table.predict(&mut timers)?;
        timers
            .notes()
            .iter()
            .for_each(|note| eprintln!("note: {note}"));
        match self.format {
            Format::Text => deliver(file(&self.output), |output| {
                Ok(table.write_csv(&predictions, output)?)
            }),
            Format::Json => deliver_text(file(&self.output), &json(&table.to_json(&predictions))?),
        }
    }

    fn answer(&self, predictor: &mut Predictor) -> Result<(), Error> {
        let question = Question {
            model: self.model.as_deref().map(Network::read).transpose()?,
            device: self.gpu.clone(),
            batch: self.batch,
            seq: self.seq,
            dtype: self.dtype,
            framework: self.framework,
            optimizer: self.optimizer,
            is_forward_only: self.forward_only,
            steps: self.steps,
            samples: self.samples,
            epochs: self.epochs,
        };
        for dtype in question.calibrations(&Timers::new(predictor, Prior::built_in()))? {
            eprintln!(
                "Timing candle's operators in {dtype} on this processor, which takes a few seconds. --save keeps them."
            );
            if cfg!(debug_assertions) {
                eprintln!("warning: this is a debug build, whose times are not those of a release");
            }
            predictor.learn_calibration(&candle_meter_calibrate::sweep_processor(dtype)?);
        }
        let prediction =
            question.answer(&mut Timers::new(predictor, Prior::built_in()), host_bytes())?;
        let text = match self.format {
            Format::Text => prediction.to_string(),
            Format::Json => json(&prediction)?,
        };
        deliver_text(file(&self.output), &text)
    }
}

/// This machine's memory, or its container's limit.
fn host_bytes() -> Option<u64> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let limit = system.cgroup_limits().map(|limits| limits.total_memory);
    Some(limit.unwrap_or(system.total_memory())).filter(|&bytes| bytes > 0)
}
