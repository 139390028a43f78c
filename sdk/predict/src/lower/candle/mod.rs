//! Builds candle's graph for a described model, and reads its kernels and its memory from that graph as for
//! a recorded one.
//!
//! Each layer is written as it must be in order to train: with the slow norms and softmax, since the fused
//! ones have no backward pass. A repeated layer is in the graph once, and takes the result of the layer
//! before it wherever that has its shape.

mod attention;
mod builder;
mod layers;
mod recurrent;

use candle_meter_record::{Backend, Kernel, Operator, Pass, Stage};

use self::builder::{GraphBuilder, Tensor};
use super::cost::LayerCost;
use crate::network::{Layer, Workload};

struct Lowering<'a> {
    graph: GraphBuilder,
    workload: &'a Workload,
    /// The result of the layer before.
    last: Option<Tensor>,
    /// The kernels that no node shows, such as those that draw a dropout mask.
    costs: Vec<LayerCost>,
}

/// The cost of each layer, without its repeats.
pub(super) fn costs(layers: &[Layer], workload: &Workload, backend: Backend) -> Vec<LayerCost> {
    let mut lowering = Lowering {
        graph: GraphBuilder::default(),
        workload,
        last: None,
        costs: Vec::new(),
    };
    for (index, layer) in (0..).zip(layers) {
        (lowering.graph.layer, lowering.graph.times) = (index, 1.0);
        lowering.costs.push(LayerCost::default());
        lowering.last = Some(lowering.lower(layer));
    }
    let (mut costs, (graph, calls)) = (lowering.costs, lowering.graph.finish());
    let layer_of = |node: usize| graph.nodes[node].layer.0 as usize;
    graph.kernels(|node, direction, kernel| {
        costs[layer_of(node)].add_kernel(direction, kernel, calls[node])
    });

    // The bytes of a layer's nodes, each once.
    let mut stored_bytes = vec![0.0; layers.len()];
    for (index, (node, retained)) in graph.nodes.iter().zip(graph.retained()).enumerate() {
        let (cost, bytes) = (&mut costs[layer_of(index)], calls[index] * retained.bytes);
        match node.op {
            Operator::Variable | Operator::Unknown => continue,
            Operator::Constant => cost.other_bytes += bytes,
            _ => {
                (cost.nodes, cost.activation_bytes) =
                    (cost.nodes + calls[index], cost.activation_bytes + bytes)
            }
        }
        stored_bytes[layer_of(index)] += retained.bytes;
        cost.largest_bytes = cost.largest_bytes.max(retained.bytes);
    }
    let stages = graph.nodes.iter().map(|node| node.layer.0).collect();
    let mut measured = vec![Stage::default(); layers.len()];
    Pass {
        graph,
        stages,
        backend,
    }
    .measure(&mut measured);
    for ((cost, Stage { footprint, .. }), stored_bytes) in
        costs.iter_mut().zip(measured).zip(stored_bytes)
    {
        let mean_calls = (cost.activation_bytes + cost.other_bytes) / stored_bytes.max(1.0);
        cost.other_bytes += mean_calls * footprint.leftover_bytes as f64;
        cost.working_bytes = Some(footprint.working_bytes as f64);
    }
    costs
}

impl Lowering<'_> {
    /// A layer's input. It is the last result if that has as many elements, and the data for the first layer.
    fn input(&mut self, dims: &[usize]) -> Tensor {
        let (dtype, elements) = (
            self.workload.dtype,
            dims.iter().map(|&size| size as f64).product::<f64>(),
        );
        match self.last {
            None => self.graph.source(Operator::Constant, dims, dtype),
            Some(last) if last.dtype != dtype || self.graph.elements(last) != elements => {
                self.graph.source(Operator::Unknown, dims, dtype)
            }
            Some(last) if self.graph.dims(last) == dims => last,
            Some(last) => self.graph.reshape(last, dims),
        }
    }

    fn variable(&mut self, dims: &[usize]) -> Tensor {
        self.graph
            .source(Operator::Variable, dims, self.workload.weight_dtype())
    }

    /// A variable in the type of the activations.
    fn weight(&mut self, dims: &[usize]) -> Tensor {
        let variable = self.variable(dims);
        self.graph.cast(variable, self.workload.dtype)
    }

    fn add_untracked(&mut self, direction: usize, kernel: Kernel) {
        if let Some(cost) = self.costs.last_mut() {
            cost.add_kernel(direction, kernel, self.graph.times);
        }
    }
}
