//! Random draws that a recomputed block gets again.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{ModuleT, Result, Tensor, bail};

use crate::capture::{Site, bytes, enter, ordinal, variables};

thread_local! {
    /// For each recomputed block that this thread is in, from the outermost in.
    static TAPES: RefCell<Vec<Tape>> = const { RefCell::new(Vec::new()) };
    /// The numbers of the variables that stand in for constants, while those are traced.
    static TRACED: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
    static DRAWN_BYTES: Cell<u64> = const { Cell::new(0) };
}

enum Tape {
    Recording(Vec<Tensor>),
    Playing(std::vec::IntoIter<Tensor>),
}

/// Returns what `draw` returns. In a [`Recompute`](crate::Recompute) that is kept, and the block
/// gets it again in the backward pass without another draw. So this is also the place to update a
/// counter or a cache of the block's own.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # let x = Tensor::new(&[1f32, -1.], &Device::Cpu)?;
/// let noisy = (&x + candle_meter::replayed(|| x.randn_like(0., 0.1))?)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # Errors
///
/// Those of `draw`. Its result must not need a gradient.
pub fn replayed(draw: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    let recorded = TAPES.with_borrow_mut(|tapes| {
        tapes.iter_mut().rev().find_map(|tape| match tape {
            Tape::Playing(draws) => draws.next(),
            Tape::Recording(_) => None,
        })
    });
    let drawn = recorded.map_or_else(|| unrecorded(draw), Ok)?;
    let is_traced = |variable| TRACED.with_borrow(|traced| traced.contains(&ordinal(variable)));
    if drawn.is_variable() || (drawn.track_op() && !variables(&drawn).into_iter().all(is_traced)) {
        bail!("what `candle_meter::replayed` draws must not depend on a variable: detach it");
    }
    let drawn = drawn.detach();
    DRAWN_BYTES.set(DRAWN_BYTES.get().wrapping_add(bytes(&drawn)));
    TAPES.with_borrow_mut(|tapes| {
        for tape in tapes.iter_mut().rev() {
            let Tape::Recording(draws) = tape else { break };
            draws.push(drawn.clone());
        }
    });
    Ok(drawn)
}

/// A draw inside another is not made again, so it must not be on a tape.
fn unrecorded(draw: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    let (tapes, bytes) = (TAPES.take(), DRAWN_BYTES.get());
    let drawn = draw();
    TAPES.set(tapes);
    DRAWN_BYTES.set(bytes);
    drawn
}

/// A counter of all this thread's draws.
pub(super) fn drawn_bytes() -> u64 {
    DRAWN_BYTES.get()
}

/// Also returns the draws of `body`, which may depend on the `traced` variables.
pub(super) fn record<T>(traced: &[usize], body: impl FnOnce() -> T) -> (T, Vec<Tensor>) {
    TRACED.with_borrow_mut(|all| all.extend(traced));
    let recorded = with_tape(Tape::Recording(Vec::new()), body);
    TRACED.with_borrow_mut(|all| all.retain(|number| !traced.contains(number)));
    recorded
}

/// Gives `body` these draws again, which take no more memory.
pub(super) fn replay<T>(draws: &[Tensor], body: impl FnOnce() -> T) -> T {
    let (draws, bytes) = (draws.to_vec(), DRAWN_BYTES.get());
    let (result, _) = with_tape(Tape::Playing(draws.into_iter()), body);
    DRAWN_BYTES.set(bytes);
    result
}

/// Runs `body` with this tape, and returns what was recorded on it.
fn with_tape<T>(tape: Tape, body: impl FnOnce() -> T) -> (T, Vec<Tensor>) {
    /// Also when `body` panics.
    struct Eject;
    impl Drop for Eject {
        fn drop(&mut self) {
            TAPES.with_borrow_mut(Vec::pop);
        }
    }
    TAPES.with_borrow_mut(|tapes| tapes.push(tape));
    let _eject = Eject;
    let outcome = body();
    let recorded = TAPES.with_borrow_mut(|tapes| match tapes.last_mut() {
        Some(Tape::Recording(draws)) => std::mem::take(draws),
        _ => Vec::new(),
    });
    (outcome, recorded)
}

/// A dropout layer that is safe in a [`Recompute`](crate::Recompute), which keeps its mask at one
/// byte an element.
#[derive(Clone, Debug)]
pub struct Dropout {
    rate: f32,
    generator: Arc<Mutex<fastrand::Rng>>,
}

impl Dropout {
    /// Zeroes this share of the elements in training, from 0 to below 1, and scales up the others.
    pub fn new(rate: f32) -> Self {
        Self::seeded(rate, fastrand::u64(..))
    }

    /// With masks that this seed decides on a CPU, where candle's generator cannot be seeded. Any
    /// other device uses its own, which can.
    pub fn seeded(rate: f32, seed: u64) -> Self {
        let generator = Mutex::new(fastrand::Rng::with_seed(seed)).into();
        Self { rate, generator }
    }

    fn draw_mask(&self, like: &Tensor) -> Result<Tensor> {
        let (shape, device) = (like.shape(), like.device());
        if !device.is_cpu() {
            return Tensor::rand(0f32, 1.0, shape, device)?.ge(self.rate);
        }
        let mut generator = self
            .generator
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let least = (f64::from(self.rate) * 2f64.powi(32)) as u32;
        let kept = (0..like.elem_count()).map(|_| u8::from(generator.u32(..) >= least));
        Tensor::from_vec(kept.collect(), shape, device)
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        let _layer = enter(|| Site::module::<Self>().instance(self));
        if !(0.0..1.0).contains(&self.rate) {
            bail!(
                "a dropout's rate must be from 0 to below 1, not {}",
                self.rate
            );
        }
        if !train || self.rate == 0.0 {
            return Ok(xs.clone());
        }
        let kept = replayed(|| self.draw_mask(xs))?.to_dtype(xs.dtype())?;
        xs * (kept / f64::from(1.0 - self.rate))?
    }
}
