//! The layer calls of one trace.

use std::ops::{Deref, Range};

use rustc_hash::FxHashMap;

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

/// Some tensors.
#[derive(Clone, Copy)]
pub(crate) struct Made {
    /// The lowest of their numbers.
    pub(crate) first: usize,
    /// Above the highest.
    end: usize,
    pub(crate) count: usize,
}

impl Made {
    const NONE: Self = Self {
        first: usize::MAX,
        end: 0,
        count: 0,
    };

    fn include(&mut self, more: Self) {
        self.first = self.first.min(more.first);
        self.end = self.end.max(more.end);
        self.count += more.count;
    }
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

    /// Looks up the call that made a tensor, by its number.
    pub(crate) fn makers(&self) -> impl FnMut(usize) -> CallId {
        self.owners.cursor()
    }

    /// The calls that made tensors, themselves or in the calls inside them, in order of entry.
    /// Other threads' tensors count too.
    pub(crate) fn tensors_made(&self) -> impl Iterator<Item = (CallId, Made)> {
        let mut made = vec![Made::NONE; self.sites.len()];
        for (call, range) in self.owners.ranges() {
            let (first, end, count) = (range.start, range.end, range.len());
            made[call.index()].include(Made { first, end, count });
        }
        for (index, site) in self.sites.iter().enumerate().skip(1).rev() {
            let inner = made[index];
            made[site.parent.index()].include(inner);
        }
        let calls = (0..).map(CallId).zip(made).skip(1);
        calls.filter(|(_, made)| made.count > 0)
    }

    /// The outermost calls that have a sibling of their sort, as a model's blocks do, or else all the
    /// outermost. Each comes with the numbers of its tensors.
    pub(super) fn blocks(&self) -> Vec<(CallId, Range<usize>)> {
        let sort = |site: &CallSite| (site.parent.index(), self.name(site), site.origin.module);
        let mut counts = FxHashMap::<_, usize>::default();
        (self.sites.iter().skip(1)).for_each(|site| *counts.entry(sort(site)).or_default() += 1);
        let any_repeat = counts.values().any(|&count| count > 1);
        let mut blocks = Vec::<(CallId, Range<usize>)>::new();
        for (call, made) in self.tensors_made() {
            let is_outermost = blocks.last().is_none_or(|(_, last)| made.first >= last.end);
            if is_outermost && (!any_repeat || counts[&sort(&self.sites[call.index()])] > 1) {
                blocks.push((call, made.first..made.end));
            }
        }
        blocks
    }

    pub(super) fn id_at(&self, index: usize) -> Option<CallId> {
        (index < self.sites.len()).then_some(CallId(index as u32))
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
    pub(super) fn next_id(&self) -> CallId {
        CallId(self.sites.len() as u32)
    }

    #[inline]
    pub(super) fn add(&mut self, site: &Site<'_>, parent: CallId, passes_before: u32) {
        let name_start = self.names.len();
        if !site.name.is_empty() {
            self.names.push_str(shortened(site.name));
        }
        self.sites.push(CallSite {
            origin: site.origin,
            parent,
            passes_before,
            name: name_start..self.names.len(),
        });
    }
}

impl Deref for Calls {
    type Target = [CallSite];

    fn deref(&self) -> &[CallSite] {
        &self.sites
    }
}
