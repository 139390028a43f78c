//! The device's memory pool, read apart from the meter. Its attributes are this process's alone.

use anyhow::Result;
use candle_core::Device;
use candle_core::cuda::cudarc::driver::result::{device, mem_pool};
use candle_core::cuda::cudarc::driver::sys::CUmemPool_attribute::{
    self, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD as THRESHOLD, CU_MEMPOOL_ATTR_USED_MEM_CURRENT as USED,
    CU_MEMPOOL_ATTR_USED_MEM_HIGH as PEAK,
};
use candle_core::cuda::cudarc::driver::sys::CUmemoryPool;

pub(crate) const MIB: f64 = 1048576.0;

/// The pool that candle allocates from.
pub(crate) struct Pool<'a>(&'a Device, CUmemoryPool);

impl<'a> Pool<'a> {
    /// Also restarts its peak, which is a statistic of this process's.
    pub(crate) fn of(gpu: &'a Device) -> Result<Self> {
        let stream = gpu.as_cuda_device()?.cuda_stream();
        gpu.synchronize()?;
        // SAFETY: the context keeps its device valid.
        let pool = unsafe { device::get_mem_pool(stream.context().cu_device()) }?;
        let pool = Self(gpu, pool);
        pool.write(PEAK, 0)?;
        Ok(pool)
    }

    /// Until it is dropped it keeps its memory, so that nothing is timed with the mapping of it.
    pub(crate) fn held(self) -> Result<Self> {
        self.write(THRESHOLD, u64::MAX)?;
        Ok(self)
    }

    fn write(&self, attribute: CUmemPool_attribute, mut bytes: u64) -> Result<()> {
        // SAFETY: all three attributes are 64-bit numbers.
        Ok(unsafe { mem_pool::set_attribute(self.1, attribute, (&raw mut bytes).cast()) }?)
    }

    pub(crate) fn used_mib(&self) -> Result<f64> {
        self.read(USED)
    }

    pub(crate) fn peak_mib(&self) -> Result<f64> {
        self.read(PEAK)
    }

    fn read(&self, attribute: CUmemPool_attribute) -> Result<f64> {
        self.0.synchronize()?;
        let mut bytes = 0_u64;
        // SAFETY: all three attributes are 64-bit numbers.
        unsafe { mem_pool::get_attribute(self.1, attribute, (&raw mut bytes).cast()) }?;
        Ok(bytes as f64 / MIB)
    }
}

impl Drop for Pool<'_> {
    fn drop(&mut self) {
        // It only fails if the context is lost, which the next check reports.
        let _ = self.write(THRESHOLD, 0);
    }
}
