//! Finds which layer call created a tensor, without touching the layer's tensors.
//!
//! Taking a [tensor id](super::ids) at each layer boundary divides the ids into ranges, and each
//! range belongs to one call.

use std::ops::Range;

/// A layer call's index in its trace.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct CallId(pub(crate) u32);

impl CallId {
    /// Stands for the work of a step that is outside every layer.
    pub(crate) const UNOWNED: Self = Self(0);

    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// The id that was taken at each boundary, with the call that owns the ids from there on.
#[derive(Default)]
pub(crate) struct TensorOwners(Vec<(usize, CallId)>);

impl TensorOwners {
    /// Tensors up to this id are older than every call.
    pub(super) fn first(&self) -> usize {
        self.0.first().map_or(usize::MAX, |from| from.0)
    }

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    /// Gives the ids after `boundary` to `owner`. Returns whether the previous range was empty.
    #[inline]
    pub(crate) fn start_range(&mut self, boundary: usize, owner: CallId) -> bool {
        match self.0.last_mut() {
            Some(last) if last.0 + 1 == boundary => {
                *last = (boundary, owner);
                true
            }
            _ => {
                self.0.push((boundary, owner));
                false
            }
        }
    }

    /// Each range of ids with its owner. None of them is empty.
    pub(crate) fn ranges(
        &self,
        meter_ids: &[usize],
    ) -> impl Iterator<Item = (CallId, Range<usize>)> {
        // The last range has no known end, as when a span outlives its step, so it gets one id
        // that is not among the sorted `meter_ids`.
        let last = self.0.last().and_then(|&(from, call)| {
            let id = (from + 1..).find(|id| meter_ids.binary_search(id).is_err())?;
            Some((call, id..id + 1))
        });
        (self.0.windows(2))
            .map(|pair| (pair[0].1, pair[0].0 + 1..pair[1].0))
            .chain(last)
    }

    /// Returns a function from an id to its owner. It is quickest for ids that rise slowly, as
    /// those of a graph walk mostly do.
    pub(crate) fn cursor(&self) -> impl FnMut(usize) -> CallId {
        let boundary = |index: usize| self.0.get(index).map_or(usize::MAX, |from| from.0);
        let (mut next, mut range, mut owner) = (0, 0..boundary(0), CallId::UNOWNED);
        move |id| {
            if !range.contains(&id) {
                next = match (range.end..boundary(next + 1)).contains(&id) {
                    true => next + 1,
                    false => self.0.partition_point(|from| from.0 <= id),
                };
                let start;
                (start, owner) = self.0[..next].last().copied().unwrap_or_default();
                range = start..boundary(next);
            }
            owner
        }
    }
}
