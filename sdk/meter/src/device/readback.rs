//! A few numbers that the training thread computes on a device, and that the worker reads later.

use candle_core::{DType, Result, Tensor};

#[derive(Clone)]
pub(crate) struct Readback {
    values: Tensor,
    /// Where they are on a CUDA device.
    #[cfg(feature = "cuda")]
    address: Option<u64>,
}

impl Readback {
    /// Copies `values` as they are now, and does not wait for their device.
    pub(crate) fn new(values: &Tensor) -> Result<Self> {
        Self::of_result(&values.detach().force_contiguous()?)
    }

    /// With no copy, for the untracked result of an operator, which nothing else will write to.
    pub(crate) fn of_result(result: &Tensor) -> Result<Self> {
        let mut values = result.to_dtype(DType::F32)?.flatten_all()?;
        // The copy to the host starts where the storage does.
        if values.layout().contiguous_offsets() != Some((0, values.elem_count())) {
            values = values.force_contiguous()?;
        }
        Ok(Self {
            #[cfg(feature = "cuda")]
            address: cuda::address(&values),
            values,
        })
    }

    /// On CUDA, the device must have done the copy, and the thread must be ready to read events.
    pub(crate) fn values(&self) -> Option<Vec<f32>> {
        #[cfg(feature = "cuda")]
        if let Some(address) = self.address {
            // SAFETY: the tensor keeps that many floats alive at the address.
            return unsafe { cuda::copy_to_host(address, self.values.elem_count()) };
        }
        self.values
            .device()
            .is_cpu()
            .then(|| self.values.to_vec1().ok())?
    }
}

/// candle's own copy would wait behind later steps if the device has a stream of its own, and would
/// take the context's stored error.
#[cfg(feature = "cuda")]
mod cuda {
    use candle_core::cuda::cudarc::driver::{DevicePtr, result, sys};
    use candle_core::{Storage, Tensor};

    /// `CU_STREAM_PER_THREAD` of `cuda.h`.
    const OWN_STREAM: sys::CUstream = std::ptr::without_provenance_mut(2);

    pub(super) fn address(values: &Tensor) -> Option<u64> {
        let Storage::Cuda(storage) = &*values.storage_and_layout().0 else {
            return None;
        };
        let slice = storage.as_cuda_slice::<f32>().ok()?;
        Some(slice.device_ptr(slice.stream()).0)
    }

    /// # Safety
    ///
    /// The current context must have `count` floats at `address`.
    pub(super) unsafe fn copy_to_host(address: u64, count: usize) -> Option<Vec<f32>> {
        let mut values = vec![0.0; count];
        // SAFETY: the caller vouches for the source, and the copy is over before `values` is used.
        unsafe {
            result::memcpy_dtoh_async(&mut values, address, OWN_STREAM).ok()?;
            result::stream::synchronize(OWN_STREAM).ok()?;
        }
        Some(values)
    }
}
