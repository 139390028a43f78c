//! A block's identity: the name that plans use for it, and what is known about that block.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use crate::capture::truncate_name;
use crate::sync::lock;

/// The key is unique among the blocks that exist, and the same in each process that builds the same
/// model.
pub(super) struct BlockName {
    key: String,
    given_bytes: usize,
    /// Another model's block may reuse the key later, but never the serial.
    serial: u64,
    /// One for evaluation, and one for training.
    modes: [Mode; 2],
}

#[derive(Default)]
struct Mode {
    has_been_called: AtomicBool,
    /// Whether the block cannot run twice.
    is_kept: AtomicBool,
}

/// The keys of the blocks that exist.
fn keys_in_use() -> MutexGuard<'static, BTreeSet<String>> {
    static KEYS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    lock(&KEYS)
}

impl BlockName {
    pub(super) fn register(given: &str) -> Self {
        let (given, mut keys_in_use) = (truncate_name(given), keys_in_use());
        let (mut key, mut duplicates) = (given.to_owned(), 0);
        while keys_in_use.contains(&key) {
            duplicates += 1;
            key = format!("{given}#{duplicates}");
        }
        keys_in_use.insert(key.clone());
        let given_bytes = given.len();
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = SERIALS.fetch_add(1, Relaxed);
        Self {
            key,
            given_bytes,
            serial,
            modes: Default::default(),
        }
    }

    pub(super) fn any_exists(keys: &BTreeSet<String>) -> bool {
        !keys_in_use().is_disjoint(keys)
    }

    pub(super) fn serial(&self) -> u64 {
        self.serial
    }

    /// Notes a recomputed call, and returns whether it is the first in this mode.
    pub(super) fn note_call(&self, is_training: bool) -> bool {
        let mode = &self.modes[usize::from(is_training)];
        !mode.has_been_called.swap(true, Relaxed)
    }

    /// Notes that the block cannot run twice in this mode.
    pub(super) fn set_kept(&self, is_training: bool) {
        self.modes[usize::from(is_training)]
            .is_kept
            .store(true, Relaxed);
    }

    pub(super) fn is_kept(&self, is_training: bool) -> bool {
        self.modes[usize::from(is_training)].is_kept.load(Relaxed)
    }

    pub(super) fn key(&self) -> &str {
        &self.key
    }

    pub(super) fn given(&self) -> &str {
        &self.key[..self.given_bytes]
    }
}

impl Drop for BlockName {
    fn drop(&mut self) {
        keys_in_use().remove(&self.key);
    }
}
