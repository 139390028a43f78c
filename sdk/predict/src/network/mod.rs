//! A model as a list of layers, whichever way it was described.

mod hugging_face;
mod list;
mod transformer;

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::transformer::Transformer;
pub(crate) use self::transformer::{Architecture, Head};
use crate::error::{in_file, invalid, require};
use crate::names::{named, plain};
use crate::{Dtype, Error, file};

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

/// One layer, which a model may have several of.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub(crate) path: String,
    pub(crate) piece: Piece,
    /// Of its output, over the whole batch.
    pub(crate) rows: f64,
    pub(crate) width: f64,
    pub(crate) repeats: f64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Piece {
    /// With `tied`, its weight is another layer's.
    Dense {
        inputs: f64,
        bias: bool,
        tied: bool,
    },
    Embedding {
        entries: f64,
    },
    /// All that lies between the projections.
    Attention(Attention),
    LayerNorm,
    RmsNorm,
    Activation(Activation),
    Dropout,
    /// The sum with a tensor that has so many rows, or as many as its own.
    Add {
        rows: f64,
    },
    /// The product with a second tensor.
    Gate,
    /// Some of so many rows.
    Select {
        from: f64,
    },
    Convolution(Convolution),
    /// The greatest of so many elements.
    Pool {
        window: f64,
    },
    Recurrent {
        cell: Cell,
        inputs: f64,
    },
    CrossEntropy,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Attention {
    /// Whose way of scaling and masking.
    pub(crate) style: Architecture,
    pub(crate) heads: f64,
    pub(crate) key_heads: f64,
    pub(crate) dropout: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Convolution {
    pub(crate) input_rows: f64,
    pub(crate) input_channels: f64,
    /// The kernel's positions.
    pub(crate) window: f64,
    pub(crate) bias: bool,
}

impl Piece {
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Dense { .. } => "dense",
            Self::Embedding { .. } => "embedding",
            Self::Attention(_) => "attention",
            Self::LayerNorm => "layer_norm",
            Self::RmsNorm => "rms_norm",
            Self::Activation(_) => "activation",
            Self::Dropout => "dropout",
            Self::Add { .. } => "add",
            Self::Gate => "gate",
            Self::Select { .. } => "select",
            Self::Convolution(_) => "convolution",
            Self::Pool { .. } => "pool",
            Self::Recurrent { .. } => "recurrent",
            Self::CrossEntropy => "loss",
        }
    }
}

impl Layer {
    /// The elements of each of its own parameters.
    pub(crate) fn parameters(&self) -> Vec<f64> {
        let width = self.width;
        let with_bias = |weight: Option<f64>, bias: bool| {
            Vec::from_iter(weight.into_iter().chain(bias.then_some(width)))
        };
        match self.piece {
            Piece::Dense { inputs, bias, tied } => {
                with_bias((!tied).then_some(inputs * width), bias)
            }
            Piece::Convolution(it) => {
                with_bias(Some(it.window * it.input_channels * width), it.bias)
            }
            Piece::Embedding { entries } => vec![entries * width],
            Piece::LayerNorm => vec![width; 2],
            Piece::RmsNorm => vec![width],
            Piece::Recurrent { cell, inputs } => [inputs, width, 1.0, 1.0]
                .map(|size| size * cell.gates() * width)
                .into(),
            _ => Vec::new(),
        }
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
        in_file(path, || Self::parse(&file::read(path, MAX_MIB)?))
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

/// A JSON object whose keys go by several names.
#[derive(Clone, Copy)]
struct Fields<'a>(&'a Value);

impl<'a> Fields<'a> {
    fn get(self, names: &[&str]) -> Option<&'a Value> {
        let object = self.0.as_object()?;
        let named = |name: &&str| {
            object
                .iter()
                .find(|(key, value)| !value.is_null() && plain(key) == plain(name))
        };
        names.iter().find_map(named).map(|(_, value)| value)
    }

    fn number(self, names: &[&str]) -> Result<Option<f64>, Error> {
        let read = |value: &Value| {
            let number = value
                .as_f64()
                .or_else(|| value.as_str()?.trim().parse().ok());
            number.ok_or_else(|| invalid!("its {} is not a number", names[0]))
        };
        self.get(names).map(read).transpose()
    }

    fn size(self, names: &[&str]) -> Result<Option<f64>, Error> {
        let checked = |size| check_sizes([(names[0], size)]).map(|()| size);
        self.number(names)?.map(checked).transpose()
    }

    fn needed_size(self, names: &[&str]) -> Result<f64, Error> {
        self.size(names)?
            .ok_or_else(|| invalid!("it has no {}", names[0]))
    }

    fn flag(self, names: &[&str]) -> Result<Option<bool>, Error> {
        let read = |value: &Value| {
            value
                .as_bool()
                .ok_or_else(|| invalid!("its {} must be true or false", names[0]))
        };
        self.get(names).map(read).transpose()
    }

    fn name<T: std::str::FromStr<Err = Error>>(self, names: &[&str]) -> Result<Option<T>, Error> {
        let read = |value: &Value| {
            value
                .as_str()
                .ok_or_else(|| invalid!("its {} is not text", names[0]))?
                .parse()
        };
        self.get(names).map(read).transpose()
    }
}

#[cfg(test)]
mod tests;
