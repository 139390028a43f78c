//! A run's stored graphs, with a time for each node.
//!
//! A run stores times by layer and operator. Where a layer has several nodes of one operator, they share
//! its time by their work.

use std::ops::Deref;

use candle_meter_record::{Graph, LayerId, Node, NodeWork, Operator, OperatorName, Work};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::layer_rows::{Layers, path_of};
use crate::{OperatorSummary, Steps};

/// As long as moving so many bytes: a FLOP, making a tensor, and an element of a sum over leading dimensions.
const FLOP_BYTES: f64 = 0.25;
const TENSOR_BYTES: f64 = 8000.0;
const SLOW_SUM_BYTES: f64 = 150.0;

pub(super) struct TimedGraph<'a> {
    graph: &'a Graph,
    facts: Vec<NodeFacts>,
}

/// The figures are means per step.
#[derive(Clone, Default)]
pub(super) struct NodeFacts {
    pub(super) calls: f64,
    pub(super) forward_ms: f64,
    pub(super) backward_ms: f64,
    /// The share of its time that is the kernel's.
    pub(super) system_share: f64,
    pub(super) work: NodeWork,
    /// Whether it depends on a variable that trains.
    pub(super) is_trained: bool,
    /// The nodes that it is an input of.
    users: Vec<u32>,
}

#[derive(Clone, Copy)]
pub(super) struct TimedNode<'a> {
    graph: &'a TimedGraph<'a>,
    index: usize,
}

impl<'a> TimedGraph<'a> {
    /// `frozen` has variables, by their graph's id and their index.
    pub(super) fn all(
        graphs: &'a [Graph],
        frozen: &[(u32, u32)],
        steps: &Steps,
        layers: &Layers,
    ) -> Vec<Self> {
        let frozen: FxHashSet<_> = frozen.iter().copied().collect();
        let mut all: Vec<_> = graphs
            .iter()
            .map(|graph| Self::untimed(graph, &frozen))
            .collect();
        let mut sums = FxHashMap::<(LayerId, OperatorName), [f64; 3]>::default();
        for node in all.iter().flat_map(Self::nodes) {
            let sum = sums.entry((node.layer, node.op.name())).or_default();
            sum.iter_mut()
                .zip(node.weights())
                .for_each(|(sum, weight)| *sum += weight);
        }
        let rows: FxHashMap<_, &OperatorSummary> = (steps.layers.iter())
            .flat_map(|layer| {
                layer
                    .operators
                    .iter()
                    .map(|row| ((&*layer.path, &*row.op), row))
            })
            .collect();
        for graph in &mut all {
            let figures = |node: TimedNode<'_>| {
                let (path, name) = (path_of(layers, node.layer), node.op.name());
                let row = rows.get(&(&*path, &*name))?;
                let (own, sum) = (node.weights(), sums.get(&(node.layer, name.clone()))?);
                let whole = [row.calls, row.forward_ms, row.backward_ms];
                let system_share = row
                    .system_ms
                    .map_or(0.0, |ms| ms / row.total_ms().max(ms).max(f64::MIN_POSITIVE));
                Some((
                    [0, 1, 2].map(|at| whole[at] * own[at] / sum[at].max(1.0)),
                    system_share,
                ))
            };
            let figures: Vec<_> = graph.nodes().map(figures).collect();
            for (facts, figures) in graph.facts.iter_mut().zip(figures) {
                (
                    [facts.calls, facts.forward_ms, facts.backward_ms],
                    facts.system_share,
                ) = figures.unwrap_or_default();
            }
        }
        all
    }

    fn untimed(graph: &'a Graph, frozen: &FxHashSet<(u32, u32)>) -> Self {
        let mut facts = Vec::<NodeFacts>::with_capacity(graph.nodes.len());
        for ((index, node), work) in (0..).zip(&graph.nodes).zip(graph.work()) {
            let mut is_trained =
                node.op == Operator::Variable && !frozen.contains(&(graph.id, index));
            for &input in &node.inputs {
                if let Some(input) = facts.get_mut(input as usize) {
                    input.users.push(index);
                    is_trained |= input.is_trained;
                }
            }
            facts.push(NodeFacts {
                work,
                is_trained,
                ..NodeFacts::default()
            });
        }
        Self { graph, facts }
    }

    pub(super) fn nodes(&self) -> impl Iterator<Item = TimedNode<'_>> + Clone {
        (0..self.facts.len()).map(|index| TimedNode { graph: self, index })
    }
}

impl Deref for TimedNode<'_> {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.graph.graph.nodes[self.index]
    }
}

impl<'a> TimedNode<'a> {
    pub(super) fn facts(self) -> &'a NodeFacts {
        &self.graph.facts[self.index]
    }

    pub(super) fn total_ms(self) -> f64 {
        self.facts().forward_ms + self.facts().backward_ms
    }

    /// An input is earlier in the graph, unless its file is damaged.
    pub(super) fn input(self, position: usize) -> Option<Self> {
        let index = *self.inputs.get(position)? as usize;
        (index < self.index).then_some(Self { index, ..self })
    }

    pub(super) fn users(self) -> impl ExactSizeIterator<Item = Self> + Clone {
        (self.facts().users.iter()).map(move |&index| Self {
            index: index as usize,
            ..self
        })
    }

    pub(super) fn only_user(self) -> Option<Self> {
        self.users().next().filter(|_| self.users().len() == 1)
    }

    pub(super) fn is(self, other: Self) -> bool {
        self.index == other.index
    }

    /// The dimensions that the backward pass of a broadcast sums over.
    pub(super) fn summed_dims(self) -> Option<Vec<usize>> {
        let input = self.input(0).filter(|_| self.op == Operator::Broadcast)?;
        let added = self.dims.len().checked_sub(input.dims.len())?;
        let is_summed = |&dim: &usize| dim < added || self.dims[dim] != input.dims[dim - added];
        Some((0..self.dims.len()).filter(is_summed).collect())
    }

    /// candle's CPU backend has a fast sum only for the last dimensions. For any others it divides twice
    /// for each element and dimension.
    pub(super) fn slow_dims(self) -> Option<Vec<usize>> {
        (self.summed_dims()).filter(|dims| {
            dims.first()
                .is_some_and(|first| first + dims.len() < self.dims.len())
        })
    }

    /// For sharing out calls, forward time and backward time.
    fn weights(self) -> [f64; 3] {
        let weight = |work: Work| {
            work.bytes + FLOP_BYTES * work.flops + TENSOR_BYTES * f64::from(work.tensors)
        };
        let NodeWork { forward, backward } = self.facts().work;
        let slow_sum = self.slow_dims().map_or(0.0, |dims| {
            SLOW_SUM_BYTES * dims.len() as f64 * self.elements()
        });
        [
            1.0,
            TENSOR_BYTES + weight(forward),
            weight(backward) + slow_sum,
        ]
    }
}
