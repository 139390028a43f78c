//! Checks each step on a CPU for NaN and infinity, at almost no cost.
//!
//! Such a value spreads to the gradients of all earlier variables. So only the loss and a few small
//! variables at the start of the graph are read, until one of them is not finite.

use candle_core::Tensor;

use super::finite::scan;
use super::origin::{self, Cause, Origin};
use crate::graph::{GradientSource, Role, SnapshotView};

const MAX_WATCHED: usize = 8;
/// A watched variable has at most so many elements, or this share of all.
const SMALL_ELEMENTS: usize = 4096;
const SMALL_SHARE: f64 = 0.02;
/// Loss scaling skips the update after an overflow, and finds its scale in fewer passes than this.
const MAX_SKIPPED_PASSES: u32 = 24;
/// Each search for an operator costs a backward pass.
const MAX_SEARCHES: u32 = 64;

#[derive(Default)]
pub(crate) struct NonFiniteWatch {
    watched: Vec<Tensor>,
    /// The latest gradient that was not finite, with its variable. It matters only if it is applied.
    pending: Option<(Origin, Tensor)>,
    bad_passes_in_a_row: u32,
    searches: u32,
    has_bad_loss: bool,
    has_bad_weights: bool,
}

impl NonFiniteWatch {
    /// Chooses variables such that one of them comes before each operator, as far as possible.
    pub(crate) fn choose_variables(&mut self, graph: SnapshotView<'_>, tensors: &[&Tensor]) {
        let nodes = graph.nodes.iter().zip(tensors);
        let variables = nodes.filter(|(node, _)| node.role == Role::Variable);
        let elements: usize = variables.map(|(_, tensor)| tensor.elem_count()).sum();
        let max_elements = SMALL_ELEMENTS.max((SMALL_SHARE * elements as f64) as usize);

        self.watched.clear();
        let is_weight = graph.weights();
        // For a weight, a small variable in it. For any other node, whether it follows a watched one.
        let (mut small, mut is_covered) = (vec![None; tensors.len()], vec![false; tensors.len()]);
        for (index, node) in graph.nodes.iter().enumerate() {
            let mut inputs = graph
                .input_indices(node)
                .iter()
                .map(|&input| input as usize);
            let variable = inputs.clone().find_map(|input| small[input]);
            if node.role == Role::Variable {
                let tensor = tensors[index];
                small[index] = (tensor.elem_count() <= max_elements && tensor.device().is_cpu())
                    .then_some(tensor);
            } else if is_weight[index] {
                small[index] = variable;
            } else if inputs.any(|input| is_covered[input]) {
                is_covered[index] = true;
            } else if let Some(variable) = variable.filter(|_| self.watched.len() < MAX_WATCHED) {
                self.watched.push(variable.clone());
                is_covered[index] = true;
            }
        }
    }

    /// Whether this is the run's first loss that is not finite.
    pub(crate) fn is_first_bad_loss(&self, loss: &Tensor) -> bool {
        !self.has_bad_loss && scan(loss).is_some()
    }

    pub(crate) fn examine_loss(&mut self, loss: &Tensor, step: u64) -> Option<Origin> {
        let origin = origin::in_forward(loss, step)?;
        self.has_bad_loss = true;
        Some(origin)
    }

    /// Whether a pass has given a watched variable, or one of `more`, a value that is not finite.
    pub(crate) fn has_bad_gradient(
        &mut self,
        gradients: GradientSource<'_>,
        more: &[&Tensor],
    ) -> bool {
        let mut variables = self.watched.iter().chain(more.iter().copied());
        let is_bad = !self.is_over()
            && variables.any(|variable| result(gradients, variable).and_then(scan).is_some());
        self.bad_passes_in_a_row = u32::from(is_bad) * (self.bad_passes_in_a_row + 1);
        is_bad
    }

    pub(crate) fn examine_gradients(
        &mut self,
        loss: &Tensor,
        gradients: GradientSource<'_>,
        step: u64,
    ) -> Option<()> {
        let cause = match gradients {
            GradientSource::Stored(_) => Cause::Backward,
            GradientSource::Implied(_) => Cause::BackwardStep,
        };
        let mut last_first = loss
            .sorted_nodes()
            .into_iter()
            .filter(|node| node.is_variable());
        let (variable, value) = last_first
            .find_map(|variable| Some((variable, scan(result(gradients, variable)?)?)))?;
        let mut found = Origin::in_variable(step, cause, value, variable);
        if self.searches < MAX_SEARCHES {
            self.searches += 1;
            found = origin::in_backward(loss, found);
        }
        self.pending = Some((found, variable.clone()));
        Some(())
    }

    /// For the end of a step. Returns where it began, if weights are no longer finite.
    pub(crate) fn check_weights(&mut self, more: &[&Tensor], step: u64) -> Option<Origin> {
        if self.is_over() {
            return None;
        }
        let never_recovers = self.bad_passes_in_a_row >= MAX_SKIPPED_PASSES;
        let applied =
            (self.pending).take_if(|(_, variable)| never_recovers || scan(variable).is_some());
        let found = applied.map(|(origin, _)| origin).or_else(|| {
            let mut variables = self.watched.iter().chain(more.iter().copied());
            variables.find_map(|variable| {
                Some(Origin::in_variable(
                    step,
                    Cause::Update,
                    scan(variable)?,
                    variable,
                ))
            })
        });
        self.has_bad_weights = found.is_some();
        found
    }

    /// All that follows the first fault is its consequence.
    fn is_over(&self) -> bool {
        self.has_bad_loss || self.has_bad_weights
    }
}

/// What a pass has left for a variable: its gradient, or else its updated weights.
fn result<'a>(gradients: GradientSource<'a>, variable: &'a Tensor) -> Option<&'a Tensor> {
    match gradients {
        GradientSource::Stored(store) => store.get(variable),
        GradientSource::Implied(_) => Some(variable),
    }
}
