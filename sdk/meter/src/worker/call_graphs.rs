//! Sums up each call's part of the graph: its nodes, their memory, and its products.

use candle_meter_record::{Call, CallGraph, Operator};
use rustc_hash::FxHashMap;

use super::inferred::merged_weight;
use super::step_graph::{Source, StepGraph};
use crate::graph::Role;

/// `slot_of_node` has the index in `calls` of each node's call.
pub(super) fn add(graph: &StepGraph<'_>, slot_of_node: &[usize], calls: &mut [Call]) {
    let attention = Attention::find(graph);
    let mut results = vec![0; calls.len()];
    for (index, (node, &slot)) in graph.nodes.iter().zip(slot_of_node).enumerate() {
        if node.role != Role::Differentiated || node.source == Source::Rebuilt {
            continue;
        }
        results[slot] = index;
        let own = calls[slot].graph.get_or_insert_default();
        let bytes = if node.is_view { 0 } else { node.bytes };
        own.nodes += 1;
        *match node.source {
            Source::Dropped => &mut own.dropped_bytes,
            _ => &mut own.activation_bytes,
        } += bytes;
        own.score_bytes += if attention.is_scores(index) { bytes } else { 0 };
        if node.op.is_product() {
            own.flops += node.work.forward.flops + node.work.backward.flops;
            if !attention.is_scores(index) {
                add_product(graph, index, attention.applies_scores(graph, index), own);
            }
        }
    }
    add_retained(graph, slot_of_node, calls);
    for (call, result) in calls.iter_mut().zip(results) {
        if let Some(own) = call.graph.as_mut().filter(|own| own.nodes > 0) {
            own.shape = graph.dims(result).to_vec();
            own.dtype = graph.nodes[result].dtype.as_str().into();
        }
    }
}

/// A step's passes hold their graphs one after another, so only each layer's largest counts. A
/// constant from before the forward pass, such as a batch, is no layer's.
fn add_retained(graph: &StepGraph<'_>, slot_of_node: &[usize], calls: &mut [Call]) {
    let held = graph.nodes.iter().zip(slot_of_node).filter(|(node, _)| {
        node.source == Source::Loss && (node.mark.is_some() || !node.op.is_leaf())
    });
    let mut by_pass = FxHashMap::<_, u64>::default();
    for (node, &slot) in held.clone() {
        *by_pass
            .entry((calls[slot].layer, node.snapshot))
            .or_default() += node.retained_bytes;
    }
    let mut largest = FxHashMap::<_, (u64, usize)>::default();
    for ((layer, pass), bytes) in by_pass {
        let most = largest.entry(layer).or_default();
        *most = (bytes, pass).max(*most);
    }
    let mut retained = vec![0; calls.len()];
    for (node, &slot) in held {
        retained[slot] +=
            u64::from(largest[&calls[slot].layer].1 == node.snapshot) * node.retained_bytes;
    }
    for (call, bytes) in calls.iter_mut().zip(retained) {
        if bytes != call.graph.as_ref().map_or(0, |own| own.activation_bytes) {
            call.graph.get_or_insert_default().retained_bytes = Some(bytes);
        }
    }
}

fn add_product(graph: &StepGraph<'_>, index: usize, applies_scores: bool, own: &mut CallGraph) {
    let (node, dims) = (&graph.nodes[index], graph.dims(index));
    let is_weight = |input: usize| graph.nodes[input].variable.is_some();
    let outputs = match (&node.op, graph.inputs(index), dims) {
        (Operator::Matmul, _, &[_, heads, _, size]) if applies_scores => heads * size,
        (Operator::Matmul, &[x, y], &[.., rows, _]) if is_weight(x) && !is_weight(y) => rows,
        (Operator::Matmul, _, &[.., columns]) => columns,
        (_, _, &[_, channels, ..]) => channels,
        _ => return,
    };
    let (elements, outputs) = (graph.elements(index), outputs as f64);
    if elements == 0.0 {
        return;
    }
    let (rows, inputs) = (elements / outputs, node.work.forward.flops / 2.0 / elements);
    if applies_scores {
        own.attention.get_or_insert([0.0, inputs, outputs])[0] += rows;
        return;
    }
    let mut known = own.products.iter_mut();
    match known.find(|known| known[1..] == [inputs, outputs]) {
        Some(known) => known[0] += rows,
        None => own.products.push([rows, inputs, outputs]),
    }
}

/// Attention is a product of two activations, whose result keeps its size until it is multiplied
/// with a third. The tensors in between are its *scores*.
struct Attention {
    /// For each node that may be scores, the product that it comes from.
    origins: Vec<Option<usize>>,
    /// Whether each such product's result is multiplied again.
    is_applied: Vec<bool>,
    /// Whether each node is computed from variables alone, as a normalised weight is.
    is_from_variables: Vec<bool>,
}

impl Attention {
    fn find(graph: &StepGraph<'_>) -> Self {
        let mut found = Self {
            origins: vec![None; graph.nodes.len()],
            is_applied: vec![false; graph.nodes.len()],
            is_from_variables: vec![false; graph.nodes.len()],
        };
        for (index, node) in graph.nodes.iter().enumerate() {
            let inputs = graph.inputs(index).iter();
            let is_computed = !graph.inputs(index).is_empty() && node.op != Operator::Recompute;
            found.is_from_variables[index] = node.variable.is_some()
                || (is_computed && inputs.clone().all(|&input| found.is_from_variables[input]));
            found.origins[index] = if let Some(origin) = found.applied_origin(graph, index) {
                found.is_applied[origin] = true;
                None
            } else if node.op == Operator::Matmul {
                found.multiplies_activations(graph, index).then_some(index)
            } else {
                let mut alike =
                    inputs.filter(|&&input| graph.elements(input) == graph.elements(index));
                alike.find_map(|&input| found.origins[input])
            };
        }
        found
    }

    fn applied_origin(&self, graph: &StepGraph<'_>, index: usize) -> Option<usize> {
        let origin = self.origins[*graph.inputs(index).first()?];
        origin.filter(|_| self.multiplies_activations(graph, index))
    }

    fn applies_scores(&self, graph: &StepGraph<'_>, index: usize) -> bool {
        self.applied_origin(graph, index).is_some()
    }

    fn is_scores(&self, index: usize) -> bool {
        self.origins[index].is_some_and(|origin| self.is_applied[origin])
    }

    /// Unlike an activation, a frozen or computed weight is the same for each sample.
    fn multiplies_activations(&self, graph: &StepGraph<'_>, index: usize) -> bool {
        let is_activation = |&input: &usize| {
            let node = &graph.nodes[input];
            let is_batched = graph.dims(input).len() > 2 && !graph.is_broadcast(input);
            let is_from_data = !node.op.is_leaf()
                && !self.is_from_variables[input]
                && merged_weight(graph, input).is_none();
            node.variable.is_none() && (is_batched || is_from_data)
        };
        graph.nodes[index].op == Operator::Matmul && graph.inputs(index).iter().all(is_activation)
    }
}
