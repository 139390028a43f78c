//! The settings of the process that the meter's advice asks for. A user's own variables come first.

use bert_trainer::options::Options;

const THREADS: &str = "RAYON_NUM_THREADS";

/// Unless candle is told a number of threads, it counts the cores for every product.
///
/// # Safety
///
/// No other thread may be running, as this changes the environment.
pub(crate) unsafe fn set_threads(options: &Options) {
    if std::env::var_os(THREADS).is_none() {
        let allowed = std::thread::available_parallelism().map_or(1, usize::from);
        // The tiny model's products are over before another thread has woken.
        let most = if options.model == "tiny" { 1 } else { allowed };
        let threads = candle_core::utils::get_num_threads().min(most);
        // SAFETY: the caller has started no thread that could read the environment.
        unsafe { std::env::set_var(THREADS, threads.to_string()) };
    }
}

/// Otherwise glibc gives each step's graph back to the kernel, and faults it in again in the next.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub(crate) fn keep_freed_memory() {
    const NEVER: libc::c_int = -1;
    const LARGEST_THRESHOLD: libc::c_int = 32 << 20;
    if std::env::var_os("MALLOC_TRIM_THRESHOLD_").is_none() {
        // SAFETY: mallopt(3) takes two integers, and only changes how later calls get their memory.
        unsafe {
            libc::mallopt(libc::M_TRIM_THRESHOLD, NEVER);
            libc::mallopt(libc::M_MMAP_THRESHOLD, LARGEST_THRESHOLD);
        }
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(crate) fn keep_freed_memory() {}
