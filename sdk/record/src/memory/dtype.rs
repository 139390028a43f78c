//! Gives the account of the same pass in another floating-point type.

use super::resize::scale;
use super::{Memory, Pass, Stage};
use crate::graph::element_bytes;
use crate::{Graph, Node, Operator};

/// The old and the new type of a pass's tensors, as candle names them.
#[derive(Clone, Copy, Debug)]
pub struct DtypeChange {
    /// Those of the variables.
    pub weights: [&'static str; 2],
    /// Those of the activations.
    pub activations: [&'static str; 2],
}

impl Memory {
    /// Changes the types in its graph. With no graph, all activations are taken to change.
    pub fn change_dtype(&mut self, change: DtypeChange) {
        let [of_weights, of_activations] = [change.weights, change.activations]
            .map(|[old, new]| element_bytes(new) / element_bytes(old));
        let model = [
            &mut self.parameter_bytes,
            &mut self.frozen_bytes,
            &mut self.gradient_bytes,
            &mut self.accumulated_bytes,
            &mut self.update_bytes,
            &mut self.optimized.bytes,
            &mut self.optimized.largest_bytes,
        ];
        for bytes in model.into_iter().chain(&mut self.optimizer_bytes) {
            *bytes = scale(*bytes, of_weights);
        }
        self.curve = None;
        if let Some(pass) = &mut self.pass {
            *pass = Converter::convert(pass, change).into();
            return pass.measure(&mut self.stages);
        }
        for Stage { footprint, .. } in &mut self.stages {
            footprint.scale_activations(of_activations);
            footprint.gradient_bytes = scale(footprint.gradient_bytes, of_weights);
        }
    }
}

/// Copies a pass node by node. It adds a cast for each variable whose type no longer is that of the
/// activations, and drops the casts that no longer change a type.
struct Converter<'a> {
    old: &'a Graph,
    change: DtypeChange,
    new: Pass,
    /// For each old node so far, the new one that has its values.
    places: Vec<u32>,
    /// For each old node, the cast that was added to it.
    casts: Vec<Option<u32>>,
}

impl<'a> Converter<'a> {
    fn convert(pass: &'a Pass, change: DtypeChange) -> Pass {
        let mut converter = Self {
            old: &pass.graph,
            change,
            new: Pass {
                graph: Graph::default(),
                stages: Vec::new(),
                backend: pass.backend,
            },
            places: Vec::new(),
            casts: vec![None; pass.graph.nodes.len()],
        };
        let mut copies = Vec::new();
        for (node, &stage) in pass.graph.nodes.iter().zip(&pass.stages) {
            copies.push(converter.copy(node, stage));
        }
        converter.new.graph.backward = converter.backward_order(&copies);
        converter.new
    }

    /// Returns the index of the copy, unless the node is dropped.
    fn copy(&mut self, node: &Node, stage: u32) -> Option<u32> {
        let DtypeChange {
            weights,
            activations,
        } = self.change;
        let dtype = match &*node.dtype {
            old if old == activations[0] && node.op != Operator::Variable => activations[1].into(),
            old if old == weights[0] => weights[1].into(),
            _ => node.dtype.clone(),
        };
        let inputs: Vec<_> = (node.inputs.iter())
            .map_while(|&input| self.input(node, input as usize, stage))
            .collect();
        if let (Operator::ToDtype, &[input]) = (&node.op, &inputs[..])
            && self.new.graph.nodes[input as usize].dtype == dtype
        {
            self.places.push(input);
            return None;
        }
        // A view shares the storage of its input, which may now be a cast.
        let is_view = (node.storage as usize) < self.places.len();
        let viewed = inputs.first().or(self.places.get(node.storage as usize));
        let storage = viewed
            .filter(|_| is_view)
            .map(|&viewed| self.new.graph.nodes[viewed as usize].storage);
        let copy = Node {
            inputs,
            dtype,
            ..node.clone()
        };
        let index = self.push(copy, storage, stage);
        self.places.push(index);
        Some(index)
    }

    /// The new node that `reader` reads in place of the old node `input`.
    fn input(&mut self, reader: &Node, input: usize, stage: u32) -> Option<u32> {
        let (place, old) = (*self.places.get(input)?, &self.old.nodes[input]);
        let [old_dtype, dtype] = self.change.activations;
        // Only the rows that are looked up in an embedding table are cast.
        let reads_any_dtype = matches!(
            reader.op,
            Operator::ToDtype | Operator::IndexSelect { .. } | Operator::Gather { .. }
        );
        let needs_cast = old.op == Operator::Variable
            && old.dtype == old_dtype
            && self.new.graph.nodes[place as usize].dtype != dtype;
        if reads_any_dtype || !needs_cast {
            return Some(place);
        }
        if self.casts[input].is_none() {
            let cast = Node {
                op: Operator::ToDtype,
                inputs: vec![place],
                dtype: dtype.into(),
                ..old.clone()
            };
            self.casts[input] = Some(self.push(cast, None, stage));
        }
        self.casts[input]
    }

    /// A node with no `storage` gets its own.
    fn push(&mut self, node: Node, storage: Option<u32>, stage: u32) -> u32 {
        let index = self.new.graph.nodes.len() as u32;
        let storage = storage.unwrap_or(index);
        self.new.graph.nodes.push(Node { storage, ..node });
        self.new.stages.push(stage);
        index
    }

    /// The old order, with each added cast right after the last node that gives it a gradient.
    fn backward_order(&mut self, copies: &[Option<u32>]) -> Vec<u32> {
        let mut order = Vec::new();
        for index in self.old.backward.iter().rev().map(|&index| index as usize) {
            if let Some(&Some(copy)) = copies.get(index) {
                let inputs = self.old.nodes[index].inputs.iter();
                order
                    .extend(inputs.filter_map(|&input| self.casts.get_mut(input as usize)?.take()));
                order.push(copy);
            }
        }
        order.reverse();
        order
    }
}
