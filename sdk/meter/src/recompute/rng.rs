//! Records the random draws of a block's first run, and gives them to its second run.

use candle_core::{Result, Tensor, bail};

use super::local::{RngReplay, STATE};
use crate::graph::{bytes, find_variables, tensor_id};

/// Returns what `draw` returns. Inside a [`Recompute`](crate::Recompute) the result is stored, and
/// when the block runs again it gets that result without another call of `draw`. So this is also
/// the place to update a counter or a cache of the block's own.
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
/// Those of `draw`, and if its result needs a gradient.
pub fn replayed(draw: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    let recorded = with_replays(|replays| {
        replays.iter_mut().rev().find_map(|replay| match replay {
            RngReplay::Playing(draws) => draws.next(),
            RngReplay::Recording(_) => None,
        })
    });
    let drawn = recorded.map_or_else(|| without_recording(draw), Ok)?;
    let is_traced = |variable| with_traced(|traced| traced.contains(&tensor_id(variable)));
    if drawn.is_variable()
        || (drawn.track_op() && !find_variables(&drawn).into_iter().all(is_traced))
    {
        bail!("what `candle_meter::replayed` draws must not depend on a variable: detach it");
    }
    let drawn = drawn.detach();
    set_drawn_bytes(drawn_bytes().wrapping_add(bytes(&drawn)));
    with_replays(|replays| {
        for replay in replays.iter_mut().rev() {
            let RngReplay::Recording(draws) = replay else {
                break;
            };
            draws.push(drawn.clone());
        }
    });
    Ok(drawn)
}

/// A draw inside another draw is not repeated in the second run, so it must not be recorded.
fn without_recording(draw: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    let (outer_replays, bytes) = (with_replays(std::mem::take), drawn_bytes());
    let drawn = draw();
    with_replays(|replays| *replays = outer_replays);
    set_drawn_bytes(bytes);
    drawn
}

/// Runs `body`, and also returns its draws. They may depend on the `traced` variables.
pub(crate) fn record_draws<T>(traced: &[usize], body: impl FnOnce() -> T) -> (T, Vec<Tensor>) {
    with_traced(|all| all.extend(traced));
    let recorded = run_with(RngReplay::Recording(Vec::new()), body);
    with_traced(|all| all.retain(|id| !traced.contains(id)));
    recorded
}

/// Runs `body` with these draws, which take no more memory the second time.
pub(crate) fn replay_draws<T>(draws: &[Tensor], body: impl FnOnce() -> T) -> T {
    let (draws, bytes) = (draws.to_vec(), drawn_bytes());
    let (result, _) = run_with(RngReplay::Playing(draws.into_iter()), body);
    set_drawn_bytes(bytes);
    result
}

/// Runs `body` with `replay` as the innermost, and also returns what it recorded.
fn run_with<T>(replay: RngReplay, body: impl FnOnce() -> T) -> (T, Vec<Tensor>) {
    /// Removes the replay even if `body` panics.
    struct PopOnDrop;
    impl Drop for PopOnDrop {
        fn drop(&mut self) {
            with_replays(Vec::pop);
        }
    }
    with_replays(|replays| replays.push(replay));
    let _pop = PopOnDrop;
    let outcome = body();
    let recorded = with_replays(|replays| match replays.last_mut() {
        Some(RngReplay::Recording(draws)) => std::mem::take(draws),
        _ => Vec::new(),
    });
    (outcome, recorded)
}

/// A running total of the size of this thread's draws.
pub(super) fn drawn_bytes() -> u64 {
    STATE.with(|state| state.drawn_bytes.get())
}

fn set_drawn_bytes(bytes: u64) {
    STATE.with(|state| state.drawn_bytes.set(bytes));
}

fn with_replays<T>(action: impl FnOnce(&mut Vec<RngReplay>) -> T) -> T {
    STATE.with(|state| action(&mut state.replays.borrow_mut()))
}

fn with_traced<T>(action: impl FnOnce(&mut Vec<usize>) -> T) -> T {
    STATE.with(|state| action(&mut state.traced_constants.borrow_mut()))
}
