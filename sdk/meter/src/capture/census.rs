//! Which tensors got a gradient in the first training step, and which should have.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use candle_core::Tensor;
use candle_core::backprop::GradStore;
use rustc_hash::FxHashMap;

use super::watermark::{number, ordinal};

thread_local! {
    /// Of the metered optimizers that were made on this thread, which may not have stepped yet.
    static ROSTERS: RefCell<Vec<Weak<Roster>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    /// Empty if no map has it.
    pub(crate) name: String,
    pub(crate) ordinal: usize,
    pub(crate) dims: Vec<usize>,
}

/// The variables that an optimizer updates, unless it was made out of the meter's sight.
#[derive(Debug)]
pub(crate) struct Roster(Option<Vec<Parameter>>);

pub(crate) struct Census {
    /// The variables in the meter's maps.
    pub(crate) mapped: Vec<Parameter>,
    /// Those that the optimizers have, if that is known.
    pub(crate) optimized: Option<Vec<Parameter>>,
    /// Shapes by tensor number. candle leaves a gradient for each variable that it reached, and also
    /// for each constant that fed the graph, so those show where the graph ends.
    pub(crate) gradients: FxHashMap<usize, Vec<usize>>,
}

impl Parameter {
    /// `None` for a tensor of integers, which cannot train.
    pub(crate) fn new(name: &str, tensor: &Tensor) -> Option<Self> {
        tensor.dtype().is_float().then(|| Self {
            name: name.to_owned(),
            ordinal: ordinal(tensor),
            dims: tensor.dims().to_vec(),
        })
    }

    pub(crate) fn elements(&self) -> u64 {
        self.dims.iter().map(|&size| size as u64).product()
    }
}

impl Roster {
    /// It counts for as long as the result is kept.
    pub(crate) fn register(variables: Option<Vec<Parameter>>) -> Arc<Self> {
        let roster = Arc::new(Self(variables));
        let _ = ROSTERS.try_with(|rosters| {
            let mut rosters = rosters.borrow_mut();
            rosters.retain(|roster| roster.strong_count() > 0);
            rosters.push(Arc::downgrade(&roster));
        });
        roster
    }
}

impl Census {
    pub(super) fn new(mapped: Vec<Parameter>) -> Self {
        let rosters =
            ROSTERS.try_with(|it| Vec::from_iter(it.borrow().iter().flat_map(Weak::upgrade)));
        let rosters = rosters.unwrap_or_default();
        let lists: Option<Vec<_>> = rosters.iter().map(|roster| roster.0.clone()).collect();
        Self {
            mapped,
            optimized: lists
                .map(|lists| lists.concat())
                .filter(|all| !all.is_empty()),
            gradients: FxHashMap::default(),
        }
    }

    pub(super) fn add(&mut self, gradients: &GradStore) {
        let shape = |&id| Some((number(id), gradients.get_id(id)?.dims().to_vec()));
        self.gradients.extend(gradients.get_ids().filter_map(shape));
    }
}
