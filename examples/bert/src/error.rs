//! The trainer's errors.

use std::path::{Path, PathBuf};

use crate::divergence::Divergence;

/// A result with the trainer's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

pub(crate) type Cause = Box<dyn std::error::Error + Send + Sync>;

/// This build's features and `hub`, so that the suggested command turns none of them off.
const FEATURES_FOR_HUB: &str = match (cfg!(feature = "cuda"), cfg!(feature = "otlp")) {
    (false, false) => "hub",
    (true, false) => "hub,cuda",
    (false, true) => "hub,otlp",
    (true, true) => "hub,cuda,otlp",
};

/// Why training could not start or go on.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: Cause },
    #[error(
        "--model {model} is not `tiny`, `base` or a folder, and its {file} could not be fetched \
         from the Hugging Face Hub: {cause}"
    )]
    Hub {
        model: String,
        file: &'static str,
        cause: Cause,
    },
    #[error(
        "--model {0} is not `tiny`, `base` or a folder, and this build cannot download from the \
         Hugging Face Hub. To download it, run: cargo run --release --features {FEATURES_FOR_HUB} \
         -- --model {0}"
    )]
    HubNotBuilt(String),
    #[error("--seq {seq} is more than the model's {positions} positions")]
    SequenceTooLong { seq: usize, positions: usize },
    #[error(
        "the text has {tokens} tokens and --seq needs {needed}: give more text or a lower --seq"
    )]
    TextTooShort { tokens: usize, needed: usize },
    #[error(
        "training diverged: {sign}. Nothing was saved, so {} is unchanged. Try a lower --lr",
        output.display()
    )]
    Diverged { sign: Divergence, output: PathBuf },
    #[error("cannot tokenize the text: {0}")]
    Tokenizer(Cause),
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
    #[error(transparent)]
    Meter(#[from] candle_meter::Error),
    #[error(transparent)]
    Signal(#[from] ctrlc::Error),
}

impl Error {
    pub(crate) fn file(path: &Path, cause: impl Into<Cause>) -> Self {
        Self::File {
            path: path.to_owned(),
            cause: cause.into(),
        }
    }
}
