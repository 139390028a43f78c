//! Asks the scheduler to run a thread as soon as it wakes, even if every core is busy.

/// Since Linux 6.6, a thread that wakes may wait for the running one's time slice to end. Since
/// 6.12, one that asks for a shorter slice does not. That needs no privilege, gives the thread no
/// more time, and is ignored by other versions. See sched_setattr(2).
#[cfg(target_os = "linux")]
pub(crate) fn shorten_own() {
    const SHORTEST_SLICE_NS: u64 = 100_000;
    const THIS_THREAD: libc::c_long = 0;
    const NO_FLAGS: libc::c_long = 0;
    // SAFETY: the structure has only integers.
    let mut own: libc::sched_attr = unsafe { std::mem::zeroed() };
    let size = size_of_val(&own);
    // SAFETY: the call writes at most `size` bytes through the pointer.
    let status = unsafe {
        libc::syscall(
            libc::SYS_sched_getattr,
            THIS_THREAD,
            &raw mut own,
            size,
            NO_FLAGS,
        )
    };
    if status == 0 && own.sched_policy == libc::SCHED_OTHER as u32 {
        own.sched_runtime = SHORTEST_SLICE_NS;
        // SAFETY: the call reads the structure, whose size the first call has set.
        unsafe {
            libc::syscall(
                libc::SYS_sched_setattr,
                THIS_THREAD,
                &raw const own,
                NO_FLAGS,
            )
        };
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn shorten_own() {}
