//! Finds which dimensions of a graph are the batch and the sequence, so that it can be resized.
//!
//! Sizes alone do not tell, as a sequence may be as long as the model is wide. So the [`solver`]
//! first joins the dimensions that must grow together, and those of weights are fixed. Only what is
//! left is recognised by its size, and by how that differs in a second graph if there is one.

mod recognise;
mod solver;

use std::collections::HashMap;

use self::recognise::Recogniser;
pub use self::recognise::SecondShape;
use self::solver::{BATCH, FIXED, Powers, Solver};
use super::{Graph, Node, Operator};

/// How each dimension of a graph grows.
#[derive(Clone, Debug)]
pub struct Dimensions {
    powers: Vec<Vec<Powers>>,
    /// Whether each node is made once for every token, as in a recurrent layer.
    is_unrolled: Vec<bool>,
    /// Whether another dimension could have been the batch.
    pub is_guessed: bool,
}

impl Dimensions {
    /// `None` if no dimension is the batch.
    pub fn find(
        graph: &Graph,
        batch: usize,
        sequence: usize,
        second: Option<SecondShape<'_>>,
    ) -> Option<Self> {
        let mut solver = Solver::new(graph);
        (0..graph.nodes.len()).for_each(|index| solver.join_with_inputs(index));
        let (is_weight, is_frozen) = (graph.weights(), graph.frozen_weights());
        for (index, node) in graph.nodes.iter().enumerate() {
            if node.op == Operator::Variable || is_frozen[index] {
                let own = (0..node.dims.len()).filter(|&dim| node.strides.get(dim) != Some(&0));
                own.for_each(|dim| solver.set(solver.first[index] + dim, FIXED));
            }
        }
        let is_guessed = Recogniser::new(&mut solver, batch, sequence, second).run();

        let mut powers: Vec<_> = (0..graph.nodes.len())
            .map(|index| solver.powers_of(index))
            .collect();
        let has_batch =
            |powers: &[Vec<Powers>]| powers.iter().flatten().any(|&[of_batch, _]| of_batch > 0);
        let takes_first = batch == 1 && !has_batch(&powers);
        if takes_first {
            for (index, node) in graph.nodes.iter().enumerate() {
                let is_data = !is_weight[index] && !is_frozen[index] && node.elements() > 1.0;
                if let Some([of_batch, _]) = powers[index].first_mut() {
                    *of_batch = i32::from(is_data || node.op == Operator::Broadcast);
                }
            }
        }
        has_batch(&powers).then(|| Self {
            is_unrolled: unrolled_nodes(graph, &powers, sequence),
            is_guessed: is_guessed || takes_first,
            powers,
        })
    }

    /// Whether anything grows with the sequence.
    pub fn has_sequence(&self) -> bool {
        self.is_unrolled.contains(&true)
            || self
                .powers
                .iter()
                .flatten()
                .any(|&[_, of_sequence]| of_sequence > 0)
    }

    /// How many times as often a node runs, if the batch and the sequence are multiplied by these factors.
    pub fn calls(&self, node: usize, factors: [f64; 2]) -> f64 {
        match self.is_unrolled.get(node) {
            Some(true) => factors[1],
            _ => 1.0,
        }
    }

    /// A recurrent layer has more nodes for a longer sequence, not larger ones. For their memory that is the
    /// same as a larger batch, which this makes it.
    pub(crate) fn for_memory(mut self) -> Self {
        for (powers, is_unrolled) in self.powers.iter_mut().zip(&mut self.is_unrolled) {
            if let Some([_, of_sequence]) = powers.iter_mut().find(|powers| **powers == BATCH) {
                *of_sequence = std::mem::take(is_unrolled).into();
            }
        }
        self
    }

    /// The same graph with the batch and the sequence multiplied by these factors. Its strides tell
    /// only which dimensions are broadcast, and which are not contiguous.
    pub fn resize(&self, graph: &Graph, factors: [f64; 2]) -> Graph {
        let scale = |size: usize, [of_batch, of_sequence]: Powers| {
            (size as f64 * factors[0].powi(of_batch) * factors[1].powi(of_sequence)).round()
                as usize
        };
        let mut graph = graph.clone();
        for (node, powers) in graph.nodes.iter_mut().zip(&self.powers) {
            for (size, &powers) in node.dims.iter_mut().zip(powers) {
                *size = scale(*size, powers).max((*size).min(1));
            }
            if let Operator::Narrow { dim, start } = &mut node.op {
                let input = node
                    .inputs
                    .first()
                    .and_then(|&input| self.powers.get(input as usize));
                *start = scale(
                    *start,
                    input
                        .and_then(|powers| powers.get(*dim))
                        .copied()
                        .unwrap_or(FIXED),
                );
            }
        }
        graph
    }
}

/// In a model that uses a variable once for every token, these are the nodes whose shape comes as often.
fn unrolled_nodes(graph: &Graph, powers: &[Vec<Powers>], sequence: usize) -> Vec<bool> {
    let (mut uses, mut counts) = (HashMap::<_, usize>::new(), HashMap::<_, usize>::new());
    for node in &graph.nodes {
        *counts.entry(&node.dims).or_default() += 1;
        node.inputs
            .iter()
            .for_each(|&input| *uses.entry(input).or_default() += 1);
    }
    let is_reused = |(index, node): (u32, &Node)| {
        node.op == Operator::Variable && uses.get(&index) >= Some(&sequence)
    };
    let is_recurrent = sequence > 2 && (0..).zip(&graph.nodes).any(is_reused);
    let is_unrolled = |(node, powers): (&Node, &Vec<Powers>)| {
        is_recurrent
            && node.op != Operator::Variable
            && counts[&node.dims] >= sequence
            && powers.iter().all(|&[_, of_sequence]| of_sequence == 0)
    };
    graph.nodes.iter().zip(powers).map(is_unrolled).collect()
}
