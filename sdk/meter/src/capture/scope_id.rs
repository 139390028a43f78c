//! Ids that tie a guard to the trace, step or phase that it was opened in.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Identifies a trace, a step or a phase, so that a guard that outlives it does nothing.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct ScopeId(u64);

impl ScopeId {
    /// An id that differs from all others, and from the default.
    pub(super) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}
