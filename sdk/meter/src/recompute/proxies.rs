//! The copies of its inputs that a block's body runs on. They are variables, so that the block's
//! graph ends at them.

use candle_core::{Result, Tensor, Var};
use candle_meter_record::sort;

use super::fingerprint::Fingerprint;
use super::layout::{inverse, order_in_memory, permuted};
use crate::graph::{GraphSnapshot, TensorOwners, tensor_id};
use crate::memory::BlockGraph;

#[derive(Clone)]
pub(super) struct InputProxies {
    pub(super) inputs: Vec<Tensor>,
    /// For each input that needs a gradient, its index and the copy that gets it. An input that is
    /// given twice has one copy.
    copies: Vec<(usize, Var)>,
    /// The ids of the copies of constant inputs. They exist only to make the work on those inputs
    /// show in the graph.
    pub(super) traced_constants: Vec<usize>,
}

/// A tensor that gets a gradient from the block.
pub(super) enum Target {
    Input(usize),
    Variable(Tensor),
}

impl InputProxies {
    /// candle can make a variable only by copying. The copy keeps the order of the dimensions in
    /// memory, as that decides which kernels run.
    pub(super) fn new(originals: &[Tensor], traces_constants: bool) -> Result<Self> {
        let (mut inputs, mut copies) = (Vec::<Tensor>::new(), Vec::new());
        let mut traced_constants = Vec::new();
        for (index, original) in originals.iter().enumerate() {
            let duplicate = originals[..index]
                .iter()
                .position(|earlier| earlier.id() == original.id());
            inputs.push(match duplicate {
                Some(duplicate) => inputs[duplicate].clone(),
                None if original.is_variable() => original.clone(),
                None if original.dtype().is_int() => original.detach(),
                None if !original.track_op() && !traces_constants => original.clone(),
                None => {
                    let order = order_in_memory(original);
                    let copy = Var::from_tensor(&permuted(&original.detach(), &order)?)?;
                    let input = permuted(&copy, &inverse(&order))?;
                    match original.track_op() {
                        true => copies.push((index, copy)),
                        false => traced_constants.push(tensor_id(&copy)),
                    }
                    input
                }
            });
        }
        Ok(Self {
            inputs,
            copies,
            traced_constants,
        })
    }

    /// The inputs and variables that the graph with these `nodes` depends on.
    pub(super) fn targets(&self, nodes: &[&Tensor]) -> Vec<Target> {
        let is_target = |node: &&&Tensor| {
            node.is_variable() && !self.traced_constants.contains(&tensor_id(node))
        };
        let target = |variable: &&Tensor| match (self.copies.iter())
            .find(|(_, copy)| copy.id() == variable.id())
        {
            Some(&(index, _)) => Target::Input(index),
            None => Target::Variable((*variable).clone()),
        };
        let mut targets: Vec<_> = nodes.iter().rev().filter(is_target).map(target).collect();
        // Each keeps its order in candle's walk, but the variables' links come last, and so run
        // first in the backward pass.
        let is_variable = |target: &Target| matches!(target, Target::Variable(_));
        sort::by(&mut targets, |a, b| is_variable(a).cmp(&is_variable(b)));
        targets
    }

    pub(super) fn fingerprint(&self, nodes: &[&Tensor]) -> Result<Option<Fingerprint>> {
        Fingerprint::of(nodes, &self.inputs, &self.tensor_ids())
    }

    pub(super) fn copy_of(&self, input: usize) -> Option<&Tensor> {
        Some(&self.copies.iter().find(|(index, _)| *index == input)?.1)
    }

    /// The graph of `output`, which the block made from these copies of the `originals`.
    pub(super) fn graph(&self, output: &Tensor, originals: &[Tensor]) -> BlockGraph {
        let ids = |(index, copy): &(usize, Var)| (tensor_id(copy), tensor_id(&originals[*index]));
        BlockGraph {
            snapshot: GraphSnapshot::take(output, &TensorOwners::default(), &self.tensor_ids()).0,
            output: tensor_id(output),
            inputs: self.copies.iter().map(ids).collect(),
        }
    }

    pub(super) fn tensor_ids(&self) -> Vec<usize> {
        self.copies
            .iter()
            .map(|(_, copy)| tensor_id(copy))
            .chain(self.traced_constants.iter().copied())
            .collect()
    }
}
