//! Reads a graph of nodes and edges from a JSON file, for `plan --graph`. The nodes are put in
//! `topological` order, and that `schedule` is cut into a chain of stages.

use std::path::Path;

use candle_meter_input::{Error, excerpt, in_file, invalid, read_file, require};
use candle_meter_prices::Int64;
use serde::Deserialize;

use super::problem::Problem;
use super::schedule::{Operation, Schedule};
use super::topological::topological_order;

const MAX_MIB: u64 = 64;
const MAX_NODES: usize = 100_000;
const MAX_BYTES: f64 = 1e13;
const MAX_FLOPS: f64 = 1e30;
/// The most nodes of a cycle that an error names.
const MAX_CYCLE_SHOWN: usize = 8;

#[derive(Deserialize)]
pub(super) struct Graph {
    nodes: Vec<Node>,
    /// Each is `[from, to]`.
    edges: Vec<[Int64; 2]>,
}

#[derive(Deserialize)]
struct Node {
    name: Option<String>,
    idx: Option<Int64>,
    bytes_out: Option<f64>,
    flops: Option<f64>,
    recomputable: Option<bool>,
}

impl Problem {
    /// Reads a graph.
    pub fn read_graph(path: &Path) -> Result<Self, Error> {
        in_file(path, || {
            serde_json::from_str::<Graph>(&read_file(path, MAX_MIB)?)?.into_problem()
        })
    }
}

impl Node {
    fn bytes(&self) -> u64 {
        self.bytes_out.unwrap_or(0.0) as u64
    }

    fn label(&self) -> String {
        let index = self.idx.unwrap_or_default().0;
        match &self.name {
            Some(name) => format!("node {index} ({:?})", excerpt(name)),
            None => format!("node {index}"),
        }
    }
}

impl Graph {
    pub(super) fn into_problem(mut self) -> Result<Problem, Error> {
        self.check_and_sort_nodes()?;
        let inputs = self.inputs()?;
        let order = topological_order(&inputs).map_err(|cycle| self.cycle_error(&cycle))?;
        let has_flops = self.nodes.iter().any(|node| node.flops.is_some());
        require!(has_flops || self.nodes.is_empty(), "no node has flops");

        // A node with no inputs is an input of the graph. It is never computed, so it is in no
        // stage.
        let is_input = |node: &usize| inputs[*node].is_empty();
        let bytes = |node: usize| self.nodes[node].bytes();
        let operation = |node: usize| Operation {
            node,
            bytes: bytes(node),
            flops: self.nodes[node].flops.unwrap_or(0.0),
            is_recomputable: self.nodes[node].recomputable != Some(false),
        };
        let computed = order.into_iter().filter(|node| !is_input(node));
        let mut stages = Schedule::new(computed.map(operation).collect(), &inputs).stages();
        if let Some(first) = stages.first_mut() {
            let read = first.nodes.iter().flat_map(|&node| &inputs[node]).copied();
            first.pair_bytes += read.filter(is_input).map(bytes).max().unwrap_or(0);
        }
        let problem = Problem {
            input_bytes: (0..inputs.len()).filter(is_input).map(bytes).sum(),
            stages,
            is_graph: true,
            node_count: self.nodes.len(),
        };
        problem.checked()
    }

    /// Checks the nodes' figures, and puts each node at its `idx`.
    fn check_and_sort_nodes(&mut self) -> Result<(), Error> {
        let count = self.nodes.len();
        require!(
            count <= MAX_NODES,
            "it has {count} nodes, and the limit is {MAX_NODES}"
        );
        for (node, position) in self.nodes.iter_mut().zip(0..) {
            node.idx.get_or_insert(Int64(position));
            require!(
                (0.0..=MAX_BYTES).contains(&node.bytes_out.unwrap_or(0.0)),
                "{} must have a bytes_out from 0 to 1e13",
                node.label()
            );
            require!(
                (0.0..=MAX_FLOPS).contains(&node.flops.unwrap_or(0.0)),
                "{} must have flops from 0 to 1e30",
                node.label()
            );
        }
        let has_bytes = self.nodes.iter().any(|node| node.bytes_out.is_some());
        require!(has_bytes || count == 0, "no node has a bytes_out");
        self.nodes.sort_by_key(|node| node.idx);
        for (node, position) in self.nodes.iter().zip(0..) {
            require!(
                node.idx == Some(Int64(position)),
                "{} should have the idx {position}: they must count from 0, each once",
                node.label()
            );
        }
        Ok(())
    }

    /// For each node, the nodes that it reads.
    fn inputs(&self) -> Result<Vec<Vec<usize>>, Error> {
        let mut inputs = vec![Vec::new(); self.nodes.len()];
        for edge in self.edges.iter().map(|ends| ends.map(|end| end.0)) {
            let index = |end: i64| match usize::try_from(end) {
                Ok(index) if index < self.nodes.len() => Ok(index),
                _ => Err(invalid!(
                    "the edge {edge:?} is dangling, as there is no node {end}"
                )),
            };
            let (from, to) = (index(edge[0])?, index(edge[1])?);
            inputs[to].push(from);
        }
        Ok(inputs)
    }

    fn cycle_error(&self, cycle: &[usize]) -> Error {
        let shown = cycle.iter().take(MAX_CYCLE_SHOWN);
        let mut labels: Vec<_> = shown.map(|&node| self.nodes[node].label()).collect();
        if cycle.len() > MAX_CYCLE_SHOWN {
            labels.push("…".to_owned());
        }
        invalid!("it has a cycle: {}", labels.join(" → "))
    }
}
