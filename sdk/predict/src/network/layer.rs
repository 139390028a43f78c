//! [`Layer`], the common form that every description of a model is reduced to.

use candle_meter_input::{Error, named, require};

named! {
    /// A family of transformers whose blocks run the same operators.
    pub(crate) enum Architecture: "architecture" {
        Bert = "bert" | "roberta" | "xlm-roberta" | "camembert" | "distilbert",
        Gpt2 = "gpt2" | "gpt" | "gpt3" | "openai-gpt",
        Opt = "opt",
        Llama = "llama" | "mistral" | "qwen2" | "qwen3" | "gemma",
        /// PyTorch's own encoder layer, with no mask.
        TorchMha = "torch_mha",
    }
}

named! {
    /// An activation function.
    pub(crate) enum Activation: "activation" {
        Relu = "relu",
        Gelu = "gelu" | "gelu_erf",
        /// GELU by its tanh formula, which PyTorch's models write out as eight operators.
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
    pub(crate) fn default_for(architecture: Architecture) -> Self {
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

/// One layer of a model, or several identical ones.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub(crate) path: String,
    pub(crate) kind: LayerKind,
    /// The rows of its output, over the whole batch.
    pub(crate) rows: f64,
    /// The length of each row.
    pub(crate) width: f64,
    pub(crate) extent: Extent,
    /// How many such layers the model has.
    pub(crate) repeats: f64,
}

/// How the rows of one sample are arranged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Extent {
    /// Each row stands alone.
    Rows,
    /// So many tokens.
    Sequence(f64),
    /// Pixels, by height and width. A signal is an image of height 1.
    Image([f64; 2]),
}

impl Extent {
    pub(crate) fn positions(self) -> f64 {
        self.image().iter().product()
    }

    pub(super) fn image(self) -> [f64; 2] {
        match self {
            Self::Rows => [1.0; 2],
            Self::Sequence(length) => [1.0, length],
            Self::Image(size) => size,
        }
    }
}

/// What a layer computes, with the sizes that its output does not show.
#[derive(Clone, Copy, Debug)]
pub(crate) enum LayerKind {
    /// A linear layer. If `tied`, it shares another layer's weight.
    Dense {
        inputs: f64,
        bias: bool,
        tied: bool,
    },
    Embedding {
        entries: f64,
    },
    /// Attention without its four projections, which are dense layers.
    Attention(Attention),
    LayerNorm,
    RmsNorm,
    BatchNorm,
    Activation(Activation),
    Dropout,
    /// Adds a tensor with this many rows, which is broadcast if the output has more.
    Add {
        rows: f64,
    },
    /// Multiplies by a second tensor, element by element.
    Gate,
    /// Selects rows out of `from` rows.
    Select {
        from: f64,
    },
    Convolution(Convolution),
    /// The maximum or the mean of each window of an image of the size `input`.
    Pool {
        input: [f64; 2],
        kernel: [f64; 2],
        is_mean: bool,
    },
    Recurrent {
        cell: Cell,
        inputs: f64,
    },
    CrossEntropy,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Attention {
    /// The architecture whose kernels it runs in PyTorch.
    pub(crate) style: Architecture,
    pub(crate) heads: f64,
    pub(crate) key_heads: f64,
    /// Whether one projection gives its queries, keys and values, and whether a mask is added to its scores.
    pub(crate) is_fused: bool,
    pub(crate) is_masked: bool,
    /// The positions that it attends to, if they are not its own.
    pub(crate) keys: Option<f64>,
    pub(crate) dropout: bool,
}

impl Attention {
    pub(crate) fn keys_for(self, layer: &Layer) -> f64 {
        self.keys.unwrap_or(layer.extent.positions())
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Convolution {
    /// The height and width of its input, and of its kernel.
    pub(crate) input: [f64; 2],
    pub(crate) kernel: [f64; 2],
    pub(crate) input_channels: f64,
    pub(crate) stride: f64,
    /// A signal is not padded in its height.
    pub(crate) padding: f64,
    pub(crate) bias: bool,
}

impl Convolution {
    /// The inputs of each result.
    pub(crate) fn inputs(self) -> f64 {
        self.kernel[0] * self.kernel[1] * self.input_channels
    }

    /// The height and width of its result.
    pub(super) fn output(self) -> Result<[f64; 2], Error> {
        let ([height, width], kernel) = (self.input, self.kernel[1]);
        let side = |dim: usize| {
            let padding = if self.kernel[dim] < kernel {
                0.0
            } else {
                self.padding
            };
            ((self.input[dim] + 2.0 * padding - self.kernel[dim]) / self.stride).floor() + 1.0
        };
        require!(
            side(0).min(side(1)) >= 1.0,
            "a kernel of {kernel} does not fit an image of {height} by {width}"
        );
        Ok([side(0), side(1)])
    }
}

impl LayerKind {
    /// A dense layer with a weight of its own.
    pub(super) fn dense(inputs: f64, bias: bool) -> Self {
        let tied = false;
        Self::Dense { inputs, bias, tied }
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Dense { .. } => "dense",
            Self::Embedding { .. } => "embedding",
            Self::Attention(_) => "attention",
            Self::LayerNorm => "layer_norm",
            Self::RmsNorm => "rms_norm",
            Self::BatchNorm => "batch_norm",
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
    /// The shape of its output.
    pub(crate) fn dims(&self) -> Vec<usize> {
        self.dims_with(self.width, self.extent)
    }

    /// The shape of its batch, with another width and extent.
    pub(crate) fn dims_with(&self, width: f64, extent: Extent) -> Vec<usize> {
        let batch = self.rows / self.extent.positions();
        let dims = match extent {
            Extent::Rows => vec![batch, width],
            Extent::Sequence(length) => vec![batch, length, width],
            Extent::Image([height, length]) => vec![batch, width, height, length],
        };
        dims.into_iter().map(|size| size as usize).collect()
    }

    /// The number of elements in each of its parameter tensors.
    pub(crate) fn parameters(&self) -> Vec<f64> {
        let width = self.width;
        let with_bias = |weight: Option<f64>, bias: bool| {
            weight.into_iter().chain(bias.then_some(width)).collect()
        };
        match self.kind {
            LayerKind::Dense { inputs, bias, tied } => {
                with_bias((!tied).then_some(inputs * width), bias)
            }
            LayerKind::Convolution(conv) => with_bias(Some(conv.inputs() * width), conv.bias),
            LayerKind::Embedding { entries } => vec![entries * width],
            LayerKind::LayerNorm | LayerKind::BatchNorm => vec![width; 2],
            LayerKind::RmsNorm => vec![width],
            LayerKind::Recurrent { cell, inputs } => [inputs, width, 1.0, 1.0]
                .map(|size| size * cell.gates() * width)
                .into(),
            _ => Vec::new(),
        }
    }
}
