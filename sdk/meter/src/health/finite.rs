//! Looks for NaN and infinity in a tensor.

use candle_core::{CpuStorage, Device, Storage, Tensor, WithDType};
use strum::Display;

/// A value that is not finite. NaN is the worse, as an infinity may be a mask's.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NonFinite {
    #[strum(serialize = "an infinity")]
    Infinity,
    NaN,
}

/// Applies `$body` to the elements of a contiguous tensor of floats on a CPU, without a copy.
macro_rules! with_elements {
    ($tensor:expr, |$elements:ident| $body:expr) => {{
        let (storage, layout) = $tensor.storage_and_layout();
        let range = layout.contiguous_offsets().map(|(start, end)| start..end);
        match (&*storage, range) {
            (Storage::Cpu(CpuStorage::F32(all)), Some(range)) => {
                all.get(range).map(|$elements| $body)
            }
            (Storage::Cpu(CpuStorage::F64(all)), Some(range)) => {
                all.get(range).map(|$elements| $body)
            }
            (Storage::Cpu(CpuStorage::F16(all)), Some(range)) => {
                all.get(range).map(|$elements| $body)
            }
            (Storage::Cpu(CpuStorage::BF16(all)), Some(range)) => {
                all.get(range).map(|$elements| $body)
            }
            _ => None,
        }
    }};
}

/// The worst of its values, unless all are finite. On a GPU this waits for the device.
pub(super) fn scan(tensor: &Tensor) -> Option<NonFinite> {
    let in_place = |tensor: &Tensor| with_elements!(tensor, |elements| worst(elements));
    if !tensor.dtype().is_float() {
        return None;
    }
    in_place(tensor).or_else(|| {
        let on_host = tensor
            .detach()
            .contiguous()
            .and_then(|copy| copy.to_device(&Device::Cpu));
        in_place(&on_host.ok()?)
    })?
}

/// The value of a tensor that has one element, if that is on a CPU.
pub(crate) fn scalar(tensor: &Tensor) -> Option<f64> {
    with_elements!(tensor, |elements| match elements {
        &[only] => Some(WithDType::to_f64(only)),
        _ => None,
    })?
}

fn worst<T: WithDType>(elements: &[T]) -> Option<NonFinite> {
    let values = || elements.iter().map(|element| element.to_f64());
    // With no early exit, the compiler can vectorise the usual case.
    if values().fold(true, |are_finite, value| are_finite & value.is_finite()) {
        return None;
    }
    Some(match values().any(f64::is_nan) {
        true => NonFinite::NaN,
        false => NonFinite::Infinity,
    })
}

#[cfg(test)]
mod tests {
    use candle_core::DType;

    use super::*;

    #[test]
    fn only_the_elements_of_a_view_count() -> candle_core::Result<()> {
        let all = Tensor::new(
            &[[1f32, 2., f32::NAN], [3., f32::INFINITY, 4.]],
            &Device::Cpu,
        )?;
        for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
            let all = all.to_dtype(dtype)?;
            let found = [1, 2, 3].map(|columns| scan(&all.narrow(1, 0, columns).unwrap()));
            assert_eq!(
                found,
                [None, Some(NonFinite::Infinity), Some(NonFinite::NaN)]
            );
            assert_eq!(
                (scalar(&all.get(1)?.get(2)?), scalar(&all)),
                (Some(4.0), None)
            );
        }
        Ok(())
    }
}
