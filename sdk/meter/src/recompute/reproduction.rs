//! Whether a block did the same when it ran again.

use candle_core::{Error, Result, Tensor};

pub(super) fn refusal(name: &str, problem: &str) -> Error {
    Error::msg(refusal_text(name, problem))
}

pub(super) fn refusal_text(name: &str, problem: &str) -> String {
    format!("the recomputed block {name:?} {problem}")
}

/// Bit for bit, but for the sign of a zero and the sort of a NaN. This waits for the device.
pub(super) fn are_equal(a: &Tensor, b: &Tensor) -> Result<bool> {
    let is_any = |flags: &Tensor| Ok::<_, Error>(flags.max_all()?.to_scalar::<u8>()? > 0);
    if (a.shape(), a.dtype()) != (b.shape(), b.dtype()) {
        return Ok(false);
    }
    let (a, b) = (a.detach(), b.detach());
    let differs = a.ne(&b)?;
    if a.elem_count() == 0 || !is_any(&differs)? {
        return Ok(true);
    }
    let is_a_number = a.eq(&a)?.maximum(&b.eq(&b)?)?;
    Ok(!is_any(&(differs * is_a_number)?)?)
}
