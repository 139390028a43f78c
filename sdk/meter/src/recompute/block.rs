//! The backward pass of a recomputed block. When the gradient of its result arrives, the block runs
//! again, and a backward pass of its own finds the gradients of its inputs and variables.

use std::sync::Arc;

use candle_core::{Error, Result, Tensor};

use super::compare::are_equal;
use super::fingerprint::Fingerprint;
use super::layout::{inverse, order_in_memory, permuted};
use super::local::BlockScope;
use super::ops::{fail_on_backward, seed_gradient};
use super::proxies::{InputProxies, Target};
use super::rng::replay_draws;
use crate::capture::{self, BlockPosition};
use crate::graph::keeps_gradient_graphs;
use crate::memory::BlockGraph;

const NOT_THE_SAME: &str = "did not do the same when it ran again, so its gradients would be \
    wrong. Use `candle_meter::Dropout`, put other random draws in `candle_meter::replayed`, and \
    change no weight or cache between its forward and backward passes";
const OTHER_VARIABLES: &str =
    "used other variables when it ran again. Do not create variables in its forward pass";
const SECOND_ORDER: &str = "cannot give gradients of gradients. Turn its recomputation off";

/// A block's forward function.
pub(super) type Body = Box<dyn Fn(&[Tensor]) -> Result<Tensor> + Send + Sync>;

/// What one call of a block keeps for its backward pass.
pub(super) struct Block {
    pub(super) name: String,
    pub(super) inputs: Vec<Tensor>,
    pub(super) activations: Activations,
    pub(super) targets: Vec<Target>,
    /// The order of the result's dimensions in memory.
    pub(super) order: Vec<usize>,
    /// Kept for the account of the pass, if that may be wanted.
    pub(super) _graph: Option<Arc<BlockGraph>>,
}

pub(super) enum Activations {
    Dropped(Rerun),
    /// The call showed that the block cannot run twice, so this has its graph.
    Kept(InputProxies, Tensor),
}

/// What it takes to run a block again, and to check that it did the same.
pub(super) struct Rerun {
    pub(super) body: Body,
    pub(super) draws: Vec<Tensor>,
    pub(super) fingerprint: Fingerprint,
    pub(super) position: Option<BlockPosition>,
}

impl Block {
    /// The tensors that get a gradient from the block.
    pub(super) fn targets(&self) -> impl Iterator<Item = &Tensor> {
        self.targets.iter().map(|target| match target {
            Target::Input(index) => &self.inputs[*index],
            Target::Variable(variable) => variable,
        })
    }

    /// The gradient of each target, given that of the `result`.
    pub(super) fn backward(&self, result: &Tensor, gradient: &Tensor) -> Result<Vec<Tensor>> {
        if gradient.track_op() {
            return Err(self.error(SECOND_ORDER));
        }
        let (proxies, output) = match &self.activations {
            Activations::Dropped(rerun) => self.run_again(rerun, result)?,
            Activations::Kept(proxies, output) => (proxies.clone(), output.clone()),
        };
        let root = seed_gradient(&output, gradient)?;
        let probed = capture::attach_inner_probes(&root);
        let start = probed.as_ref().map_or(&root, |(_, probed)| probed);
        let mut gradients = start.backward()?;
        drop(probed);

        let take = |target: &Target| match target {
            Target::Input(index) => {
                let gradient = gradients.remove(proxies.copy_of(*index)?)?.detach();
                permuted(&gradient, &inverse(&order_in_memory(&self.inputs[*index]))).ok()
            }
            Target::Variable(variable) => Some(gradients.remove(variable)?.detach()),
        };
        let found: Option<Vec<_>> = self.targets.iter().map(take).collect();
        let found = found.ok_or_else(|| self.error(OTHER_VARIABLES))?;
        self.targets()
            .zip(found)
            .map(|(target, gradient)| self.forbid_second_order(target, gradient))
            .collect()
    }

    /// In plain candle, the gradient of an input that is a variable can go into another loss, as a
    /// gradient penalty. Here that must fail, rather than treat the gradient as a constant.
    fn forbid_second_order(&self, target: &Tensor, gradient: Tensor) -> Result<Tensor> {
        let is_input = || self.inputs.iter().any(|input| input.id() == target.id());
        match keeps_gradient_graphs() || (target.is_variable() && is_input()) {
            true => fail_on_backward(target, &gradient, self.message(SECOND_ORDER)),
            false => Ok(gradient),
        }
    }

    fn run_again(&self, rerun: &Rerun, result: &Tensor) -> Result<(InputProxies, Tensor)> {
        let _scope = BlockScope::enter();
        let _replay = capture::begin_replay(rerun.position);
        let proxies = InputProxies::new(&self.inputs, false)?;
        let output = replay_draws(&rerun.draws, || (rerun.body)(&proxies.inputs))?;

        let differs = || self.error(NOT_THE_SAME);
        let dense = permuted(&output, &self.order).map_err(|_| differs())?;
        let fingerprint = proxies.fingerprint(&output.sorted_nodes())?;
        let fingerprint = fingerprint.ok_or_else(differs)?;
        if !are_equal(&dense, result)? || !fingerprint.matches(&rerun.fingerprint)? {
            return Err(differs());
        }
        if fingerprint.variables != rerun.fingerprint.variables {
            return Err(self.error(OTHER_VARIABLES));
        }
        Ok((proxies, dense))
    }

    fn error(&self, problem: &str) -> Error {
        Error::msg(self.message(problem))
    }

    fn message(&self, problem: &str) -> String {
        format!("the recomputed block {:?} {problem}", self.name)
    }
}
