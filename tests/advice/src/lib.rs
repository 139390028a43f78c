//! Models that are written the ordinary way, and that follow any of the meter's advice on request.

mod cases;
mod layers;
mod models;
mod recipes;

pub use cases::{Case, Size, cases};
pub use layers::{Changes, Layers};
pub use recipes::TRANSPOSED_WEIGHT;

/// A model with its data. It returns a batch's loss.
pub type Loss = Box<dyn Fn() -> candle_core::Result<candle_core::Tensor>>;
