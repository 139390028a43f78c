//! Models to measure.

use bert_trainer::checkpoint::Checkpoint;
use bert_trainer::options::Options;
use bert_trainer::text;
use bert_trainer::train::Trainer;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_meter::{Metered, instrument_layer};
use candle_meter_predict::Network;
use candle_nn::{Linear, Optimizer, SGD, VarBuilder, VarMap};
use clap::Parser;

use crate::median;
use crate::paired::timed;

/// The layers of the benchmarks' stack.
pub const DEEP: usize = 150;

/// The BERT trainer, as these arguments would set it up.
pub fn bert(arguments: &str) -> bert_trainer::Result<Trainer> {
    let arguments = ["bert-trainer"]
        .into_iter()
        .chain(arguments.split_whitespace());
    Trainer::new(Options::parse_from(arguments))
}

/// The `config.json` of the trainer's `tiny` or `base`, as the predictor reads it.
pub fn description(model: &str) -> anyhow::Result<Network> {
    let config = Checkpoint::open(model, &text::built_in())?.config;
    Ok(Network::parse(&serde_json::to_string(&config)?)?)
}

/// A linear layer with an activation.
pub struct Dense(Linear);

impl Dense {
    /// A square layer.
    pub fn new(width: usize, vb: VarBuilder<'_>) -> Result<Self> {
        candle_nn::linear_no_bias(width, width, vb).map(Self)
    }

    /// Its work, for a caller that marks the layer itself.
    pub fn unmarked(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)?.tanh()
    }
}

#[instrument_layer]
impl Module for Dense {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.unmarked(x)
    }
}

/// [`Dense`] layers in a row, named `layers.0` and so on, with an input and an optimizer.
pub struct Stack {
    /// The layers.
    pub layers: Vec<Dense>,
    /// Their weights.
    pub variables: VarMap,
    /// What they are fed.
    pub input: Tensor,
    /// What updates them.
    pub optimizer: Metered<SGD>,
}

impl Stack {
    /// `depth` layers for an input of `(rows, width)`.
    pub fn new(depth: usize, (rows, width): (usize, usize), device: &Device) -> Result<Self> {
        let variables = VarMap::new();
        let vb = VarBuilder::from_varmap(&variables, DType::F32, device).pp("layers");
        let layers = (0..depth).map(|index| Dense::new(width, vb.pp(index)));
        Ok(Self {
            layers: layers.collect::<Result<_>>()?,
            input: Tensor::randn(0f32, 1.0, (rows, width), device)?,
            optimizer: Metered::new(variables.all_vars(), 1e-6)?,
            variables,
        })
    }

    /// A [`DEEP`] one, with the batch size that brings its step closest to 3 ms on this machine.
    pub fn lasting_3_ms() -> Result<Self> {
        let mut best = (f64::INFINITY, 2);
        for rows in (2..=64).step_by(2) {
            let mut stack = Self::new(DEEP, (rows, 8), &Device::Cpu)?;
            let steps = (0..15).map(|_| timed(|| stack.train()));
            let miss_s = (median(steps.collect::<Result<Vec<_>>>()?) - 0.003).abs();
            if miss_s < best.0 {
                best = (miss_s, rows);
            }
        }
        Self::new(DEEP, (best.1, 8), &Device::Cpu)
    }

    /// The loss after the first `depth` layers.
    pub fn loss_after(&self, depth: usize) -> Result<Tensor> {
        let mut layers = self.layers.iter().take(depth);
        let output = layers.try_fold(self.input.clone(), |x, layer| layer.forward(&x))?;
        output.sqr()?.mean_all()
    }

    /// The loss after all of them.
    pub fn loss(&self) -> Result<Tensor> {
        self.loss_after(self.layers.len())
    }

    /// Forward, backward and an update.
    pub fn train(&mut self) -> Result<()> {
        let loss = self.loss()?;
        self.optimizer.backward_step(&loss)
    }
}

/// The convnet of candle's MNIST example, with candle-nn's layers alone and no marks.
pub fn plain_convnet(vb: &VarBuilder<'_>) -> Result<impl Fn(&Tensor) -> Result<Tensor> + use<>> {
    let conv1 = candle_nn::conv2d(1, 8, 5, Default::default(), vb.pp("c1"))?;
    let conv2 = candle_nn::conv2d(8, 16, 5, Default::default(), vb.pp("c2"))?;
    let fc1 = candle_nn::linear(256, 64, vb.pp("fc1"))?;
    let fc2 = candle_nn::linear(64, 10, vb.pp("fc2"))?;
    Ok(move |images: &Tensor| {
        let x = images.apply(&conv1)?.max_pool2d(2)?;
        let x = x.apply(&conv2)?.max_pool2d(2)?.flatten_from(1)?;
        candle_nn::ops::dropout(&x.apply(&fc1)?.relu()?, 0.5)?.apply(&fc2)
    })
}
