//! What a block's body is run on, so that its graph ends at its inputs.

use candle_core::{Result, Tensor, Var};

use super::fingerprint::Fingerprint;
use super::layout::{inverse, order_in_memory, permuted};
use crate::capture;

#[derive(Clone)]
pub(super) struct StandIns {
    pub(super) inputs: Vec<Tensor>,
    /// For each input that needs a gradient, the copy that gets it. One that is given twice has one.
    copies: Vec<(usize, Var)>,
    /// The numbers of the copies of constants, which only make the work on those show in the graph.
    pub(super) traced_constants: Vec<usize>,
}

/// What gets a gradient from the block.
pub(super) enum Target {
    Input(usize),
    Variable(Tensor),
}

impl StandIns {
    /// candle can make a variable only by copying. The copy keeps the order of the dimensions in
    /// memory, as that decides which kernels run.
    pub(super) fn new(originals: &[Tensor], traces_constants: bool) -> Result<Self> {
        let (mut inputs, mut copies) = (Vec::<Tensor>::new(), Vec::new());
        let mut traced_constants = Vec::new();
        for (index, original) in originals.iter().enumerate() {
            let twin = originals[..index]
                .iter()
                .position(|earlier| earlier.id() == original.id());
            inputs.push(match twin {
                Some(twin) => inputs[twin].clone(),
                None if original.is_variable() => original.clone(),
                None if original.dtype().is_int() => original.detach(),
                None if !original.track_op() && !traces_constants => original.clone(),
                None => {
                    let order = order_in_memory(original);
                    let copy = Var::from_tensor(&permuted(&original.detach(), &order)?)?;
                    let input = permuted(&copy, &inverse(&order))?;
                    match original.track_op() {
                        true => copies.push((index, copy)),
                        false => traced_constants.push(capture::ordinal(&copy)),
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

    /// What the graph with these `nodes` depends on.
    pub(super) fn targets(&self, nodes: &[&Tensor]) -> Vec<Target> {
        let is_target = |node: &&&Tensor| {
            node.is_variable() && !self.traced_constants.contains(&capture::ordinal(node))
        };
        let target = |variable: &&Tensor| match (self.copies.iter())
            .find(|(_, copy)| copy.id() == variable.id())
        {
            Some(&(index, _)) => Target::Input(index),
            None => Target::Variable((*variable).clone()),
        };
        let mut targets: Vec<_> = nodes.iter().rev().filter(is_target).map(target).collect();
        // Each keeps its turn in candle's walk, but the variables' ties come last, and so fire first.
        targets.sort_by_key(|target| matches!(target, Target::Variable(_)));
        targets
    }

    pub(super) fn fingerprint(&self, nodes: &[&Tensor]) -> Result<Option<Fingerprint>> {
        Fingerprint::of(nodes, &self.inputs, &self.ordinals())
    }

    pub(super) fn copy_of(&self, input: usize) -> Option<&Tensor> {
        Some(&self.copies.iter().find(|(index, _)| *index == input)?.1)
    }

    pub(super) fn ordinals(&self) -> Vec<usize> {
        self.copies
            .iter()
            .map(|(_, copy)| capture::ordinal(copy))
            .chain(self.traced_constants.iter().copied())
            .collect()
    }
}
