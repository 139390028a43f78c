//! The variables that layers use where no backward pass comes to show them, as in evaluation. They
//! tell a model from another of its type.

use std::sync::Arc;

use candle_core::Tensor;
use candle_meter_record::clock;
use rustc_hash::FxHashSet;

use super::graph::Use;
use super::operator::known_inputs;
use super::variable_names::VariableNames;
use super::{Trace, ordinal};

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

impl Trace {
    /// Whether a layer's result was seen and never went backward, as a teacher's does not.
    pub(super) fn has_uses_outside_graphs(&self) -> bool {
        self.observed.as_ref().is_some_and(|observed| {
            let graphs = self
                .graphs()
                .flat_map(|graph| graph.variables.iter().chain(graph.stand_ins));
            let reached: FxHashSet<_> = graphs.map(|variable| variable.ordinal).collect();
            (observed.uses.iter()).any(|used| !reached.contains(&used.variable))
        })
    }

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
