//! The training loop, with validation and saving. This is where the meter is started and each step
//! is marked.

use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{DType, Device, Tensor};
use candle_meter::{Meter, Metered, Step};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap};
use indicatif::{ProgressBar, ProgressStyle};

use crate::batches::{Batch, Batches};
use crate::checkpoint::Checkpoint;
use crate::divergence::{self, Divergence};
use crate::model::MaskedLm;
use crate::options::{Options, Precision};
use crate::{Error, Result, text, weights};

const VALIDATION_BATCHES: usize = 8;
/// Scales the loss so that small f16 gradients do not round to zero. AdamW's update cancels it.
const F16_LOSS_SCALE: f64 = 256.0;

/// A model, its data and its optimizer.
pub struct Trainer {
    /// Where it trains.
    pub device: Device,
    /// The model's weights.
    pub variables: VarMap,
    /// The model.
    pub model: MaskedLm,
    /// The training data.
    pub batches: Batches,
    validation: Batches,
    optimizer: Metered<AdamW>,
    checkpoint: Checkpoint,
    options: Options,
}

impl Trainer {
    /// Reads the text, and builds or fetches the model.
    pub fn new(options: Options) -> Result<Self> {
        let text = match &options.text {
            Some(path) => text::read(path)?,
            None => text::built_in(),
        };
        Self::from_checkpoint(Checkpoint::open(&options.model, &text)?, &text, options)
    }

    /// Like [`new`](Self::new), for a model and a text that are already loaded.
    pub fn from_checkpoint(checkpoint: Checkpoint, text: &str, options: Options) -> Result<Self> {
        let Options {
            batch,
            seq,
            dtype,
            seed,
            ..
        } = options;
        let config = &checkpoint.config;
        if seq > config.max_position_embeddings {
            let positions = config.max_position_embeddings;
            return Err(Error::SequenceTooLong { seq, positions });
        }
        let device = if options.cpu {
            Device::Cpu
        } else {
            Device::cuda_if_available(0)?
        };
        if !device.is_cpu() {
            device.set_seed(seed)?;
        }
        let (batches, validation) =
            Batches::split(text, &checkpoint.vocabulary, (batch, seq), seed, &device)?;

        let variables = VarMap::new();
        let builder = VarBuilder::from_varmap(&variables, dtype.weights(), &device);
        let model = MaskedLm::new(config, dtype.activations(), seed, builder)?;
        weights::randomize(&variables, config.initializer_range, seed)?;
        if let Some(path) = &checkpoint.weights
            && !weights::load(&variables, path)?
        {
            eprintln!(
                "{} has no prediction head, so the head starts from random weights",
                options.model
            );
        }
        Ok(Self {
            optimizer: Metered::wrap(AdamW::new_lr(variables.all_vars(), peak_rate(&options))?),
            device,
            variables,
            model,
            batches,
            validation,
            checkpoint,
            options,
        })
    }

    /// Trains until the last step or until `interrupted`, saves the model unless it has diverged,
    /// and prints the summary.
    pub fn run(&mut self, interrupted: &AtomicBool) -> Result<()> {
        // Fail now, not after hours of training, if the model cannot be saved.
        let output = &self.options.output;
        std::fs::create_dir_all(output).map_err(|error| Error::file(output, error))?;
        let meter = Meter::builder("bert")
            .device(&self.device)
            .vars(&self.variables)
            .total_steps(self.options.steps)
            .memory(&self.options.memory)
            .tag("model", &self.options.model)
            .tag("dtype", self.options.dtype.activations().as_str())
            .start()?;

        let progress = progress_bar(self.options.steps);
        let trained = self.train(&meter, &progress, interrupted);
        progress.finish_and_clear();
        let saved = trained.and_then(|()| {
            let _phase = meter.phase("save");
            self.checkpoint.save(&self.variables, &self.options.output)
        });
        // The summary is worth having even if there is no model.
        let run_dir = meter.run_dir().map(ToOwned::to_owned);
        let finished = meter.finish();
        eprintln!();
        if saved.is_ok() {
            eprintln!("The model is in {}", self.options.output.display());
        }
        if let Some(run_dir) = run_dir.filter(|run_dir| run_dir.exists()) {
            eprintln!("The run is in {}", run_dir.display());
        }
        saved?;
        finished?;
        Ok(())
    }

