//! Masked-language-model training of a BERT with candle, metered by `candle-meter`.
//!
//! [`train`] is the loop. [`model`] is the network, with one attribute on each layer.

pub mod batches;
pub mod checkpoint;
pub mod config;
pub mod divergence;
pub mod error;
pub mod model;
pub mod options;
pub mod text;
pub mod train;
pub mod vocabulary;
pub mod weights;

pub use error::{Error, Result};
