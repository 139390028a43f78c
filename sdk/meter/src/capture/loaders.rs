//! Tells the batches that were fetched for a step from those fetched for something else before it,
//! such as validation outside any phase, or a look at the data.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Beyond so many between two steps, the oldest count as the step's own.
const MAX_LOADERS: usize = 64;

/// One iterator from `Meter::data`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct LoaderId(u32);

impl LoaderId {
    /// Any loading inside a step, which is always that step's.
    pub(crate) const IN_STEP: Self = Self(0);

    pub(crate) fn new() -> Self {
        static LAST: AtomicU32 = AtomicU32::new(0);
        Self(LAST.fetch_add(1, Relaxed).wrapping_add(1).max(1))
    }
}

/// The loaders that have fetched since the last step of a phase.
#[derive(Default)]
pub(super) struct Loaders {
    /// In the order of their latest fetches.
    since_last_step: Vec<Loader>,
    of_last_step: Vec<LoaderId>,
    /// Whether a layer has run outside steps since the latest fetch.
    pub(super) layer_has_run: bool,
}

#[derive(Default)]
struct Loader {
    id: LoaderId,
    is_dropped: bool,
    has_fetched_again: bool,
    /// Whether layers ran between two of its fetches.
    feeds_layers: bool,
}

impl Loaders {
    pub(super) fn fetch(&mut self, id: LoaderId) {
        let (loaders, layer_has_run) = (&mut self.since_last_step, self.layer_has_run);
        self.layer_has_run = false;
        match loaders.iter().rposition(|loader| loader.id == id) {
            Some(index) => {
                loaders[index].has_fetched_again = true;
                loaders[index].feeds_layers |= layer_has_run;
                loaders[index..].rotate_left(1);
            }
            None => {
                if loaders.len() == MAX_LOADERS {
                    loaders.remove(0);
                }
                loaders.push(Loader {
                    id,
                    ..Loader::default()
                });
            }
        }
    }

    pub(super) fn note_dropped(&mut self, id: LoaderId) {
        for loader in &mut self.since_last_step {
            loader.is_dropped |= loader.id == id;
        }
    }

    /// Returns the loaders that did not fetch for this step: those that fed layers outside it, and
    /// those that were read to their end while another goes on. One loader always did.
    pub(super) fn end_step(&mut self) -> Vec<LoaderId> {
        let loaders = &self.since_last_step;
        let one_goes_on = loaders.iter().any(|loader| !loader.is_dropped);
        let is_unrelated = |loader: &&Loader| {
            let has_ended = loader.is_dropped && loader.has_fetched_again && one_goes_on;
            (loader.feeds_layers || has_ended) && !self.of_last_step.contains(&loader.id)
        };
        let mut unrelated: Vec<_> = (loaders.iter().filter(is_unrelated))
            .map(|loader| loader.id)
            .collect();
        if unrelated.len() == loaders.len() {
            unrelated.pop();
        }
        let all = self.since_last_step.drain(..).map(|loader| loader.id);
        self.of_last_step.clear();
        self.of_last_step
            .extend(all.filter(|id| !unrelated.contains(id)));
        self.layer_has_run = false;
        unrelated
    }
}
