//! One call of a recomputed block.
//!
//! It runs once on stand-ins for its inputs, which shows the inputs and variables that its result
//! depends on. That graph is dropped, and a copy of the result is [tied](super::ties) to those tensors.
//! When its gradient comes, the block runs again and a backward pass of its own finds theirs.

use std::sync::{Arc, OnceLock};

use candle_core::{Result, Tensor};
use candle_meter_record::Footprint;

use super::draws::replay;
use super::fingerprint::Fingerprint;
use super::first_run::FirstRun;
use super::layout::{inverse, order_in_memory, permuted};
use super::name::Name;
use super::reproduction::{are_equal, refusal, refusal_text};
use super::stand_ins::{StandIns, Target};
use super::{Inside, account, ties, warn};
use crate::backward::keeps_gradient_graphs;
use crate::capture::{self, Gradients, Place};
use crate::warning::Warning;

const NOT_THE_SAME: &str = "did not do the same when it ran again, so its gradients would be \
    wrong. Use `candle_meter::Dropout`, put other random draws in `candle_meter::replayed`, and \
    change no weight or cache between its forward and backward passes";
const OTHER_VARIABLES: &str =
    "used other variables when it ran again. It must not make any in its forward pass";
const SECOND_ORDER: &str = "cannot give gradients of gradients. Turn its recomputation off";

pub(super) type Body = Box<dyn Fn(&[Tensor]) -> Result<Tensor> + Send + Sync>;

/// What a call holds in a graph of its own, apart from the loss's.
#[derive(Clone)]
pub(super) struct InnerGraph {
    /// Known after the block's backward pass.
    pub(super) footprint: Arc<OnceLock<Footprint>>,
    pub(super) is_dropped: bool,
}

pub(super) struct Block {
    name: String,
    inputs: Vec<Tensor>,
    graph: Graph,
    targets: Vec<Target>,
    /// The order of the result's dimensions in memory.
    order: Vec<usize>,
    footprint: Arc<OnceLock<Footprint>>,
}

enum Graph {
    Dropped(Rerun),
    /// The call showed that the block cannot run twice.
    Kept(StandIns, Tensor),
}

struct Rerun {
    body: Body,
    draws: Vec<Tensor>,
    fingerprint: Fingerprint,
    place: Option<Place>,
}

/// Returns the result, and its graph unless it has none.
pub(super) fn run(
    (name, trains): (&Name, bool),
    inputs: Vec<Tensor>,
    body: Body,
) -> Result<(Tensor, Option<InnerGraph>)> {
    let place = capture::with_active_lane(|lane| lane.trace_mut().place());
    let FirstRun {
        stand_ins,
        output,
        draws,
        targets,
        fingerprint,
    } = FirstRun::new((name, trains), &inputs, &body)?;
    let Some(fingerprint) = fingerprint else {
        return Ok((output.detach(), None));
    };
    let order = order_in_memory(&output);
    let dense = permuted(&output.detach(), &order)?;
    let graph = match fingerprint {
        Ok(fingerprint) => {
            drop((stand_ins, output));
            Graph::Dropped(Rerun {
                body,
                draws,
                fingerprint,
                place,
            })
        }
        Err(reason) => {
            name.keep(trains);
            let block = name.key().to_owned();
            warn(Warning::KeptBlock { block, reason });
            Graph::Kept(stand_ins, permuted(&output, &order)?)
        }
    };
    let inner = InnerGraph {
        footprint: Arc::default(),
        is_dropped: matches!(graph, Graph::Dropped(_)),
    };
    let block = Block {
        name: name.key().to_owned(),
        inputs,
        graph,
        targets,
        order: order.clone(),
        footprint: inner.footprint.clone(),
    };
    let tied = ties::tie(dense, block)?;
    Ok((permuted(&tied, &inverse(&order))?, Some(inner)))
}

impl Block {
    pub(super) fn targets(&self) -> impl Iterator<Item = &Tensor> {
        self.targets.iter().map(|target| match target {
            Target::Input(index) => &self.inputs[*index],
            Target::Variable(variable) => variable,
        })
    }

    /// The gradient of each target, given that of the `result`.
    pub(super) fn backward(&self, result: &Tensor, gradient: &Tensor) -> Result<Vec<Tensor>> {
        if gradient.track_op() {
            return Err(refusal(&self.name, SECOND_ORDER));
        }
        let (stand_ins, output) = match &self.graph {
            Graph::Dropped(rerun) => self.run_again(rerun, result)?,
            Graph::Kept(stand_ins, output) => (stand_ins.clone(), output.clone()),
        };
        let root = ties::seed(&output, gradient)?;
        let probed = capture::with_active_lane(|lane| lane.trace_mut().attach_inner_probes(&root));
        let mut gradients = probed
            .as_ref()
            .map_or(&root, |(_, probed)| probed)
            .backward()?;
        drop(probed);

        let footprint = account::footprint(
            &output,
            Gradients::Stored(&gradients),
            &stand_ins.ordinals(),
        );
        let _ = self.footprint.set(footprint);
        let take = |target: &Target| {
            let tensor = match target {
                Target::Input(index) => stand_ins.copy_of(*index)?,
                Target::Variable(variable) => variable,
            };
            let gradient = gradients.remove(tensor)?.detach();
            match target {
                Target::Input(index) => {
                    permuted(&gradient, &inverse(&order_in_memory(&self.inputs[*index]))).ok()
                }
                Target::Variable(_) => Some(gradient),
            }
        };
        let found: Option<Vec<_>> = self.targets.iter().map(take).collect();
        capture::with_active_lane(|lane| {
            lane.count_gradients(Gradients::Stored(&gradients));
            Some(())
        });
        let found = found.ok_or_else(|| refusal(&self.name, OTHER_VARIABLES))?;
        let pairs = self.targets().zip(found);
        pairs
            .map(|(target, gradient)| self.guarded(target, gradient))
            .collect()
    }

    /// In plain candle, the gradient of an input that is a variable can go into another loss, as a
    /// gradient penalty. Here that must fail, and not take it for a constant.
    fn guarded(&self, target: &Tensor, gradient: Tensor) -> Result<Tensor> {
        let is_input = || self.inputs.iter().any(|input| input.id() == target.id());
        match keeps_gradient_graphs() || (target.is_variable() && is_input()) {
            true => {
                ties::refuse_backward(target, &gradient, refusal_text(&self.name, SECOND_ORDER))
            }
            false => Ok(gradient),
        }
    }

    fn run_again(&self, rerun: &Rerun, result: &Tensor) -> Result<(StandIns, Tensor)> {
        let _inside = Inside::enter();
        let _replay = capture::with_active_lane(|lane| lane.begin_replay(rerun.place));
        let stand_ins = StandIns::new(&self.inputs, false)?;
        let output = replay(&rerun.draws, || (rerun.body)(&stand_ins.inputs))?;

        let differs = || refusal(&self.name, NOT_THE_SAME);
        let dense = permuted(&output, &self.order).map_err(|_| differs())?;
        let (first, again) = (
            &rerun.fingerprint,
            stand_ins.fingerprint(&output.sorted_nodes())?,
        );
        let again = again.ok_or_else(differs)?;
        if !are_equal(&dense, result)? || !again.matches(first)? {
            return Err(differs());
        }
        if again.variables != first.variables {
            return Err(refusal(&self.name, OTHER_VARIABLES));
        }
        Ok((stand_ins, dense))
    }
}
