//! One call of a recomputed block.
//!
//! It runs once on stand-ins for its inputs, which shows the inputs and variables that its result
//! depends on. That graph is dropped, and a copy of the result is [tied](super::ties) to those tensors.
//! When its gradient comes, the block runs again and a backward pass of its own finds theirs.

use std::sync::{Arc, OnceLock};

use candle_core::{Result, Tensor, Var};
use candle_meter_record::Footprint;

use super::draws::{Tape, with_tape};
use super::fingerprint::Fingerprint;
use super::layout::{inverse, order_in_memory, permuted};
use super::name::Name;
use super::reproduction::{are_equal, refusal};
use super::state::Snapshot;
use super::{Inside, account, ties, warn};
use crate::capture::{self, Gradients, Place};
use crate::warning::Warning;

const NOT_THE_SAME: &str = "did not do the same when it ran again, so its gradients would be \
    wrong. Use `candle_meter::Dropout`, put other random draws in `candle_meter::replayed`, and \
    change no weight or cache between its forward and backward passes";
const OTHER_VARIABLES: &str =
    "used other variables when it ran again. It must not make any in its forward pass";
const HAS_STATE: &str = "it changes state when it runs, as a batch norm in training does";
const UNREADABLE: &str = "it uses an operator that this release cannot check";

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

/// What gets a gradient from the block.
enum Target {
    Input(usize),
    Variable(Tensor),
}

/// What the body is run on.
#[derive(Clone)]
struct StandIns {
    inputs: Vec<Tensor>,
    /// For each input that needs a gradient, the copy that gets it. One that is given twice has one.
    copies: Vec<(usize, Var)>,
}

/// Returns the result, and its graph unless it has none.
pub(super) fn run(
    (name, trains): (&Name, bool),
    inputs: Vec<Tensor>,
    body: Body,
) -> Result<(Tensor, Option<InnerGraph>)> {
    let place = capture::with_active_lane(|lane| lane.trace_mut().place());
    let stand_ins = StandIns::new(&inputs)?;
    let (snapshot, kept_calls) = (Snapshot::take(name.serial())?, Name::kept_calls());
    let (output, draws) = with_tape(Tape::Recording(Vec::new()), || body(&stand_ins.inputs));
    let output = output?;
    let nodes = output.sorted_nodes();
    if nodes.is_empty() {
        return Ok((output.detach(), None));
    }
    let variables = nodes.iter().rev().filter(|node| node.is_variable());
    let mut targets = Vec::from_iter(variables.map(|variable| stand_ins.target(variable)));
    // Each keeps its turn in candle's walk, but the variables' ties come last, and so fire first.
    targets.sort_by_key(|target| matches!(target, Target::Variable(_)));
    capture::with_active_trace(|trace| trace.survey_dropped(&output, &stand_ins.ordinals()));

    let fingerprint = match Name::kept_calls() != kept_calls || snapshot.has_changed(&nodes)? {
        true => Err(HAS_STATE),
        false => stand_ins.fingerprint(&nodes)?.ok_or(UNREADABLE),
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
            return Err(refusal(
                &self.name,
                "cannot give gradients of gradients. Turn its recomputation off",
            ));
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
        let found: Option<_> = self.targets.iter().map(take).collect();
        capture::with_active_lane(|lane| {
            lane.count_gradients(Gradients::Stored(&gradients));
            Some(())
        });
        found.ok_or_else(|| refusal(&self.name, OTHER_VARIABLES))
    }

    fn run_again(&self, rerun: &Rerun, result: &Tensor) -> Result<(StandIns, Tensor)> {
        let _inside = Inside::enter();
        let _replay = capture::with_active_lane(|lane| lane.begin_replay(rerun.place));
        let stand_ins = StandIns::new(&self.inputs)?;
        let tape = Tape::Playing(rerun.draws.clone().into_iter());
        let output = with_tape(tape, || (rerun.body)(&stand_ins.inputs)).0?;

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

impl StandIns {
    /// candle can make a variable only by copying. The copy keeps the order of the dimensions in
    /// memory, as that decides which kernels run.
    fn new(originals: &[Tensor]) -> Result<Self> {
        let (mut inputs, mut copies) = (Vec::<Tensor>::new(), Vec::new());
        for (index, original) in originals.iter().enumerate() {
            let twin = originals[..index]
                .iter()
                .position(|it| it.id() == original.id());
            inputs.push(match twin {
                Some(twin) => inputs[twin].clone(),
                None if original.is_variable() || !original.track_op() => original.clone(),
                None if original.dtype().is_int() => original.detach(),
                None => {
                    let order = order_in_memory(original);
                    let copy = Var::from_tensor(&permuted(&original.detach(), &order)?)?;
                    let input = permuted(&copy, &inverse(&order))?;
                    copies.push((index, copy));
                    input
                }
            });
        }
        Ok(Self { inputs, copies })
    }

    fn target(&self, variable: &Tensor) -> Target {
        match self
            .copies
            .iter()
            .find(|(_, copy)| copy.id() == variable.id())
        {
            Some(&(index, _)) => Target::Input(index),
            None => Target::Variable(variable.clone()),
        }
    }

    fn fingerprint(&self, nodes: &[&Tensor]) -> Result<Option<Fingerprint>> {
        Fingerprint::of(nodes, &self.inputs, &self.ordinals())
    }

    fn copy_of(&self, input: usize) -> Option<&Tensor> {
        Some(&self.copies.iter().find(|(index, _)| *index == input)?.1)
    }

    fn ordinals(&self) -> Vec<usize> {
        self.copies
            .iter()
            .map(|(_, copy)| capture::ordinal(copy))
            .collect()
    }
}
