//! Tells whether the program's heap is glibc's, and how much of that is in use.

pub(crate) use platform::{allocator, bytes};

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
mod platform {
    pub(crate) fn allocator() -> Option<&'static str> {
        None
    }

    pub(crate) fn bytes() -> Option<u64> {
        None
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod platform {
    use std::sync::LazyLock;

    use libloading::os::unix::Library;

    #[repr(C)]
    struct MallInfo2([usize; 10]);
    const MAPPED: usize = 4;
    const IN_USE: usize = 7;
    /// Too large for glibc's cache of freed chunks, and too small to change its thresholds.
    const PROBE_BYTES: usize = 100 << 10;
    type Reader = extern "C" fn() -> MallInfo2;

    /// `mallinfo2` is looked up at run time, because glibc has had it only since 2.33. It comes with
    /// whether it sees the program's allocations.
    static MALLINFO2: LazyLock<Option<(Reader, bool)>> = LazyLock::new(|| {
        // SAFETY: mallinfo2(3) takes nothing and returns ten `size_t`, and libc is never unloaded.
        let mallinfo2: Reader = *unsafe { Library::this().get(b"mallinfo2\0") }.ok()?;
        // Other threads disturb some tries.
        let sees_an_allocation = |_| {
            let before = read(mallinfo2);
            let _probe = std::hint::black_box(Vec::<u8>::with_capacity(PROBE_BYTES));
            read(mallinfo2) >= before + PROBE_BYTES as u64
        };
        Some((mallinfo2, (0..16).any(sees_an_allocation)))
    });

    /// An older glibc cannot show that the program has an allocator of its own.
    pub(crate) fn allocator() -> Option<&'static str> {
        Some(if matches!(*MALLINFO2, Some((_, false))) {
            "custom"
        } else {
            "glibc"
        })
    }

    pub(crate) fn bytes() -> Option<u64> {
        MALLINFO2.and_then(|(mallinfo2, is_used)| is_used.then(|| read(mallinfo2)))
    }

    fn read(mallinfo2: Reader) -> u64 {
        let MallInfo2(figures) = mallinfo2();
        (figures[MAPPED] + figures[IN_USE]) as u64
    }
}
