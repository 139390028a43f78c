//! Recognises the batch and the sequence among the dimensions that no operator has settled.

use super::solver::{BATCH, FIXED, Powers, SEQUENCE, Solver, TOKENS};
use crate::{Graph, Node, Operator};

/// A size follows a factor if the log of their ratio is within this. It allows for rounding and for a
/// class token.
const TOLERANCE: f64 = 0.1;
/// A sequence in the graph may be padded to so many times the mean length that the program counted.
const MAX_PADDING: usize = 2;

/// The graph of the same model in a step of another shape.
#[derive(Clone, Copy)]
pub struct SecondShape<'a> {
    /// It is ignored unless it has the same operators.
    pub graph: &'a Graph,
    /// Its batch and its sequence, each divided by that of the first graph.
    pub factors: [f64; 2],
}

pub(super) struct Recogniser<'a, 'b> {
    solver: &'a mut Solver<'b>,
    batch: usize,
    sequence: usize,
    second: Option<SecondShape<'a>>,
}

impl<'a, 'b> Recogniser<'a, 'b> {
    pub(super) fn new(
        solver: &'a mut Solver<'b>,
        batch: usize,
        sequence: usize,
        second: Option<SecondShape<'a>>,
    ) -> Self {
        let nodes = &solver.graph.nodes;
        let is_alike = |(a, b): (&Node, &Node)| {
            a.inputs == b.inputs && a.dims.len() == b.dims.len() && a.op.name() == b.op.name()
        };
        let second = second.filter(|second| {
            second.graph.nodes.len() == nodes.len()
                && nodes.iter().zip(&second.graph.nodes).all(is_alike)
        });
        Self {
            solver,
            batch,
            sequence,
            second,
        }
    }

    /// Returns whether the batch was a guess. A tensor that has both sizes is the best evidence, so
    /// those come first.
    pub(super) fn run(mut self) -> bool {
        let graph = self.solver.graph;
        self.solver.propagate();
        self.sequence = self.padded_sequence();
        let has_both = |&index: &usize| matches!(graph.nodes[index].dims[..], [a, b, ..] if a == self.batch && self.is_sequence(b));
        let (best, others): (Vec<_>, Vec<_>) = (0..graph.nodes.len()).partition(has_both);
        let mut is_guessed = false;
        for index in best.into_iter().chain(others) {
            for dim in 0..graph.nodes[index].dims.len() {
                let id = self.solver.first[index] + dim;
                if self.solver.get(id).is_some() {
                    continue;
                }
                let Some(powers) = self.powers(index, dim) else {
                    continue;
                };
                is_guessed |= powers == BATCH && self.has_rival(index, dim);
                self.solver.set(id, powers);
                self.solver.propagate();
            }
        }
        self.solver.close();
        is_guessed
    }

    fn is_sequence(&self, size: usize) -> bool {
        self.sequence > 1 && (self.sequence - 1..=self.sequence).contains(&size)
    }

    /// The program's count may be a mean, or leave out padding. If no open dimension has it, the sequence
    /// is the first that follows a batch and is near it.
    fn padded_sequence(&mut self) -> usize {
        let (graph, counted, mut near) = (self.solver.graph, self.sequence, None);
        for (index, node) in graph.nodes.iter().enumerate().filter(|_| counted > 1) {
            for (dim, &size) in node.dims.iter().enumerate() {
                if self.solver.get(self.solver.first[index] + dim).is_some() {
                    continue;
                }
                if self.is_sequence(size) && size != self.batch {
                    return counted;
                }
                let is_near =
                    (counted / MAX_PADDING..=counted.saturating_mul(MAX_PADDING)).contains(&size);
                if is_near && dim == 1 && node.dims.len() == 3 && node.dims[0] == self.batch {
                    near.get_or_insert(size);
                }
            }
        }
        near.unwrap_or(counted)
    }

    /// What its size suggests, as far as the second shape agrees. Otherwise what that shape shows.
    fn powers(&mut self, index: usize, dim: usize) -> Option<Powers> {
        let (node, batch) = (&self.solver.graph.nodes[index], self.batch);
        let (size, known) = (node.dims[dim], self.solver.powers_of(index));
        let lacks = |at: usize| known.iter().all(|powers| powers[at] == 0);
        let lacks_batch = batch > 1 && lacks(0);
        // Only a mask has a second sequence that no operator explains.
        let may_be_sequence = lacks(1) || node.op == Operator::Constant;
        // The program may have split its batch, or made several views of each sample.
        let is_like_batch = dim == 0
            && node.op == Operator::Constant
            && node.dims.len() > 1
            && (size.is_multiple_of(batch) || batch.is_multiple_of(size));
        let by_size = [
            (BATCH, lacks_batch && size == batch),
            (SEQUENCE, may_be_sequence && self.is_sequence(size)),
            (
                TOKENS,
                lacks_batch && size.is_multiple_of(batch) && self.is_sequence(size / batch),
            ),
            (BATCH, lacks_batch && is_like_batch),
            (TOKENS, self.selects_tokens(index, dim)),
        ];
        let suggested = by_size
            .into_iter()
            .filter_map(|(powers, fits)| (fits && size > 1).then_some(powers));
        let agrees = |powers: &Powers| self.agrees(index, dim, *powers);
        let shown = [FIXED, BATCH, SEQUENCE, TOKENS, [1, 2]]
            .into_iter()
            .find(agrees);
        suggested
            .into_iter()
            .find(agrees)
            .or(shown.filter(|&powers| powers != FIXED))
    }

    /// Whether this dimension is some of a tensor's tokens, such as the masked ones.
    fn selects_tokens(&mut self, index: usize, dim: usize) -> bool {
        let node = &self.solver.graph.nodes[index];
        let source = node
            .inputs
            .first()
            .map(|&input| input as usize)
            .filter(|&input| input < index);
        node.op == Operator::IndexSelect { dim }
            && source.is_some_and(|source| self.solver.powers_of(source).get(dim) == Some(&TOKENS))
    }

    fn agrees(&self, index: usize, dim: usize, [of_batch, of_sequence]: Powers) -> bool {
        self.second.is_none_or(|SecondShape { graph, factors }| {
            let growth = graph.nodes[index].dim(dim) / self.solver.graph.nodes[index].dim(dim);
            let expected = factors[0].powi(of_batch) * factors[1].powi(of_sequence);
            let error = (growth / expected).ln().abs();
            error <= TOLERANCE && (expected == 1.0 || error < growth.ln().abs())
        })
    }

    /// Whether another open dimension of the node fits the batch as well. A convolution's is always first.
    fn has_rival(&mut self, index: usize, dim: usize) -> bool {
        let node = &self.solver.graph.nodes[index];
        let is_image = node.dims.len() == 4 && dim == 0;
        (dim + 1..node.dims.len()).any(|other| {
            !is_image
                && node.dims[other] == node.dims[dim]
                && self.agrees(index, other, BATCH)
                && self.solver.get(self.solver.first[index] + other).is_none()
        })
    }
}
