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

/// Random, because containers that share a file may use the same process ids.
pub(super) fn process_key() -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(std::process::id())
}

impl Registration {
    /// `None` where the file cannot be locked.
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

    /// The meters that are registered on the file, this one included.
    pub(super) fn count(&self) -> u32 {
        self.count_in(ALL_BYTES)
    }

    /// Those of them that are in this process.
    pub(super) fn count_in_process(&self) -> u32 {
        self.count_in(self.process_bytes.clone())
    }

    /// The kernel names one lock in a range, so the search goes on at both sides of it.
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
    /// Closing is not enough: a forked child has the file open too.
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
    use nix::fcntl::{FcntlArg, fcntl};
    use nix::libc::{F_RDLCK, F_UNLCK, F_WRLCK, SEEK_SET, c_int, c_short, flock};

    use super::{File, Range};

    pub(super) fn lock(file: &File, bytes: Range<u64>) -> Option<()> {
        set(file, F_RDLCK, bytes)
    }

    pub(super) fn unlock(file: &File, bytes: Range<u64>) {
        set(file, F_UNLCK, bytes);
    }

    /// One of the locks on `bytes` that are not held through `file` itself.
    pub(super) fn find(file: &File, bytes: Range<u64>) -> Option<Range<u64>> {
        let mut lock = request(F_WRLCK, bytes)?;
        fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).ok()?;
        let (start, length) = (lock.l_start as u64, lock.l_len as u64);
        // A length of 0 reaches to the end of the file.
        let end = if length == 0 {
            u64::MAX
        } else {
            start + length
        };
        (c_int::from(lock.l_type) != F_UNLCK).then_some(start..end)
    }

    fn set(file: &File, kind: c_int, bytes: Range<u64>) -> Option<()> {
        let outcome = fcntl(file, FcntlArg::F_OFD_SETLK(&request(kind, bytes)?));
        outcome.ok().map(drop)
    }

    fn request(kind: c_int, bytes: Range<u64>) -> Option<flock> {
        Some(flock {
            l_type: kind as c_short,
            l_whence: SEEK_SET as c_short,
            l_start: bytes.start.try_into().ok()?,
            l_len: (bytes.end - bytes.start).try_into().ok()?,
            l_pid: 0,
        })
    }
}

/// Other systems have no such locks, and no RAPL counters to share.
#[cfg(not(target_os = "linux"))]
mod system {
    use super::{File, Range};

    pub(super) fn lock(_: &File, _: Range<u64>) -> Option<()> {
        None
    }

    pub(super) fn unlock(_: &File, _: Range<u64>) {}

    pub(super) fn find(_: &File, _: Range<u64>) -> Option<Range<u64>> {
        None
    }
}
