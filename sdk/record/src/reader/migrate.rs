//! Upgrades the records of release 0.1 as they are read. That release did not read operators, so
//! its layers' products are worked out from the shapes of their weights and results.

use std::collections::HashMap;

use crate::{CallGraph, Layer, LayerCost, LayerId, Record, Step};

#[derive(Default)]
pub(super) struct Migration {
    layers: HashMap<LayerId, Layer>,
}

impl Migration {
    /// Leaves the records of later releases as they are.
    pub(super) fn apply(&mut self, record: &mut Record) {
        match record {
            Record::Layer(layer) => drop(self.layers.insert(layer.id, layer.clone())),
            Record::Step(step) => self.upgrade_step(step),
            Record::AggregatedDetail(detail) => {
                for (layer, cost) in &mut detail.sums.costs {
                    self.upgrade_cost(*layer, cost);
                }
            }
            Record::OutOfStepCalls(calls) => {
                for (layer, cost) in &mut calls.costs {
                    self.upgrade_cost(*layer, cost);
                }
            }
            _ => {}
        }
    }

    fn upgrade_cost(&self, layer: LayerId, cost: &mut LayerCost) {
        if let (Some(layer), outputs @ 1..) = (self.layers.get(&layer), cost.released_outputs) {
            cost.flops = flops(layer, outputs as f64, cost.released_widths);
        }
    }

    fn upgrade_step(&self, step: &mut Step) {
        let graphs = || step.calls.iter().filter_map(|call| call.graph.as_ref());
        let sequences = graphs().find(|graph| graph.shape.len() == 3);
        let tokens = match (sequences, graphs().find(|graph| graph.shape.len() > 1)) {
            (Some(graph), _) => elements(&graph.shape[..2]),
            (None, other) => other.map_or(1.0, |graph| elements(&graph.shape[..1])),
        };
        // Every square tensor was counted as attention scores, a convnet's too.
        let has_sequences = sequences.is_some() || step.values.tokens.is_some();
        let undeclared = Layer::default();
        for call in &mut step.calls {
            let layer = self.layers.get(&call.layer).unwrap_or(&undeclared);
            if let Some(graph) = call.graph.as_mut().filter(|graph| graph.flops.is_nan()) {
                graph.score_bytes *= u64::from(has_sequences);
                add_products(graph, layer, tokens);
            }
        }
    }
}

fn add_products(graph: &mut CallGraph, layer: &Layer, tokens: f64) {
    let (output, weights) = (graph.shape.clone(), &layer.parameter_shapes);
    let widths = [output.get(1), output.last()].map(|size| size.copied().unwrap_or(0));
    let rows_of = |width: usize| elements(&output) / width.max(1) as f64;
    graph.flops = flops(layer, elements(&output), widths);
    for weight in weights {
        let rows = match (&**weight, widths) {
            (&[outputs, _], [_, width]) if outputs == width => rows_of(width),
            // An embedding table, whose rows are only looked up.
            (&[_, columns], [_, width])
                if columns == width && weights.len() == 1 && graph.nodes <= 3 =>
            {
                continue;
            }
            (&[_, _], _) => tokens,
            (&[_, _, _, ..], [channels @ (1..), _]) => rows_of(channels),
            _ => continue,
        };
        (graph.products).push([rows, elements(&weight[1..]), weight[0] as f64]);
    }
    if let (&[_, seq, width], 1..) = (&*output, graph.score_bytes) {
        graph.attention = Some([rows_of(width), seq as f64, width as f64]);
    }
}

/// NaN if a weight does not fit the result, whose second and last dimensions are given.
fn flops(layer: &Layer, outputs: f64, [channels, width]: [usize; 2]) -> f64 {
    let is_table = layer.kind.to_lowercase().contains("embed");
    // Each element of a result is a sum over one row of the weight that made it.
    let terms = |weight: &Vec<usize>| match **weight {
        [] | [_] => 0.0,
        [_, columns] if is_table && columns == width => 0.0,
        [outputs, inputs] if outputs == width => inputs as f64,
        [outputs, _, _, ..] if outputs == channels => elements(&weight[1..]),
        _ => f64::NAN,
    };
    // A term is a multiply and an add, in one forward product and two backward ones.
    6.0 * layer.parameter_shapes.iter().map(terms).sum::<f64>() * outputs
}

fn elements(shape: &[usize]) -> f64 {
    shape.iter().map(|&size| size as f64).product()
}
