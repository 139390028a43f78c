//! Reads how much memory is in use, and its peak, from the device or the operating system.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use candle_core::Device;
use candle_meter_record::{MemoryPeaks, Peak};

use crate::device::{pool_bytes, reset_pool_peaks};

/// Metal does not track a peak, so this is the most that [`sample_metal`] has seen.
static METAL_PEAK: AtomicU64 = AtomicU64::new(0);

/// The bytes allocated now: in a CUDA device's pool, or on the heap if glibc reports that.
pub(crate) fn allocated_bytes(device: &Device) -> Option<u64> {
    match device {
        Device::Cpu => heap_bytes(),
        _ => pool_bytes(device).map(|[now, ..]| now),
    }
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
    let pool = sample_metal(device).or_else(|| pool_bytes(device).map(|[_, most, _]| most));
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

fn resident_peak() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let figure = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
    Some(figure.trim().parse::<u64>().ok()? << 10)
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn heap_bytes() -> Option<u64> {
    None
}

/// `mallinfo2` is looked up at run time, because glibc has had it only since 2.33.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn heap_bytes() -> Option<u64> {
    use std::sync::LazyLock;

    use libloading::os::unix::Library;

    #[repr(C)]
    struct MallInfo2([usize; 10]);
    const MAPPED: usize = 4;
    const IN_USE: usize = 7;
    static MALLINFO2: LazyLock<Option<extern "C" fn() -> MallInfo2>> = LazyLock::new(|| {
        // SAFETY: mallinfo2(3) takes nothing and returns ten `size_t`, and libc is never unloaded.
        Some(*unsafe { Library::this().get(b"mallinfo2\0") }.ok()?)
    });
    let MallInfo2(figures) = (*MALLINFO2)?();
    Some((figures[MAPPED] + figures[IN_USE]) as u64)
}
