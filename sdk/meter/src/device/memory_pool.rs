//! The pool that candle allocates a CUDA device's memory from. Its attributes belong to this
//! process, and the driver keeps them on the host, so nothing here waits for the device.

use candle_core::Device;
use candle_core::cuda::cudarc::driver::result::{device, mem_pool};
use candle_core::cuda::cudarc::driver::sys::CUmemPool_attribute::{
    self, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD as RELEASE_THRESHOLD,
    CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH as RESERVED_PEAK, CU_MEMPOOL_ATTR_USED_MEM_CURRENT as USED,
    CU_MEMPOOL_ATTR_USED_MEM_HIGH as USED_PEAK,
};
use candle_core::cuda::cudarc::driver::sys::CUmemoryPool;

/// Keeps freed memory in the pool until it is dropped. By default every synchronisation gives it
/// back to the system, and the next allocations wait for it to be mapped again.
pub(crate) struct PoolRetention {
    device: Device,
    threshold_before: u64,
}

impl PoolRetention {
    pub(crate) fn new(device: &Device) -> Option<Self> {
        let threshold_before = read(device, RELEASE_THRESHOLD)?;
        write(device, RELEASE_THRESHOLD, u64::MAX)?;
        Some(Self {
            device: device.clone(),
            threshold_before,
        })
    }
}

impl Drop for PoolRetention {
    fn drop(&mut self) {
        write(&self.device, RELEASE_THRESHOLD, self.threshold_before);
    }
}

/// The bytes in use now, the peak of those, and the peak of the reserved bytes.
pub(crate) fn pool_bytes(device: &Device) -> Option<[u64; 3]> {
    let [used, peak, reserved] = [USED, USED_PEAK, RESERVED_PEAK].map(|name| read(device, name));
    Some([used?, peak.filter(|&bytes| bytes > 0)?, reserved?])
}

pub(crate) fn reset_pool_peaks(device: &Device) {
    write(device, USED_PEAK, 0);
    write(device, RESERVED_PEAK, 0);
}

fn read(device: &Device, attribute: CUmemPool_attribute) -> Option<u64> {
    let (pool, mut bytes) = (pool(device)?, 0_u64);
    // SAFETY: the pool is the device's, and the attributes that this module names are 64-bit
    // numbers.
    unsafe { mem_pool::get_attribute(pool, attribute, (&raw mut bytes).cast()) }.ok()?;
    Some(bytes)
}

fn write(device: &Device, attribute: CUmemPool_attribute, mut bytes: u64) -> Option<()> {
    let pool = pool(device)?;
    // SAFETY: as in `read`.
    unsafe { mem_pool::set_attribute(pool, attribute, (&raw mut bytes).cast()) }.ok()
}

/// A vGPU, or a card in Windows' TCC mode, may have none.
fn pool(device: &Device) -> Option<CUmemoryPool> {
    let stream = device.as_cuda_device().ok()?.cuda_stream();
    // SAFETY: the stream's context keeps its device valid.
    unsafe { device::get_mem_pool(stream.context().cu_device()) }.ok()
}
