//! Finds which dimensions of a graph are the batch and the sequence, so that it can be resized.
//!
//! Sizes alone do not tell, as a sequence may be as long as the model is wide. So the operators
//! first join the dimensions that must grow together, and those of weights are fixed. Only what is
//! left is recognised by its size.

use std::collections::HashMap;

use super::{Graph, Node, Operator};

/// The powers of the batch and of the sequence to which a size is proportional.
type Powers = [i32; 2];

const FIXED: Powers = [0, 0];
const BATCH: Powers = [1, 0];
const SEQUENCE: Powers = [0, 1];
const TOKENS: Powers = [1, 1];

/// How each dimension of a graph grows.
pub(crate) struct Dimensions(Vec<Vec<Powers>>);

/// Sets of dimensions that grow together. A dimension's id is its node's `first` plus its index.
struct Solver<'a> {
    graph: &'a Graph,
    first: Vec<usize>,
    parents: Vec<usize>,
    /// Of each set's root.
    powers: Vec<Option<Powers>>,
    /// The dimensions that a reshape merges or splits. Both sides have the same product.
    products: Vec<[Vec<usize>; 2]>,
}

impl Dimensions {
    /// `None` if no dimension is the batch.
    pub(crate) fn find(graph: &Graph, batch: usize, sequence: usize) -> Option<Self> {
        let mut solver = Solver::new(graph);
        (0..graph.nodes.len()).for_each(|index| solver.join_with_inputs(index));
        let (is_weight, is_frozen) = (graph.weights(), graph.frozen_weights());
        for (index, node) in graph.nodes.iter().enumerate() {
            if node.op == Operator::Variable || is_frozen[index] {
                let own = (0..node.dims.len()).filter(|&dim| !is_repeated(node, dim));
                own.for_each(|dim| solver.set(solver.first[index] + dim, FIXED));
            }
        }
        solver.recognise(batch, sequence);

        let mut found = Self(
            (0..graph.nodes.len())
                .map(|index| solver.powers_of(index))
                .collect(),
        );
        if batch == 1 {
            for (index, node) in graph.nodes.iter().enumerate() {
                let is_data = !is_weight[index] && !is_frozen[index] && node.elements() > 1.0;
                if let Some([of_batch, _]) = found.0[index].first_mut() {
                    *of_batch = i32::from(is_data || node.op == Operator::Broadcast);
                }
            }
        }
        found.add_unrolled_sequence(graph, sequence);
        let has_batch = found.0.iter().flatten().any(|&[of_batch, _]| of_batch > 0);
        has_batch.then_some(found)
    }

    /// A recurrent layer has more nodes for a longer sequence, not larger ones. For their memory
    /// that is the same as a larger batch.
    fn add_unrolled_sequence(&mut self, graph: &Graph, sequence: usize) {
        let mut uses = vec![0; graph.nodes.len()];
        let inputs = graph.nodes.iter().flat_map(|node| &node.inputs);
        inputs.for_each(|&input| {
            uses.get_mut(input as usize)
                .into_iter()
                .for_each(|uses| *uses += 1)
        });
        let is_recurrent =
            |(node, &uses): (&Node, &usize)| node.op == Operator::Variable && uses >= sequence;
        if sequence <= 2 || !graph.nodes.iter().zip(&uses).any(is_recurrent) {
            return;
        }
        let mut counts = HashMap::<_, usize>::new();
        graph
            .nodes
            .iter()
            .for_each(|node| *counts.entry(&node.dims).or_default() += 1);
        for (node, powers) in graph.nodes.iter().zip(&mut self.0) {
            if counts[&node.dims] >= sequence
                && powers.iter().all(|&[_, of_sequence]| of_sequence == 0)
                && let Some(batch) = powers.iter_mut().find(|powers| **powers == BATCH)
            {
                *batch = TOKENS;
            }
        }
    }

