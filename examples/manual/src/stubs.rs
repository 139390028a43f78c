//! Stand-ins for the types that a reader's own program would have.

use candle_core::{Result, Tensor};

pub(crate) struct Model;

impl Model {
    pub(crate) fn loss(&self, batch: &Tensor) -> Result<Tensor> {
        batch.sum_all()
    }
}

/// A language model with its cache of keys and values.
pub(crate) struct Session;

impl Session {
    pub(crate) fn clear_cache(&mut self) -> Result<()> {
        Ok(())
    }

    pub(crate) fn run(&mut self, prompt: &Tensor) -> Result<()> {
        Ok(())
    }

    pub(crate) fn next_token(&mut self) -> Result<()> {
        Ok(())
    }
}

pub(crate) struct Attention;

impl Attention {
    pub(crate) fn forward(&self, x: &Tensor, mask: &Tensor) -> Result<Tensor> {
        x + mask
    }
}
