//! The trainer's command-line options.

use std::path::PathBuf;

use candle_core::DType;
use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};

/// Trains a BERT to fill in masked words, and prints where each step went.
#[derive(Clone, Debug, Parser)]
#[command(name = "bert-trainer", version)]
pub struct Options {
    /// `tiny` or `base` with random weights, or a folder or a Hugging Face Hub id to fine-tune. A Hub
    /// id needs `cargo run --release --features hub`
    #[arg(long, value_name = "tiny|base|HUB_ID|DIR", default_value = "tiny")]
    pub model: String,
    /// UTF-8 text to train on [default: a built-in text of about 4,000 words]
    #[arg(long, value_name = "FILE")]
    pub text: Option<PathBuf>,
    /// Optimizer updates
    #[arg(long, default_value_t = 150, value_parser = in_range(1, u64::MAX))]
    pub steps: usize,
    /// Sequences in a batch
    #[arg(long, default_value_t = 16, value_parser = in_range(1, 65_536))]
    pub batch: usize,
    /// Tokens in a sequence
    #[arg(long, default_value_t = 32, value_parser = in_range(3, 65_536))]
    pub seq: usize,
    /// The type of the activations. With f16 and bf16 the weights stay in f32
    #[arg(long, value_enum, ignore_case = true, default_value_t = Precision::F32)]
    pub dtype: Precision,
    /// The peak learning rate [default: 2e-3 for `tiny`, else 1e-4]
    #[arg(long, value_parser = learning_rate)]
    pub lr: Option<f64>,
    /// Seeds the initial weights, the batches, the masks and the dropout
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Steps between validations
    #[arg(long, value_name = "STEPS", default_value_t = 50, value_parser = in_range(1, u64::MAX))]
    pub validate_every: usize,
    /// Where to save the model, in a form that --model takes
    #[arg(long, value_name = "DIR", default_value = "bert-output")]
    pub output: PathBuf,
    /// Which blocks to recompute: enough to stay under a cap such as 8GiB or 60%, those in a plan
    /// file, or `all`
    #[arg(long, value_name = "SIZE|FILE|all", default_value = "off")]
    pub memory: String,
    /// Train on the CPU even if there is a GPU
    #[arg(long)]
    pub cpu: bool,
}

/// A floating-point type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[allow(missing_docs, reason = "documenting them would crowd --help")]
pub enum Precision {
    F32,
    F16,
    Bf16,
    F64,
}

impl Precision {
    /// The type that layers compute in.
    pub fn activations(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::Bf16 => DType::BF16,
            Self::F64 => DType::F64,
        }
    }

    /// The type that weights are kept in. Sixteen bits would round most updates away.
    pub fn weights(self) -> DType {
        match self {
            Self::F64 => DType::F64,
            _ => DType::F32,
        }
    }
}

fn in_range(min: u64, max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(min..=max)
}

fn learning_rate(text: &str) -> Result<f64, &'static str> {
    let rate = text
        .parse()
        .ok()
        .filter(|rate: &f64| rate.is_finite() && *rate > 0.0);
    rate.ok_or("it must be a number above 0, such as 1e-4")
}