    /// The same graph with the batch and the sequence multiplied by these factors. Its strides tell
    /// only which dimensions are broadcast.
    pub(crate) fn resize(&self, graph: &Graph, factors: [f64; 2]) -> Graph {
        let scale = |size: usize, [of_batch, of_sequence]: Powers| {
            (size as f64 * factors[0].powi(of_batch) * factors[1].powi(of_sequence)).round()
                as usize
        };
        let mut graph = graph.clone();
        for (node, powers) in graph.nodes.iter_mut().zip(&self.0) {
            for (size, &powers) in node.dims.iter_mut().zip(powers) {
                *size = scale(*size, powers).max((*size).min(1));
            }
            if let Operator::Narrow { dim, start } = &mut node.op {
                let input = node
                    .inputs
                    .first()
                    .and_then(|&input| self.0.get(input as usize));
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

impl<'a> Solver<'a> {
    fn new(graph: &'a Graph) -> Self {
        let mut count = 0;
        let mut first = Vec::with_capacity(graph.nodes.len());
        for node in &graph.nodes {
            first.push(count);
            count += node.dims.len();
        }
        Self {
            graph,
            first,
            parents: (0..count).collect(),
            powers: vec![None; count],
            products: Vec::new(),
        }
    }

    fn root(&mut self, mut id: usize) -> usize {
        while self.parents[id] != id {
            self.parents[id] = self.parents[self.parents[id]];
            id = self.parents[id];
        }
        id
    }

    fn get(&mut self, id: usize) -> Option<Powers> {
        let root = self.root(id);
        self.powers[root]
    }

    fn set(&mut self, id: usize, powers: Powers) {
        let root = self.root(id);
        self.powers[root].get_or_insert(powers);
    }

    fn powers_of(&mut self, node: usize) -> Vec<Powers> {
        let ids = self.first[node]..self.first[node] + self.graph.nodes[node].dims.len();
        ids.map(|id| self.get(id).unwrap_or(FIXED)).collect()
    }

    /// Each is a node with one of its dimensions. A size of 1 says nothing about growth.
    fn join(&mut self, a: (usize, usize), b: (usize, usize)) -> Option<()> {
        let [a, b] = [a, b].map(|(node, dim)| {
            (*self.graph.nodes[node].dims.get(dim)? > 1).then(|| self.first[node] + dim)
        });
        let (a, b) = (self.root(a?), self.root(b?));
        self.parents[a] = b;
        Some(())
    }

    fn join_with_inputs(&mut self, index: usize) {
        use Operator::*;
        let (graph, node) = (self.graph, &self.graph.nodes[index]);
        let (inputs, rank) = (graph.inputs(node), node.dims.len());
        let (rows, columns) = (rank.wrapping_sub(2), rank.wrapping_sub(1));
        let at = |position: usize, dim: usize| (node.inputs[position] as usize, dim);
        for (position, input) in inputs.iter().enumerate() {
            let mut used = Vec::new();
            for dim in 0..rank {
                let if_equal = |of_input: usize| {
                    (input.dims.get(of_input) == node.dims.get(dim)).then_some(of_input)
                };
                let of_input = match (&node.op, position) {
                    (Reshape, _) => None,
                    (Transpose | Permute, _) => source_dim(node, dim, input, &mut used),
                    (Broadcast, _) => (dim + input.dims.len())
                        .checked_sub(rank)
                        .and_then(if_equal),
                    (Matmul, _) => (dim != [columns, rows][position % 2]).then_some(dim),
                    (Conv1d(_) | Conv2d(_), 1) => (dim == 1).then_some(0),
                    (op, 1) if op.is_product() => (dim == 1).then_some(1),
                    (op, _) if op.is_product() => (dim != 1).then_some(dim),
                    (
                        AvgPool2d { .. } | MaxPool2d { .. } | UpsampleNearest1d | UpsampleNearest2d,
                        _,
                    ) => Some(dim),
                    (IndexSelect { dim: chosen }, 0) => (dim != *chosen).then_some(dim),
                    (IndexSelect { dim: chosen }, _) => (dim == *chosen).then_some(0),
                    (IndexAdd { .. }, 1) => None,
                    _ => if_equal(dim).filter(|_| input.dims.len() == rank),
                };
                of_input.and_then(|of_input| self.join((index, dim), at(position, of_input)));
            }
        }
        match (&node.op, &inputs[..]) {
            (Reshape, [_]) => self.join_reshaped([node.inputs[0] as usize, index]),
            (Matmul, [_, _]) => _ = self.join(at(0, columns), at(1, rows)),
            (Conv1d(_) | Conv2d(_), [_, _]) => _ = self.join(at(0, 1), at(1, 1)),
            (ConvTranspose1d(_) | ConvTranspose2d(_), [_, _]) => _ = self.join(at(0, 1), at(1, 0)),
            _ => {}
        }
    }

    /// Goes through both shapes together, and cuts them wherever their products so far are equal.
    fn join_reshaped(&mut self, nodes: [usize; 2]) {
        let graph = self.graph;
        let mut dims = nodes.map(|node| {
            graph.nodes[node]
                .dims
                .iter()
                .enumerate()
                .filter(|(_, size)| **size > 1)
        });
        let (mut group, mut sizes) = ([Vec::new(), Vec::new()], [1_usize; 2]);
        loop {
            let side = usize::from(sizes[1] < sizes[0]);
            let Some((dim, &size)) = dims[side].next() else {
                return;
            };
            group[side].push(dim);
            sizes[side] = sizes[side].saturating_mul(size);
            if sizes[0] != sizes[1] {
                continue;
            }
            match [&group[0][..], &group[1][..]] {
                [&[a], &[b]] => _ = self.join((nodes[0], a), (nodes[1], b)),
                _ => {
                    let ids = |side: usize| {
                        group[side]
                            .iter()
                            .map(|dim| self.first[nodes[side]] + dim)
                            .collect()
                    };
                    self.products.push([ids(0), ids(1)]);
                }
            }
            (group, sizes) = (Default::default(), [1; 2]);
        }
    }

    /// Settles what follows from the reshapes, going through them until nothing more does.
    fn propagate(&mut self) {
        let mut open = std::mem::take(&mut self.products);
        loop {
            let count = open.len();
            open.retain(|sides| !self.settle(sides));
            open.reverse();
            if open.len() == count {
                return self.products = open;
            }
        }
    }

    /// Returns whether all the dimensions of a product are now known.
    fn settle(&mut self, sides: &[Vec<usize>; 2]) -> bool {
        let [a, b] = sides.each_ref().map(|side| {
            let (mut sum, mut unknown) = (FIXED, Vec::new());
            for &id in side {
                match self.get(id) {
                    Some(powers) => sum = [0, 1].map(|at| sum[at].saturating_add(powers[at])),
                    None => unknown.push(id),
                }
            }
            (sum, unknown)
        });
        let ((whole, none), (part, unknown)) = if a.1.is_empty() { (a, b) } else { (b, a) };
        let rest = [0, 1].map(|at| (whole[at] - part[at]).max(0));
        let is_settled = none.is_empty() && (unknown.len() <= 1 || rest == FIXED);
        for id in unknown.into_iter().filter(|_| is_settled) {
            self.set(id, rest);
        }
        is_settled
    }

    /// A tensor that has both sizes is the best evidence, so those come first.
    fn recognise(&mut self, batch: usize, sequence: usize) {
        let graph = self.graph;
        let is_sequence = |size: usize| sequence > 1 && (sequence - 1..=sequence).contains(&size);
        let has_both =
            |node: &Node| matches!(node.dims[..], [a, b, ..] if a == batch && is_sequence(b));
        let (best, others): (Vec<_>, Vec<_>) =
            (0..graph.nodes.len()).partition(|&index| has_both(&graph.nodes[index]));
        self.propagate();
        for index in best.into_iter().chain(others) {
            let node = &graph.nodes[index];
            for (dim, &size) in node.dims.iter().enumerate() {
                let id = self.first[index] + dim;
                if size <= 1 || self.get(id).is_some() {
                    continue;
                }
                let known = self.powers_of(index);
                let lacks = |at: usize| known.iter().all(|powers| powers[at] == 0);
                let lacks_batch = batch > 1 && lacks(0);
                // Only a mask has a second sequence that no operator explains.
                let may_be_sequence = lacks(1) || node.op == Operator::Constant;
                // The program may have split its batch, or made several views of each sample.
                let is_like_batch = dim == 0
                    && node.op == Operator::Constant
                    && node.dims.len() > 1
                    && (size.is_multiple_of(batch) || batch.is_multiple_of(size));
                let powers = match size {
                    _ if lacks_batch && size == batch => BATCH,
                    _ if may_be_sequence && is_sequence(size) => SEQUENCE,
                    _ if lacks_batch && size.is_multiple_of(batch) && is_sequence(size / batch) => {
                        TOKENS
                    }
                    _ if lacks_batch && is_like_batch => BATCH,
                    _ => continue,
                };
                self.set(id, powers);
                self.propagate();
            }
        }
    }
}

/// Whether the node repeats its elements along this dimension.
fn is_repeated(node: &Node, dim: usize) -> bool {
    node.strides.get(dim) == Some(&0)
}

/// The dimension of its input that a transposed view has at `dim`: the one of that size and stride.
fn source_dim(view: &Node, dim: usize, input: &Node, used: &mut Vec<usize>) -> Option<usize> {
    let stride = |node: &Node, dim: usize| {
        let contiguous = || {
            node.dims[dim + 1..]
                .iter()
                .fold(1, |stride: usize, &size| stride.saturating_mul(size))
        };
        node.strides.get(dim).copied().unwrap_or_else(contiguous)
    };
    let free = (0..input.dims.len())
        .filter(|other| !used.contains(other) && input.dims[*other] == view.dims[dim]);
    let source = free.min_by_key(|&other| stride(input, other) != stride(view, dim))?;
    used.push(source);
    Some(source)
}
