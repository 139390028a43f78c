//! What a plan calls a block, and what is known of that very block.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::capture::shortened;

/// It is unique among the blocks that exist, and the same in each process that builds the same model.
pub(super) struct Name {
    key: String,
    given_bytes: usize,
    /// Another model's block may take the key later, but never this.
    serial: u64,
    /// In evaluation, and in training.
    modes: [Mode; 2],
}

#[derive(Default)]
struct Mode {
    has_been_called: AtomicBool,
    /// Whether the block cannot run twice.
    is_kept: AtomicBool,
}

thread_local! {
    static KEPT_CALLS: Cell<u64> = const { Cell::new(0) };
}

fn claimed() -> MutexGuard<'static, BTreeSet<String>> {
    static CLAIMED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    CLAIMED.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Name {
    pub(super) fn claim(given: &str) -> Self {
        let (given, mut claimed) = (shortened(given), claimed());
        let (mut key, mut namesakes) = (given.to_owned(), 0);
        while claimed.contains(&key) {
            namesakes += 1;
            key = format!("{given}#{namesakes}");
        }
        claimed.insert(key.clone());
        let given_bytes = given.len();
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
        Self {
            key,
            given_bytes,
            serial,
            modes: Default::default(),
        }
    }

    pub(super) fn is_any_claimed(keys: &BTreeSet<String>) -> bool {
        !claimed().is_disjoint(keys)
    }

    pub(super) fn serial(&self) -> u64 {
        self.serial
    }

    /// Returns whether it is the first that is recomputed in this mode.
    pub(super) fn note_call(&self, trains: bool) -> bool {
        let mode = &self.modes[usize::from(trains)];
        !mode.has_been_called.swap(true, Ordering::Relaxed)
    }

    /// Notes that it cannot run twice in this mode.
    pub(super) fn keep(&self, trains: bool) {
        self.modes[usize::from(trains)]
            .is_kept
            .store(true, Ordering::Relaxed);
        KEPT_CALLS.set(KEPT_CALLS.get() + 1);
    }

    pub(super) fn is_kept(&self, trains: bool) -> bool {
        self.modes[usize::from(trains)]
            .is_kept
            .load(Ordering::Relaxed)
    }

    /// Rises when a call on this thread proves that its block cannot run twice. The blocks around it
    /// cannot see that call's graph.
    pub(super) fn kept_calls() -> u64 {
        KEPT_CALLS.get()
    }

    pub(super) fn key(&self) -> &str {
        &self.key
    }

    pub(super) fn given(&self) -> &str {
        &self.key[..self.given_bytes]
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        claimed().remove(&self.key);
    }
}
