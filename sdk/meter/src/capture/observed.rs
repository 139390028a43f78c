//! The variables that layers use where no backward pass comes to show them, as in evaluation. They
//! tell a model from another of its type.

use std::any::TypeId;
use std::sync::Arc;

use candle_core::Tensor;
use candle_meter_record::clock;
use rustc_hash::FxHashSet;

use super::graph::Use;
use super::operator::known_inputs;
use super::variable_names::VariableNames;
use super::{Span, Trace, ordinal};

#[derive(Default)]
pub(crate) struct Observed {
    pub(crate) uses: Vec<Use>,
    pub(crate) names: Arc<VariableNames>,
    /// The number of the newest result.
    pub(crate) newest: usize,
    visited: FxHashSet<usize>,
}

impl Observed {
    pub(super) fn entries(&self) -> usize {
        self.uses.len() + self.visited.len()
    }
}

/// Returns a layer's `result`, after a look at its graph if it is a tensor and the call is recorded.
#[inline]
pub fn observe<T>(call: &Option<Span>, result: T) -> T {
    if call.is_some()
        && let Some(tensor) = as_tensor(&result)
        && tensor.track_op()
    {
        observe_tensor(tensor);
    }
    result
}

#[cold]
#[inline(never)]
fn observe_tensor(result: &Tensor) {
    super::with_active_lane(|lane| lane.observe(result));
}

#[inline]
fn as_tensor<T>(value: &T) -> Option<&Tensor> {
    downcast(value).or_else(|| {
        downcast::<T, candle_core::Result<Tensor>>(value)?
            .as_ref()
            .ok()
    })
}

/// `Any` would need `T: 'static`, and a layer may return a borrow.
#[inline]
fn downcast<T, U: 'static>(value: &T) -> Option<&U> {
    // SAFETY: the two types are equal but for lifetimes, and neither `U` above has a lifetime.
    (typeid::of::<T>() == TypeId::of::<U>()).then(|| unsafe { &*std::ptr::from_ref(value).cast() })
}

impl Trace {
    /// Walks the nodes behind `result` that this trace made and no earlier result led to.
    pub(super) fn observe(&mut self, result: &Tensor, names: impl FnOnce() -> Arc<VariableNames>) {
        let start = clock::now();
        let observed = self.observed.get_or_insert_with(|| {
            Box::new(Observed {
                names: names(),
                ..Observed::default()
            })
        });
        observed.newest = observed.newest.max(ordinal(result));
        let (oldest, mut owner_of) = (self.calls.owners.first(), self.calls.owners.cursor());
        let mut waiting = vec![result];
        while let Some(node) = waiting.pop() {
            let number = ordinal(node);
            if number > oldest && observed.visited.insert(number) {
                observed.uses.extend(Use::all_of(node, owner_of(number)));
                waiting.extend(known_inputs(node).filter(|input| input.track_op()));
            }
        }
        self.spread_cost += clock::now() - start;
    }
}
