//! Which tensors got a gradient in the first training step, and which should have.

use std::any::type_name;
use std::cell::RefCell;
use std::sync::{Arc, Weak};

use candle_core::{Tensor, Var};
use candle_nn::{AdamW, SGD};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::Gradients;
use super::watermark::ordinal;
use crate::recompute::Watched;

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
    pub(crate) bytes: u64,
}

/// The variables that an optimizer updates, unless it was made out of the meter's sight.
#[derive(Debug)]
pub(crate) struct Roster {
    variables: Option<Vec<Parameter>>,
    /// How many tensors it keeps for each variable, if it is one of candle's own.
    moments: Option<u64>,
    /// The numbers of its variables.
    numbers: FxHashSet<usize>,
    /// Keeps its variables known to recomputed blocks.
    _watched: Option<Watched>,
}

pub(crate) struct Census {
    /// The variables in the meter's maps.
    pub(crate) mapped: Vec<Parameter>,
    /// Those that the optimizers have, if that is known.
    pub(crate) optimized: Option<Vec<Parameter>>,
    /// Those of the optimizers that stepped, if any did and that is known.
    pub(crate) stepped: Option<Vec<Parameter>>,
    /// Shapes by tensor number. candle leaves a gradient for each variable that it reached, and also
    /// for each constant that fed the graph, so those show where the graph ends. They are inline for
    /// the reason that [surveys](super::surveys) are allocated together.
    pub(crate) gradients: FxHashMap<usize, SmallVec<[usize; 6]>>,
}

impl Parameter {
    /// `None` for a tensor of integers, which cannot train.
    pub(crate) fn new(name: &str, tensor: &Tensor) -> Option<Self> {
        tensor.dtype().is_float().then(|| Self {
            name: name.to_owned(),
            ordinal: ordinal(tensor),
            dims: tensor.dims().to_vec(),
            bytes: super::bytes(tensor),
        })
    }

    pub(crate) fn elements(&self) -> u64 {
        self.dims.iter().map(|&size| size as u64).product()
    }
}

impl Roster {
    /// It counts for as long as the result is kept.
    pub(crate) fn register<O>(variables: Option<&[Var]>) -> Arc<Self> {
        let known = [(type_name::<SGD>(), 0), (type_name::<AdamW>(), 2)];
        let moments = known
            .into_iter()
            .find(|(name, _)| *name == type_name::<O>())
            .map(|it| it.1);
        let describe = |all: &[Var]| {
            all.iter()
                .filter_map(|var| Parameter::new("", var))
                .collect()
        };
        let roster = Arc::new(Self {
            variables: variables.map(describe),
            moments,
            numbers: (variables.into_iter().flatten())
                .map(|variable| ordinal(variable))
                .collect(),
            _watched: variables.map(Watched::variables),
        });
        let _ = ROSTERS.try_with(|rosters| {
            let mut rosters = rosters.borrow_mut();
            rosters.retain(|roster| roster.strong_count() > 0);
            rosters.push(Arc::downgrade(&roster));
        });
        roster
    }

    fn all() -> Vec<Arc<Self>> {
        let alive = |all: &RefCell<Vec<_>>| all.borrow().iter().flat_map(Weak::upgrade).collect();
        ROSTERS.try_with(alive).unwrap_or_default()
    }

    /// Tells whether a variable is known to be a weight of one of this thread's optimizers.
    pub(crate) fn weights() -> impl Fn(&Tensor) -> bool {
        let all = Self::all();
        move |variable| (all.iter()).any(|roster| roster.numbers.contains(&ordinal(variable)))
    }

    /// The most that this thread's optimizers keep for a variable, if that is known of them all.
    pub(crate) fn moments() -> Option<u64> {
        let each: Option<Vec<_>> = Self::all().iter().map(|roster| roster.moments).collect();
        each?.into_iter().max()
    }
}

impl Census {
    pub(super) fn new(mapped: Vec<Parameter>) -> Self {
        let lists: Option<Vec<_>> = Roster::all()
            .iter()
            .map(|it| it.variables.clone())
            .collect();
        Self {
            mapped,
            optimized: lists
                .map(|lists| lists.concat())
                .filter(|all| !all.is_empty()),
            stepped: None,
            gradients: FxHashMap::default(),
        }
    }

    pub(crate) fn note_step(&mut self, roster: &Roster) {
        if let Some(variables) = &roster.variables {
            self.stepped
                .get_or_insert_default()
                .extend_from_slice(variables);
        }
    }

    pub(super) fn add(&mut self, gradients: Gradients<'_>) {
        let shapes = gradients.list().into_iter();
        self.gradients.extend(
            shapes.map(|(tensor, gradient)| (tensor, SmallVec::from_slice(&gradient.dims))),
        );
    }
}
