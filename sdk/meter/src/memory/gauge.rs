//! Reads how much memory is in use, and its peak, from the device or the operating system.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use candle_core::Device;
use candle_meter_record::{MemoryPeaks, Peak};

use super::heap;
use crate::device::{pool_bytes, reset_pool_peaks};

/// Metal does not track a peak, so this is the most that [`sample_metal`] has seen.
static METAL_PEAK: AtomicU64 = AtomicU64::new(0);

/// The bytes allocated now: in a CUDA device's pool, or on the heap if that is glibc's.
pub(crate) fn allocated_bytes(device: &Device) -> Option<u64> {
    match device {
        Device::Cpu => heap::bytes(),
        _ => pool_bytes(device).map(|[now, ..]| now),
    }
}

/// The most that has been allocated in a CUDA device's pool.
pub(crate) fn pool_peak_bytes(device: &Device) -> Option<u64> {
    pool_bytes(device).map(|[_, most, _]| most)
}

/// The process's resident memory.
pub(crate) fn resident_bytes() -> Option<u64> {
    memory_stats::memory_stats().map(|memory| memory.physical_mem as u64)
}

/// Samples what a Metal device has allocated, and returns the peak. `None` for other devices.
pub(crate) fn sample_metal(device: &Device) -> Option<u64> {
    let now = match device {
        #[cfg(feature = "metal")]
        Device::Metal(metal) => Some(metal.current_allocated_size() as u64),
        _ => None,
    };
    now.map(|now: u64| METAL_PEAK.fetch_max(now, Relaxed).max(now))
}

/// The peak so far: of the GPU's allocations, or else of the process's resident memory on Linux.
pub(crate) fn peak(device: &Device) -> Option<Peak> {
    let pool = sample_metal(device).or_else(|| pool_peak_bytes(device));
    Some(Peak {
        bytes: pool.or_else(resident_peak)?,
        is_device_memory: pool.is_some(),
    })
}

/// The peaks as a benchmark reports them. A GPU's total use comes from its sensors instead.
pub(crate) fn benchmark_peaks(device: &Device) -> MemoryPeaks {
    let (mut all, pool) = (MemoryPeaks::default(), pool_bytes(device));
    all.used_bytes = device.is_cpu().then(resident_peak).flatten();
    (all.allocated_bytes, all.reserved_bytes) =
        pool.map(|[_, most, reserved]| (most, reserved)).unzip();
    all.reserved_bytes = all.reserved_bytes.or_else(|| sample_metal(device));
    all
}

/// Resets the peaks to what is in use now, where the system allows it.
pub(crate) fn reset_peaks(device: &Device) {
    // 5 resets the high-water mark and nothing else, says proc_pid_clear_refs(5).
    let _ = std::fs::write("/proc/self/clear_refs", "5");
    reset_pool_peaks(device);
    METAL_PEAK.store(0, Relaxed);
}

/// On Linux, the resident memory that is in no file. The kernel drops the rest before it kills.
pub(crate) fn anonymous_bytes() -> Option<u64> {
    status_bytes(&["RssAnon:", "RssShmem:"])
}

fn resident_peak() -> Option<u64> {
    status_bytes(&["VmHWM:"])
}

/// The sum of these fields of proc_pid_status(5).
fn status_bytes(fields: &[&str]) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let bytes = |field: &&str| {
        let kib = (status.lines()).find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"))?;
        Some(kib.trim().parse::<u64>().ok()? << 10)
    };
    fields.iter().map(bytes).sum()
}
