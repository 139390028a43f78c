//! A dropout layer whose mask is replayed when its block runs again.

use std::sync::{Arc, Mutex};

use candle_core::{ModuleT, Result, Tensor, bail};

use super::rng::replayed;
use crate::capture::{Site, enter};
use crate::sync::lock;

/// A dropout layer that is safe in a [`Recompute`](crate::Recompute), which keeps its mask at one
/// byte an element.
///
/// ```
/// # use candle_core::{Device, ModuleT, Tensor};
/// # let x = Tensor::new(&[1f32, -1.], &Device::Cpu)?;
/// let y = candle_meter::Dropout::new(0.1).forward_t(&x, true)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Dropout {
    rate: f32,
    generator: Arc<Mutex<fastrand::Rng>>,
}

impl Dropout {
    /// Zeroes this share of the elements in training, from 0 to below 1, and scales up the others.
    ///
    /// ```
    /// let dropout = candle_meter::Dropout::new(0.1);
    /// ```
    pub fn new(rate: f32) -> Self {
        Self::seeded(rate, fastrand::u64(..))
    }

    /// Like [`new`](Self::new), with a seed for the masks on a CPU, where candle's generator cannot
    /// be seeded. Other devices use candle's generator, which can.
    ///
    /// ```
    /// let dropout = candle_meter::Dropout::seeded(0.1, 42);
    /// ```
    pub fn seeded(rate: f32, seed: u64) -> Self {
        let generator = Mutex::new(fastrand::Rng::with_seed(seed)).into();
        Self { rate, generator }
    }

    fn draw_mask(&self, like: &Tensor) -> Result<Tensor> {
        let (shape, device) = (like.shape(), like.device());
        if !device.is_cpu() {
            return Tensor::rand(0f32, 1.0, shape, device)?.ge(self.rate);
        }
        let mut generator = lock(&self.generator);
        let threshold = (f64::from(self.rate) * 2f64.powi(32)) as u32;
        let kept = (0..like.elem_count()).map(|_| u8::from(generator.u32(..) >= threshold));
        Tensor::from_vec(kept.collect(), shape, device)
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        let _layer = enter(|| Site::module::<Self>().instance(self));
        let rate = self.rate;
        if !(0.0..1.0).contains(&rate) {
            bail!("a dropout's rate must be from 0 to below 1, not {rate}");
        }
        if !train || self.rate == 0.0 {
            return Ok(xs.clone());
        }
        let kept = replayed(|| self.draw_mask(xs))?.to_dtype(xs.dtype())?;
        xs * (kept / f64::from(1.0 - self.rate))?
    }
}
