//! Writes the crash file when an allocation fails. Rust then aborts with no hook on stable, so this
//! handles `SIGABRT`, unless the program does. The process dies just as it would have.

#[cfg(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]
pub(crate) use self::linux::on_failed_allocation;

#[cfg(not(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
pub(crate) fn on_failed_allocation(_: &std::sync::Arc<super::crash_file::CrashFile>) {}

#[cfg(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]
mod linux {
    use std::ffi::{c_int, c_void};
    use std::sync::{Arc, Mutex, Weak};
    use std::time::Duration;

    use candle_meter_record::Shortage;

    use crate::memory::crash_file::CrashFile;
    use crate::sync::lock;

    /// Long enough for the worker to write the steps so far.
    const GRACE: Duration = Duration::from_millis(250);
    /// A handler that hangs is ended by `SIGALRM` after this many seconds.
    const TIMEOUT_S: u32 = 5;
    /// The handler, `abort` and the standard library's calls are fewer frames than this.
    const MAX_FRAMES: usize = 32;

    /// The file of each running meter, and a little memory to give back before they are written.
    static FILES: Mutex<(Vec<Weak<CrashFile>>, Vec<u8>)> = Mutex::new((Vec::new(), Vec::new()));
    const RESERVE_BYTES: usize = 64 << 10;

    // The unwinder of the Itanium C++ ABI, which the standard library links.
    unsafe extern "C" {
        fn _Unwind_Backtrace(
            visit: extern "C" fn(*mut c_void, *mut c_void) -> c_int,
            data: *mut c_void,
        ) -> c_int;
        fn _Unwind_GetRegionStart(frame: *mut c_void) -> usize;
    }

    /// Has `file` written if an allocation fails while it exists.
    pub(crate) fn on_failed_allocation(file: &Arc<CrashFile>) {
        let (files, reserve) = &mut *lock(&FILES);
        files.retain(|file| file.strong_count() > 0);
        files.push(Arc::downgrade(file));
        reserve.reserve(RESERVE_BYTES);
        // SAFETY: all zeros is a valid `sigaction`, each pointer is to one or null, and the handler
        // has the type that is called without `SA_SIGINFO`.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            let status = libc::sigaction(libc::SIGABRT, std::ptr::null(), &raw mut action);
            if status == 0 && action.sa_sigaction == libc::SIG_DFL {
                action.sa_sigaction = handle as *const () as usize;
                libc::sigaction(libc::SIGABRT, &raw const action, std::ptr::null_mut());
            }
        }
    }

    /// A failed allocation aborts outside the allocator, so ordinary code can then run here. Any
    /// other abort may be inside it, and is passed on at once.
    extern "C" fn handle(signal: c_int) {
        // SAFETY: it takes only a number.
        unsafe { libc::alarm(TIMEOUT_S) };
        if is_failed_allocation() {
            match FILES.try_lock() {
                Ok(mut known) => {
                    let (files, reserve) = std::mem::take(&mut *known);
                    drop(reserve);
                    let files = files.iter().filter_map(Weak::upgrade);
                    files.for_each(|file| file.write(Shortage::Allocation));
                    std::thread::sleep(GRACE);
                }
                // Another thread has failed too, and ends the process when it has written the files.
                Err(_) => std::thread::sleep(Duration::from_secs((TIMEOUT_S - 1).into())),
            }
        }
        // SAFETY: they take only numbers.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }

    /// Whether the standard library's function for that is among the callers.
    fn is_failed_allocation() -> bool {
        const GO_ON: c_int = 0;
        const STOP: c_int = 5;
        extern "C" fn visit(frame: *mut c_void, data: *mut c_void) -> c_int {
            // SAFETY: `data` is the pointer below, and `frame` is the unwinder's own.
            let ((frames, is_found), function) = unsafe {
                (
                    &mut *data.cast::<(usize, bool)>(),
                    _Unwind_GetRegionStart(frame),
                )
            };
            *frames += 1;
            *is_found = function == std::alloc::handle_alloc_error as *const () as usize;
            if *is_found || *frames == MAX_FRAMES {
                STOP
            } else {
                GO_ON
            }
        }
        let mut search = (0_usize, false);
        // SAFETY: `search` outlives the call, and has the type that `visit` expects.
        unsafe { _Unwind_Backtrace(visit, (&raw mut search).cast()) };
        search.1
    }
}
