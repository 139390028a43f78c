//! The layer calls of one trace, and the tensors that each created.

use std::ops::{Deref, Range};

use super::site::{Origin, Site, truncate_name};
use crate::graph::{CallId, TensorOwners};

/// One call of a layer.
#[derive(Default)]
pub(crate) struct CallSite {
    pub(crate) origin: Origin,
    pub(crate) parent: CallId,
    /// How many backward passes the trace had before this call.
    pub(crate) passes_before: u32,
    name: Range<usize>,
}

/// The ids of the tensors that a call created.
#[derive(Clone, Copy)]
pub(crate) struct CreatedTensors {
    /// The lowest id.
    pub(crate) first: usize,
    /// One more than the highest id.
    end: usize,
    pub(crate) count: usize,
}

impl CreatedTensors {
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

/// Empty without layer detail. Otherwise it has [`CallId::UNOWNED`], and then each call in order of
/// entry.
#[derive(Default)]
pub(crate) struct Calls {
    sites: Vec<CallSite>,
    /// All the calls' names in one buffer, so that a call allocates nothing.
    names: String,
    pub(super) owners: TensorOwners,
    /// The ids that the meter itself took, in order. The worker fills this in.
    pub(crate) meter_ids: Vec<usize>,
}

impl Calls {
    pub(crate) fn name(&self, call: &CallSite) -> &str {
        &self.names[call.name.clone()]
    }

    /// Returns a function from a tensor's id to the call that created it.
    pub(crate) fn creators(&self) -> impl FnMut(usize) -> CallId {
        self.owners.cursor()
    }

    /// How many of these ids are not the meter's own.
    pub(crate) fn count_tensors(&self, ids: Range<usize>) -> usize {
        let below = |end: usize| self.meter_ids.partition_point(|&id| id < end);
        ids.len() - below(ids.end).saturating_sub(below(ids.start))
    }

    /// The last of these ids that is not the meter's own, or their start if there is none.
    pub(crate) fn last_tensor(&self, mut ids: Range<usize>) -> usize {
        let start = ids.start;
        (ids.rfind(|id| self.meter_ids.binary_search(id).is_err())).unwrap_or(start)
    }

    /// The calls that created tensors, themselves or in the calls inside them, in order of entry.
    /// Tensors that other threads created meanwhile count too.
    pub(crate) fn tensors_created(&self) -> impl Iterator<Item = (CallId, CreatedTensors)> {
        let mut created = vec![CreatedTensors::NONE; self.sites.len()];
        for (call, range) in self.owners.ranges(&self.meter_ids) {
            if let count @ 1.. = self.count_tensors(range.clone()) {
                let (first, end) = (range.start, range.end);
                created[call.index()].include(CreatedTensors { first, end, count });
            }
        }
        for (index, site) in self.sites.iter().enumerate().skip(1).rev() {
            let inner = created[index];
            created[site.parent.index()].include(inner);
        }
        let calls = (0..).map(CallId).zip(created).skip(1);
        calls.filter(|(_, created)| created.count > 0)
    }

    pub(super) fn id_at(&self, index: usize) -> Option<CallId> {
        (index < self.sites.len()).then_some(CallId(index as u32))
    }

    pub(super) fn clear(&mut self) {
        self.sites.clear();
        self.names.clear();
        self.owners.clear();
        self.meter_ids.clear();
    }

    pub(super) fn add_unowned(&mut self) {
        self.sites.push(CallSite::default());
    }

    #[inline]
    pub(super) fn add(&mut self, site: &Site<'_>, parent: CallId, passes_before: u32) -> CallId {
        let name_start = self.names.len();
        if !site.name.is_empty() {
            self.names.push_str(truncate_name(site.name));
        }
        self.sites.push(CallSite {
            origin: site.origin,
            parent,
            passes_before,
            name: name_start..self.names.len(),
        });
        CallId(self.sites.len() as u32 - 1)
    }
}

impl Deref for Calls {
    type Target = [CallSite];

    fn deref(&self) -> &[CallSite] {
        &self.sites
    }
}
