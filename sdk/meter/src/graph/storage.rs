//! The size and the identity of a tensor's storage.

use candle_core::Tensor;

/// The size of its elements, whether or not it shares them with another tensor.
pub(crate) fn bytes(tensor: &Tensor) -> u64 {
    (tensor.elem_count() as u64).saturating_mul(tensor.dtype().size_in_bytes() as u64)
}

/// A view has the same address as the tensor that it views.
pub(crate) fn storage_address(tensor: &Tensor) -> usize {
    std::ptr::from_ref(&*tensor.storage_and_layout().0).addr()
}
