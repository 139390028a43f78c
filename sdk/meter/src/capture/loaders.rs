//! Decides which data loaders fetched for a step. A fetch before a step may be for something else,
//! such as validation outside any phase, or a look at the data.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// With more loaders than this between two steps, the oldest count as the step's own.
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
    before_last_step: Vec<LoaderId>,
    /// The loaders in `before_last_step` that fetched for that step.
    of_last_step: Vec<LoaderId>,
    /// Whether a layer has run outside steps since the latest fetch.
    pub(super) layer_has_run: bool,
    /// How many tensors there had been when the latest fetch ended, or when the open step began.
    tensors_so_far: usize,
    /// How many tensors the open step created before its first backward pass.
    forward_tensors: Option<usize>,
}

#[derive(Default)]
struct Loader {
    id: LoaderId,
    is_dropped: bool,
    has_fetched_again: bool,
    /// The most tensors that were made after one of its fetches, before the next fetch or step.
    most_tensors: usize,
    /// Whether layers ran after one of its fetches, before the next fetch or step.
    feeds_layers: bool,
}

impl Loaders {
    pub(super) fn fetch(&mut self, id: LoaderId) {
        let loaders = &mut self.since_last_step;
        match loaders.iter().rposition(|loader| loader.id == id) {
            Some(index) => {
                loaders[index].has_fetched_again = true;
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

    /// `tensors_so_far` counts all that the process has made, here and in the methods below.
    pub(super) fn end_fetch(&mut self, tensors_so_far: usize) {
        self.tensors_so_far = tensors_so_far;
    }

    pub(super) fn note_dropped(&mut self, id: LoaderId) {
        for loader in &mut self.since_last_step {
            loader.is_dropped |= loader.id == id;
        }
    }

    /// Whether a loader has fetched that did not fetch for the last step. Only then must tensors be
    /// counted.
    pub(super) fn has_unknown_loader(&self) -> bool {
        (self.since_last_step.iter()).any(|loader| !self.is_regular(loader))
    }

    fn is_regular(&self, loader: &Loader) -> bool {
        self.of_last_step.contains(&loader.id)
    }

    /// Attributes the work since the latest fetch to that fetch's loader.
    pub(super) fn credit_latest(&mut self, tensors_so_far: usize) {
        let layer_has_run = std::mem::take(&mut self.layer_has_run);
        let tensors = tensors_so_far.saturating_sub(self.tensors_so_far);
        if let Some(latest) = self.since_last_step.last_mut() {
            latest.feeds_layers |= layer_has_run;
            latest.most_tensors = latest.most_tensors.max(tensors);
        }
        self.tensors_so_far = tensors_so_far;
    }

    pub(super) fn end_forward(&mut self, tensors_so_far: usize) {
        let tensors = tensors_so_far.saturating_sub(self.tensors_so_far);
        self.forward_tensors.get_or_insert(tensors);
    }

    /// Returns the loaders that did not fetch for this step: those that fed a model outside it, and
    /// those that were read to their end while another continues. At least one loader is always
    /// taken to be the step's.
    pub(super) fn end_step(&mut self) -> Vec<LoaderId> {
        let (loaders, forward_tensors) = (&self.since_last_step, self.forward_tensors.take());
        let one_continues = loaders.iter().any(|loader| !loader.is_dropped);
        let one_is_regular =
            (loaders.iter()).any(|loader| !loader.is_dropped && self.is_regular(loader));
        let is_unrelated = |loader: &&Loader| {
            // A model with no instrumented layer shows only in the number of its tensors.
            let feeds_a_model = loader.feeds_layers
                || forward_tensors.is_some_and(|forward| 2 * loader.most_tensors > forward);
            // One batch before each step may go through a teacher or an encoder, and then into it.
            let is_occasional = one_is_regular && !self.before_last_step.contains(&loader.id);
            let has_ended = loader.is_dropped && loader.has_fetched_again && one_continues;
            !self.is_regular(loader)
                && (has_ended || (feeds_a_model && (loader.has_fetched_again || is_occasional)))
        };
        let mut unrelated: Vec<_> = (loaders.iter().filter(is_unrelated))
            .map(|loader| loader.id)
            .collect();
        if unrelated.len() == loaders.len() {
            unrelated.pop();
        }
        self.before_last_step.clear();
        (self.before_last_step).extend(self.since_last_step.drain(..).map(|loader| loader.id));
        self.of_last_step.clone_from(&self.before_last_step);
        self.of_last_step.retain(|id| !unrelated.contains(id));
        self.layer_has_run = false;
        unrelated
    }
}
