//! One call of a recomputed block.
//!
//! It runs once on stand-ins for its inputs, which shows the inputs and variables that its result
//! depends on. That graph is dropped, and a copy of the result is [tied](super::ties) to those tensors.
//! When its gradient comes, the block runs again and a backward pass of its own finds theirs.

use std::cmp::Reverse;
use std::sync::{Arc, OnceLock, Weak};

use candle_core::{Result, Tensor, Var};
use candle_meter_record::Footprint;

use super::draws::{Tape, with_tape};
use super::name::{Manner, Name};
use super::reproduction::{agree, are_equal, refusal};
use super::{Inside, account, ties};
use crate::capture::{self, Place};

const NOT_THE_SAME: &str = "did not give the same result when it ran again, so its gradients would be \
    wrong. Use `candle_meter::Dropout`, put other random draws in `candle_meter::replayed`, and \
    change no weight or cache between its forward and backward passes";

pub(super) type Body = Box<dyn Fn(&[Tensor]) -> Result<Tensor> + Send + Sync>;
/// Known after the block's backward pass.
pub(super) type LateFootprint = Arc<OnceLock<Footprint>>;

pub(super) struct Block {
    name: String,
    /// Weak, as a graph that outlives its model must not keep the name from the next.
    original: Weak<Name>,
    manner: Manner,
    body: Body,
    inputs: Vec<Tensor>,
    draws: Vec<Tensor>,
    targets: Vec<Target>,
    /// The order of the result's dimensions in memory.
    order: Vec<usize>,
    footprint: LateFootprint,
    place: Option<Place>,
}

/// What gets a gradient from the block.
enum Target {
    Input(usize),
    Variable(Tensor),
}

/// What the body is run on.
struct StandIns {
    inputs: Vec<Tensor>,
    /// For each input that needs a gradient, the copy that gets it. One that is given twice has one.
    copies: Vec<(usize, Var)>,
}

/// Returns the result, and a footprint unless there was nothing to recompute.
pub(super) fn run(
    (name, trains): (&Arc<Name>, bool),
    inputs: Vec<Tensor>,
    body: Body,
) -> Result<(Tensor, Option<LateFootprint>)> {
    let place = capture::with_active_lane(|lane| lane.trace_mut().place());
    let stand_ins = StandIns::new(&inputs)?;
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

    let order = order_in_memory(&output);
    let footprint = LateFootprint::default();
    let block = Block {
        name: name.key().to_owned(),
        original: Arc::downgrade(name),
        manner: (trains, nodes.len()),
        body,
        inputs,
        draws,
        targets,
        order: order.clone(),
        footprint: footprint.clone(),
        place,
    };
    let dense = permuted(&output.detach(), &order)?;
    drop(output);
    let tied = ties::tie(dense, block)?;
    Ok((permuted(&tied, &inverse(&order))?, Some(footprint)))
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
        let gradients = self.gradients(result, gradient)?;
        let original = self.original.upgrade();
        if original
            .as_ref()
            .is_some_and(|it| it.proven().contains(&self.manner))
        {
            return Ok(gradients);
        }
        // A draw can change a gradient and not the result, as in an adapter whose second matrix is zero.
        match agree(&gradients, &self.gradients(result, gradient)?)? {
            Some(false) => return Err(refusal(&self.name, NOT_THE_SAME)),
            Some(true) => _ = original.map(|it| it.proven().insert(self.manner)),
            None => {}
        }
        Ok(gradients)
    }

    fn gradients(&self, result: &Tensor, gradient: &Tensor) -> Result<Vec<Tensor>> {
        let (stand_ins, output) = self.run_again(result)?;
        let root = ties::seed(&output, gradient)?;
        let probed = capture::with_active_lane(|lane| lane.trace_mut().attach_inner_probes(&root));
        let mut gradients = probed
            .as_ref()
            .map_or(&root, |(_, probed)| probed)
            .backward()?;
        drop(probed);

        let footprint = account::footprint(&output, &gradients, &stand_ins.ordinals());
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
            lane.count_gradients(&gradients);
            Some(())
        });
        found.ok_or_else(|| {
            refusal(
                &self.name,
                "used other variables when it ran again. It must not make any in its forward pass",
            )
        })
    }

    fn run_again(&self, result: &Tensor) -> Result<(StandIns, Tensor)> {
        let _inside = Inside::enter();
        let _replay = capture::with_active_lane(|lane| lane.begin_replay(self.place));
        let stand_ins = StandIns::new(&self.inputs)?;
        let tape = Tape::Playing(self.draws.clone().into_iter());
        let output = with_tape(tape, || (self.body)(&stand_ins.inputs)).0?;
        match permuted(&output, &self.order) {
            Ok(output) if are_equal(&output, result)? => Ok((stand_ins, output)),
            _ => Err(refusal(&self.name, NOT_THE_SAME)),
        }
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

/// From the dimension with the longest stride to the one with the shortest.
fn order_in_memory(tensor: &Tensor) -> Vec<usize> {
    let mut order = Vec::from_iter(0..tensor.rank());
    if !tensor.is_contiguous() && !tensor.stride().contains(&0) {
        order.sort_by_key(|&dim| Reverse(tensor.stride()[dim]));
    }
    order
}

fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = Vec::from_iter(0..order.len());
    inverse.sort_by_key(|&dim| order[dim]);
    inverse
}

/// Adds no node to the graph if there is nothing to permute.
fn permuted(tensor: &Tensor, order: &[usize]) -> Result<Tensor> {
    match order.is_sorted() {
        true => Ok(tensor.clone()),
        false => tensor.permute(order),
    }
}
