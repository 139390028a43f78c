//! Joins the dimensions of a graph that must grow together, and works out what follows for a reshape.

use crate::{Graph, Node, Operator};

/// The powers of the batch and of the sequence to which a size is proportional.
pub(super) type Powers = [i32; 2];

pub(super) const FIXED: Powers = [0, 0];
pub(super) const BATCH: Powers = [1, 0];
pub(super) const SEQUENCE: Powers = [0, 1];
pub(super) const TOKENS: Powers = [1, 1];

/// Sets of dimensions that grow together. A dimension's id is its node's `first` plus its index.
pub(super) struct Solver<'a> {
    pub(super) graph: &'a Graph,
    pub(super) first: Vec<usize>,
    parents: Vec<usize>,
    /// Of each set's root.
    powers: Vec<Option<Powers>>,
    /// The dimensions that a reshape merges or splits. Both sides have the same product.
    products: Vec<[Vec<usize>; 2]>,
}

impl<'a> Solver<'a> {
    pub(super) fn new(graph: &'a Graph) -> Self {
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

    pub(super) fn get(&mut self, id: usize) -> Option<Powers> {
        let root = self.root(id);
        self.powers[root]
    }

    pub(super) fn set(&mut self, id: usize, powers: Powers) {
        let root = self.root(id);
        self.powers[root].get_or_insert(powers);
    }

    pub(super) fn powers_of(&mut self, node: usize) -> Vec<Powers> {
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

    pub(super) fn join_with_inputs(&mut self, index: usize) {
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
    pub(super) fn propagate(&mut self) {
        let mut open = std::mem::take(&mut self.products);
        loop {
            let count = open.len();
            open.retain(|sides| !self.settle(sides));
            open.reverse();
            if open.len() == count {
                // In the graph's order, in which each follows from those before it.
                open.sort_unstable();
                return self.products = open;
            }
        }
    }

    /// Settles the reshapes that are left, such as that of a batch of images to one row for each channel.
    /// Beside a dimension that grows, the others are fixed. Of the parts of one that grows, the first does.
    pub(super) fn close(&mut self) {
        for sides in std::mem::take(&mut self.products) {
            let mut grows = |side: &Vec<usize>| {
                side.iter()
                    .any(|&id| self.get(id).is_some_and(|powers| powers != FIXED))
            };
            let Some(known) = sides.iter().position(&mut grows) else {
                continue;
            };
            sides[known].iter().for_each(|&id| self.set(id, FIXED));
            let open: Vec<_> = sides[1 - known]
                .iter()
                .filter(|&&id| self.get(id).is_none())
                .collect();
            open.into_iter().skip(1).for_each(|&id| self.set(id, FIXED));
            self.settle(&sides);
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
}

/// The dimension of its input that a transposed view has at `dim`: the one of that size and stride.
fn source_dim(view: &Node, dim: usize, input: &Node, used: &mut Vec<usize>) -> Option<usize> {
    let (strides, stride) = (input.all_strides(), view.all_strides().get(dim).copied());
    let free = (0..input.dims.len())
        .filter(|other| !used.contains(other) && input.dims[*other] == view.dims[dim]);
    let source = free.min_by_key(|&other| strides.get(other).copied() != stride)?;
    used.push(source);
    Some(source)
}
