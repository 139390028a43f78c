//! Whether a block did the same when it ran again.

use candle_core::{DType, Error, Result, Tensor};

/// Two runs' gradients may differ by this much of a tensor's largest, and by this much of the block's.
/// A GPU need not sum in one order, and another draw changes far more.
const OWN_TOLERANCE: f32 = 1e-2;
const BLOCK_TOLERANCE: f32 = 1e-6;

pub(super) fn refusal(name: &str, problem: &str) -> Error {
    Error::msg(format!("the recomputed block {name:?} {problem}"))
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

/// Whether two runs gave the same gradients. Unknown if those are all zero, or not finite.
pub(super) fn agree(first: &[Tensor], second: &[Tensor]) -> Result<Option<bool>> {
    let largest = |it: &Tensor| {
        it.to_dtype(DType::F32)?
            .abs()?
            .max_all()?
            .to_scalar::<f32>()
    };
    let pairs = first.iter().zip(second).filter(|(a, _)| a.elem_count() > 0);
    let figures = pairs.map(|(a, b)| Ok([largest(a)?.max(largest(b)?), largest(&(a - b)?)?]));
    let figures = figures.collect::<Result<Vec<_>>>()?;
    let scale = figures.iter().map(|[size, _]| *size).fold(0.0, f32::max);
    let differs = |&[size, gap]: &[f32; 2]| gap > OWN_TOLERANCE * size + BLOCK_TOLERANCE * scale;
    Ok(scale.is_normal().then(|| !figures.iter().any(differs)))
}
