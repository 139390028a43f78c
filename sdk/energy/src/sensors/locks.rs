//! Lets meters find each other through read locks on a file that they can all open.
//!
//! Nothing is created or written, and the kernel releases a lock when its process is killed. Linux's
//! open file description locks are used because they also show between the meters of one process.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

/// Each process has a range of this many bytes, and each of its meters locks one of them.
const BYTES_PER_PROCESS: u64 = 1 << 20;
const PROCESS_KEYS: u64 = 1 << 40;
const ALL_BYTES: Range<u64> = 0..PROCESS_KEYS * BYTES_PER_PROCESS;
/// Bounds the time that counting takes.
const MAX_COUNT: u32 = 4096;

/// One meter's lock, which lasts until it is dropped.
pub(super) struct Registration {
    file: File,
    process_bytes: Range<u64>,
}

/// Identifies this process's byte range. It is random rather than the process id, because
/// containers that share a file may use the same ids.
pub(super) fn process_key() -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(std::process::id())
}

impl Registration {
    /// Takes a lock on `path`. Returns `None` if the file cannot be locked.
    pub(super) fn new(path: &Path, process_key: u64) -> Option<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let first = process_key % PROCESS_KEYS * BYTES_PER_PROCESS;
        let byte = first + SERIAL.fetch_add(1, Ordering::Relaxed) % BYTES_PER_PROCESS;
        let file = File::open(path).ok()?;
        system::lock(&file, byte..byte + 1)?;
        Some(Self {
            file,
            process_bytes: first..first + BYTES_PER_PROCESS,
        })
    }

    /// The number of meters registered on the file, including this one.
    pub(super) fn count(&self) -> u32 {
        self.count_in(ALL_BYTES)
    }

    /// The number of those meters that are in this process.
    pub(super) fn count_in_process(&self) -> u32 {
        self.count_in(self.process_bytes.clone())
    }

    /// The kernel reports only one lock in a range, so the search continues on both sides of it.
    fn count_in(&self, bytes: Range<u64>) -> u32 {
        let (mut count, mut unsearched) = (1, vec![bytes]);
        while let Some(bytes) = unsearched.pop().filter(|_| count < MAX_COUNT) {
            if let Some(held) = system::find(&self.file, bytes.clone()) {
                count += 1;
                let sides = [bytes.start..held.start, held.end..bytes.end];
                unsearched.extend(sides.into_iter().filter(|side| !side.is_empty()));
            }
        }
        count
    }
}

impl Drop for Registration {
    /// Unlocks explicitly. Closing the file is not enough, as a forked child may have it open too.
    fn drop(&mut self) {
        system::unlock(&self.file, self.process_bytes.clone());
    }
}

/// Whether any meter is registered on `file`.
#[cfg(target_os = "linux")]
pub(super) fn is_registered(file: &File) -> bool {
    system::find(file, ALL_BYTES).is_some()
}

#[cfg(target_os = "linux")]
mod system {
    #![allow(unsafe_code, reason = "neither std nor rustix has these locks")]

    use std::fs::File;
    use std::ops::Range;
    use std::os::fd::AsRawFd;

    use libc::{
        F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK, SEEK_SET, c_int, c_short, flock,
    };

    pub(super) fn lock(file: &File, bytes: Range<u64>) -> Option<()> {
        fcntl(file, F_OFD_SETLK, F_RDLCK, bytes).map(drop)
    }

    pub(super) fn unlock(file: &File, bytes: Range<u64>) {
        fcntl(file, F_OFD_SETLK, F_UNLCK, bytes);
    }

    /// One of the locks on `bytes` that are not held through `file` itself.
    pub(super) fn find(file: &File, bytes: Range<u64>) -> Option<Range<u64>> {
        let lock = fcntl(file, F_OFD_GETLK, F_WRLCK, bytes)?;
        let (start, length) = (lock.l_start as u64, lock.l_len as u64);
        // A length of 0 reaches to the end of the file.
        let end = if length == 0 {
            u64::MAX
        } else {
            start + length
        };
        (c_int::from(lock.l_type) != F_UNLCK).then_some(start..end)
    }

    /// Runs `F_OFD_SETLK` or `F_OFD_GETLK`, and returns the lock as the kernel left it.
    fn fcntl(file: &File, command: c_int, kind: c_int, bytes: Range<u64>) -> Option<flock> {
        let mut lock = flock {
            l_type: kind as c_short,
            l_whence: SEEK_SET as c_short,
            l_start: bytes.start.try_into().ok()?,
            l_len: (bytes.end - bytes.start).try_into().ok()?,
            l_pid: 0,
        };
        // SAFETY: the descriptor is open, and both commands take a pointer to one valid `flock`.
        let status = unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) };
        (status != -1).then_some(lock)
    }
}

/// Other systems have no such locks, and no RAPL counters to share.
#[cfg(not(target_os = "linux"))]
mod system {
    use std::fs::File;
    use std::ops::Range;

    pub(super) fn lock(_: &File, _: Range<u64>) -> Option<()> {
        None
    }

    pub(super) fn unlock(_: &File, _: Range<u64>) {}

    pub(super) fn find(_: &File, _: Range<u64>) -> Option<Range<u64>> {
        None
    }
}
