//! A model as a list of layers, whichever way it was described.

mod fields;
mod hugging_face;
mod keys;
mod layer;
mod list;
mod transformer;

use std::path::Path;

use candle_meter_analysis::Dtype;
use candle_meter_input::{Error, in_file, named, read_file, require};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::fields::Fields;
pub(crate) use self::layer::{Attention, Convolution, Layer, Piece};
pub use self::transformer::Transformer;
pub(crate) use self::transformer::{Architecture, Head};

/// A classifier's `config.json` with a hundred thousand labels is about 6 MiB.
const MAX_MIB: u64 = 16;
/// Of any one size, so that no product of them overflows.
pub(crate) const MAX_SIZE: f64 = 1e9;

named! {
    /// Whose operators a model is broken into.
    pub enum Framework: "framework" {
        Candle = "candle",
        Pytorch = "pytorch" | "pytorch-eager" | "torch",
    }
}

named! {
    /// What updates the weights.
    pub enum Optimizer: "optimizer" {
        None = "none",
        Sgd = "sgd",
        Adam = "adam",
        AdamW = "adamw",
        RmsProp = "rmsprop",
        Adagrad = "adagrad",
        Adadelta = "adadelta",
    }
}

named! {
    /// How much of a step is meant.
    pub enum Pass: "part of a step" {
        Forward = "fwd" | "forward" | "inference",
        /// With the backward pass, but not the forward pass of the loss, nor the optimizer.
        Gradient = "fwd+bwd",
        Step = "wall_step" | "step",
    }
}

named! {
    /// A function of each element.
    pub(crate) enum Activation: "activation" {
        Relu = "relu",
        Gelu = "gelu" | "gelu_erf",
        /// By its tanh formula, which PyTorch's models spell out in eight operators.
        GeluNew = "gelu_new" | "gelu_fast",
        GeluTanh = "gelu_pytorch_tanh" | "gelu_tanh",
        Silu = "silu" | "swish" | "swiglu",
        Tanh = "tanh",
        Sigmoid = "sigmoid",
        Softmax = "softmax",
    }
}

named! {
    /// A recurrent layer's cell.
    pub(crate) enum Cell: "cell" {
        Lstm = "lstm",
        Gru = "gru",
        Plain = "rnn" | "simple_rnn",
    }
}

impl Activation {
    pub(crate) fn usual_in(architecture: Architecture) -> Self {
        match architecture {
            Architecture::Bert => Self::Gelu,
            Architecture::Gpt2 => Self::GeluNew,
            Architecture::Opt | Architecture::TorchMha => Self::Relu,
            Architecture::Llama => Self::Silu,
        }
    }
}

impl Cell {
    pub(crate) fn gates(self) -> f64 {
        match self {
            Self::Lstm => 4.0,
            Self::Gru => 3.0,
            Self::Plain => 1.0,
        }
    }
}

/// What a step does with a model.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    /// Samples in a step.
    pub batch: f64,
    /// Tokens in a sample, or 1.
    pub seq: f64,
    /// Of the activations. Training keeps the weights in at least 32 bits.
    pub dtype: Dtype,
    /// Whose operators it runs.
    pub framework: Framework,
    /// How much of the step.
    pub pass: Pass,
    /// What updates the weights, in a whole step.
    pub optimizer: Optimizer,
}

impl Workload {
    pub(crate) fn trains(&self) -> bool {
        self.pass != Pass::Forward
    }

    pub(crate) fn weight_dtype(&self) -> Dtype {
        if self.trains() {
            self.dtype.widened()
        } else {
            self.dtype
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_sizes([("batch", self.batch), ("sequence", self.seq)])
    }
}

/// A model, before it is given a batch.
#[derive(Clone, Debug)]
pub struct Network(Description);

#[derive(Clone, Debug)]
enum Description {
    Transformer(Transformer),
    List(list::List),
}

impl Network {
    /// Reads a Hugging Face `config.json`, a folder that has one, or a list of layers.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let path = if path.is_dir() {
            &path.join("config.json")
        } else {
            path
        };
        in_file(path, || Self::parse(&read_file(path, MAX_MIB)?))
    }

    /// The same from the file's text.
    pub fn parse(json: &str) -> Result<Self, Error> {
        let json: Value = serde_json::from_str(json)?;
        let is_list =
            json.is_array() || Fields(&json).get(&["layers"]).is_some_and(Value::is_array);
        Ok(Self(match is_list {
            true => Description::List(list::List::parse(&json)?),
            false => Description::Transformer(hugging_face::parse(Fields(&json))?),
        }))
    }

    pub(crate) fn name(&self) -> String {
        match &self.0 {
            Description::Transformer(model) => {
                format!(
                    "{} of {} blocks, with the head {}",
                    model.architecture, model.layers, model.head
                )
            }
            Description::List(_) => "a list of layers".to_owned(),
        }
    }

    pub(crate) fn takes_sequences(&self) -> bool {
        match &self.0 {
            Description::Transformer(_) => true,
            Description::List(list) => list.takes_sequences(),
        }
    }

    pub(crate) fn layers(&self, workload: &Workload) -> Result<Vec<Layer>, Error> {
        workload.check()?;
        let mut layers = match &self.0 {
            Description::Transformer(model) => model.lay_out(workload)?,
            Description::List(list) => list.lay_out(workload),
        };
        if let Some(last) = layers.last().filter(|_| workload.trains()) {
            let (path, piece) = ("loss".to_owned(), Piece::CrossEntropy);
            layers.push(Layer {
                path,
                piece,
                repeats: 1.0,
                ..*last
            });
        }
        layers.retain(|layer| workload.trains() || !matches!(layer.piece, Piece::Dropout));
        Ok(layers)
    }
}

impl From<Transformer> for Network {
    fn from(model: Transformer) -> Self {
        Self(Description::Transformer(model))
    }
}

pub(crate) fn check_sizes<const N: usize>(sizes: [(&str, f64); N]) -> Result<(), Error> {
    for (name, size) in sizes {
        let is_fine = size.fract() == 0.0 && (1.0..=MAX_SIZE).contains(&size);
        require!(
            is_fine,
            "the {name} is {size}, but must be a whole number from 1 to a billion"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests;
