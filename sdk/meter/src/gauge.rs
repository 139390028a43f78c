//! How much memory is in use.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use candle_core::Device;
use candle_meter_record::{MemoryPeaks, Peak};

use crate::device::{forget_pool_peaks, pool_bytes};

/// Metal keeps no peak, so this is the most that [`sample`] has seen.
static METAL_PEAK: AtomicU64 = AtomicU64::new(0);

/// What is allocated now: in a CUDA device's pool, or on the heap where glibc says so.
pub(crate) fn held_bytes(device: &Device) -> Option<u64> {
    match device {
        Device::Cpu => heap_bytes(),
        _ => pool_bytes(device).map(|[now, ..]| now),
    }
}

/// Notes what a Metal device has allocated now, and returns the most so far.
pub(crate) fn sample(device: &Device) -> Option<u64> {
    let now = match device {
        #[cfg(feature = "metal")]
        Device::Metal(metal) => Some(metal.current_allocated_size() as u64),
        _ => None,
    };
    now.map(|now: u64| METAL_PEAK.fetch_max(now, Relaxed).max(now))
}

/// The most so far: on a GPU, or else of the process where Linux says so.
pub(crate) fn peak(device: &Device) -> Option<Peak> {
    let pool = sample(device).or_else(|| pool_bytes(device).map(|[_, most, _]| most));
    Some(Peak {
        bytes: pool.or_else(resident_peak)?,
        of_pool: pool.is_some(),
    })
}

/// The same in a benchmark's terms. What a GPU has used in all is for its sensors to say.
pub(crate) fn peaks(device: &Device) -> MemoryPeaks {
    let (mut peaks, pool) = (MemoryPeaks::default(), pool_bytes(device));
    peaks.used_bytes = device.is_cpu().then(resident_peak).flatten();
    (peaks.allocated_bytes, peaks.reserved_bytes) =
        pool.map(|[_, most, reserved]| (most, reserved)).unzip();
    peaks.reserved_bytes = peaks.reserved_bytes.or_else(|| sample(device));
    peaks
}

/// Starts the peaks again from what is in use now, where the system allows it.
pub(crate) fn forget_peaks(device: &Device) {
    // 5 resets the high-water mark and nothing else, says proc_pid_clear_refs(5).
    let _ = std::fs::write("/proc/self/clear_refs", "5");
    forget_pool_peaks(device);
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

/// Looked up and not linked, as glibc has had it only since 2.33.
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
