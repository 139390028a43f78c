//! What a plan calls a block.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::capture::shortened;

/// It is unique among the blocks that exist, and the same in each process that builds the same model.
pub(super) struct Name {
    key: String,
    given_bytes: usize,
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
        Self { key, given_bytes }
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