    /// Runs the steps. Fails if the model has diverged.
    fn train(
        &mut self,
        meter: &Meter,
        progress: &ProgressBar,
        interrupted: &AtomicBool,
    ) -> Result<()> {
        let (steps, mut first_loss) = (self.options.steps, None);
        for (done, batch) in (1..=steps).zip(meter.data(self.batches.clone())) {
            let step = meter.step();
            let rate = peak_rate(&self.options) * schedule(done, steps);
            self.optimizer.set_learning_rate(rate);
            let loss = self.learn_from(&batch?)?;
            self.record_batch(&step, loss).record("learning_rate", rate);
            progress.set_message(format!("loss {loss:.3}, {}", meter.progress()));
            progress.inc(1);
            drop(step);

            if !loss.is_finite() {
                return Err(self.diverged(Divergence::Loss { step: done, loss }));
            }
            let first_loss = *first_loss.get_or_insert(loss);
            let is_interrupted = interrupted.load(Ordering::Relaxed);
            if is_interrupted {
                progress.suspend(|| eprintln!("interrupted after step {done}"));
            }
            let is_last = is_interrupted || done == steps;
            if is_last || done % self.options.validate_every == 0 {
                let (held_out, so_far) = (self.validate(meter)?, meter.progress());
                progress.suspend(|| {
                    eprintln!(
                        "step {done}: loss {loss:.4}, validation loss {held_out:.4}, {so_far}"
                    )
                });
                if is_last {
                    let words = self.checkpoint.config.vocab_size;
                    let sign =
                        divergence::check_model(&self.variables, first_loss, held_out, words)?;
                    return sign.map_or(Ok(()), |sign| Err(self.diverged(sign)));
                }
            }
        }
        Ok(())
    }

    fn diverged(&self, sign: Divergence) -> Error {
        let output = self.options.output.clone();
        Error::Diverged { sign, output }
    }

    /// Runs one optimizer update, and returns the loss from before it.
    pub fn learn_from(&mut self, batch: &Batch) -> Result<f64> {
        let loss = self.model.loss(batch, true)?;
        match self.options.dtype {
            Precision::F16 => self.optimizer.backward_step(&(&loss * F16_LOSS_SCALE)?)?,
            _ => self.optimizer.backward_step(&loss)?,
        }
        loss_value(&loss)
    }

    /// The mean loss on held-out text, with the same batches and masks each time.
    fn validate(&self, meter: &Meter) -> Result<f64> {
        let _phase = meter.phase("validation");
        let mut sum = 0.0;
        for batch in meter.data(self.validation.clone().take(VALIDATION_BATCHES)) {
            let step = meter.step();
            let loss = loss_value(&self.model.loss(&batch?, false)?)?;
            self.record_batch(&step, loss);
            sum += loss;
        }
        Ok(sum / VALIDATION_BATCHES as f64)
    }

    fn record_batch<'a>(&self, step: &'a Step, loss: f64) -> &'a Step {
        let Options { batch, seq, .. } = self.options;
        step.samples(batch).tokens(batch * seq).loss(loss)
    }
}

/// On a GPU this waits for the device, so it comes after the whole step has been queued.
fn loss_value(loss: &Tensor) -> Result<f64> {
    Ok(loss.to_dtype(DType::F64)?.to_scalar()?)
}

fn peak_rate(options: &Options) -> f64 {
    options
        .lr
        .unwrap_or(if options.model == "tiny" { 2e-3 } else { 1e-4 })
}

/// The learning rate's factor: a linear warm-up over the first tenth of the run, then a linear
/// decay.
fn schedule(step: usize, steps: usize) -> f64 {
    let warmup_steps = steps.div_ceil(10);
    let decay = (steps - step + 1) as f64 / (steps - warmup_steps + 1) as f64;
    decay.min(step as f64 / warmup_steps as f64)
}

fn progress_bar(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:20} {pos}/{len} steps, {wide_msg}");
    ProgressBar::new(steps as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}
