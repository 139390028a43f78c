//! What a plan calls a block, and what is known of that very block.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::capture::shortened;

/// It is unique among the blocks that exist, and the same in each process that builds the same model.
pub(super) struct Name {
    key: String,
    given_bytes: usize,
    /// Another model's block may take the key later, but never this.
    serial: u64,
    proven: Mutex<BTreeSet<Manner>>,
}

/// How a block was called: whether to train, and with how many nodes in its graph.
pub(super) type Manner = (bool, usize);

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
            proven: Mutex::default(),
        }
    }

    pub(super) fn is_any_claimed(keys: &BTreeSet<String>) -> bool {
        !claimed().is_disjoint(keys)
    }

    pub(super) fn serial(&self) -> u64 {
        self.serial
    }

    /// The manners in which two runs have given the same gradients, which rules out a draw.
    pub(super) fn proven(&self) -> MutexGuard<'_, BTreeSet<Manner>> {
        self.proven.lock().unwrap_or_else(PoisonError::into_inner)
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
