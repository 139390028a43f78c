//! [`Layer`], the common form that every description of a model is reduced to.

use candle_meter_input::named;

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
    /// How many such layers the model has.
    pub(crate) repeats: f64,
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
    /// Max pooling over `window` elements.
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
    /// The architecture whose scaling and masking it uses.
    pub(crate) style: Architecture,
    pub(crate) heads: f64,
    pub(crate) key_heads: f64,
    pub(crate) dropout: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Convolution {
    pub(crate) input_rows: f64,
    pub(crate) input_channels: f64,
    /// The kernel's height times its width.
    pub(crate) window: f64,
    pub(crate) bias: bool,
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
            LayerKind::Convolution(conv) => {
                with_bias(Some(conv.window * conv.input_channels * width), conv.bias)
            }
            LayerKind::Embedding { entries } => vec![entries * width],
            LayerKind::LayerNorm => vec![width; 2],
            LayerKind::RmsNorm => vec![width],
            LayerKind::Recurrent { cell, inputs } => [inputs, width, 1.0, 1.0]
                .map(|size| size * cell.gates() * width)
                .into(),
            _ => Vec::new(),
        }
    }
}
