//! The layer calls of one trace.

use std::ops::{Deref, Range};

use super::Site;
use super::site::{Origin, shortened};
use super::watermark::Owners;

/// A layer call's place in its trace.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct CallId(u32);

impl CallId {
    /// Stands for the step itself, outside every layer.
    pub(crate) const UNOWNED: Self = Self(0);

    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Default)]
pub(crate) struct CallSite {
    pub(crate) origin: Origin,
    pub(crate) parent: CallId,
    /// Backward passes in the trace before it.
    pub(crate) passes_before: u32,
    name: Range<usize>,
}

/// Empty without layer detail, else [`CallId::UNOWNED`] and then each call in order of entry.
#[derive(Default)]
pub(crate) struct Calls {
    sites: Vec<CallSite>,
    /// All their names end to end, so that a call allocates nothing.
    names: String,
    pub(super) owners: Owners,
}

impl Calls {
    pub(crate) fn name(&self, call: &CallSite) -> &str {
        &self.names[call.name.clone()]
    }

    pub(super) fn clear(&mut self) {
        self.sites.clear();
        self.names.clear();
        self.owners.clear();
    }

    pub(super) fn add_unowned(&mut self) {
        self.sites.push(CallSite::default());
    }

    #[inline]
    pub(super) fn add(&mut self, site: &Site<'_>, parent: CallId, passes_before: u32) -> CallId {
        let (call, name_start) = (CallId(self.sites.len() as u32), self.names.len());
        if !site.name.is_empty() {
            self.names.push_str(shortened(site.name));
        }
        self.sites.push(CallSite {
            origin: site.origin,
            parent,
            passes_before,
            name: name_start..self.names.len(),
        });
        call
    }
}

impl Deref for Calls {
    type Target = [CallSite];

    fn deref(&self) -> &[CallSite] {
        &self.sites
    }
}
