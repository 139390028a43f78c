//! Compares two tensors on their device, to check that a block gave the same result twice.

use candle_core::{Result, Tensor};

/// Equal bit for bit, except for the sign of a zero and the payload of a NaN. This waits for the
/// device.
pub(super) fn are_equal(a: &Tensor, b: &Tensor) -> Result<bool> {
    if (a.shape(), a.dtype()) != (b.shape(), b.dtype()) {
        return Ok(false);
    }
    let (a, b) = (a.detach(), b.detach());
    let differs = a.ne(&b)?;
    if a.elem_count() == 0 || !is_any(&differs)? {
        return Ok(true);
    }
    // `maximum` is generic, and would compile candle's kernels once more in this crate.
    let is_a_number = a.eq(&a)?.broadcast_maximum(&b.eq(&b)?)?;
    Ok(!is_any(&(differs * is_a_number)?)?)
}

/// Reduces in two stages, as candle gives each result of a reduction one CUDA block, however large
/// the input.
fn is_any(flags: &Tensor) -> Result<bool> {
    let count = flags.elem_count();
    let width = count.isqrt().max(1);
    let padding = count.next_multiple_of(width) - count;
    let rows = flags.flatten_all()?.pad_with_zeros(0, 0, padding)?;
    let of_each_row = rows.reshape(((), width))?.max(1)?;
    Ok(of_each_row.max_all()?.to_scalar::<u8>()? > 0)
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;

    #[test]
    fn one_difference_is_found_at_any_place_and_size() {
        for count in 1..30 {
            let ones = Tensor::new(vec![1f32; count], &Device::Cpu).unwrap();
            assert!(are_equal(&ones, &ones).unwrap());
            for place in 0..count {
                let values = (0..count).map(|index| f32::from(index != place));
                let other = Tensor::from_iter(values, &Device::Cpu).unwrap();
                assert!(!are_equal(&ones, &other).unwrap(), "{place} of {count}");
            }
        }
    }
}
