//! The rows of a layer table.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_meter_record::{Layer, LayerCost, LayerId, Nanos, Parts, RESERVED_KIND};

use crate::LayerSummary;

/// The row of the wait for data.
pub const DATA_PATH: &str = "(data)";
/// The optimizer's.
pub const OPTIMIZER_PATH: &str = "(optimizer)";
/// That of the rest of a step.
pub const OTHER_PATH: &str = "(other)";

pub(crate) type Layers = BTreeMap<LayerId, Arc<Layer>>;
pub(crate) type Costs = BTreeMap<LayerId, LayerCost>;

/// A stand-in, if the line that declared it was damaged.
pub(crate) fn declared(layers: &Layers, id: LayerId) -> Arc<Layer> {
    let undeclared = || Layer {
        id,
        path: format!("(layer {})", id.0),
        ..Layer::default()
    };
    layers
        .get(&id)
        .map_or_else(|| undeclared().into(), Arc::clone)
}

/// A row for each layer in `costs`, as means over `steps`. Figures that need a probed backward pass
/// are means over the `split_steps` that had one.
pub(crate) fn layers(
    layers: &Layers,
    costs: &Costs,
    steps: u64,
    split_steps: u64,
) -> Vec<LayerSummary> {
    let per_step = |sum: Nanos| sum.as_millis() / steps as f64;
    let per_split_step = |sum: Nanos| sum.as_millis() / split_steps.max(1) as f64;
    let count =
        |sum: u64| (split_steps > 0).then(|| (sum as f64 / split_steps as f64).round() as u64);

    // Children come after their parents, so one pass from the end sums every subtree.
    let mut inside = BTreeMap::<LayerId, (LayerCost, u64)>::new();
    let mut rows = Vec::with_capacity(costs.len());
    for (id, cost) in costs.iter().rev() {
        let layer = declared(layers, *id);
        let (mut whole, parameters) = inside.remove(id).unwrap_or_default();
        whole += *cost;
        let parameters = parameters.saturating_add(layer.parameters.unwrap_or(0));

        let parent = layer
            .parent
            .filter(|parent| parent < id && costs.contains_key(parent));
        if let Some(parent) = parent {
            let (siblings, their_parameters) = inside.entry(parent).or_default();
            *siblings += whole;
            *their_parameters = their_parameters.saturating_add(parameters);
        }

        let (forward_ms, self_forward_ms) = (
            per_step(whole.own.forward_ns),
            per_step(cost.own.forward_ns),
        );
        let backward_ms = whole.own.backward_ns.map(per_split_step);
        let self_backward_ms = cost.own.backward_ns.map(per_split_step);
        rows.push(LayerSummary {
            path: layer.path.clone(),
            parent: parent.and_then(|id| Some(layers.get(&id)?.path.clone())),
            kind: layer.kind.clone(),
            calls: cost.calls as f64 / steps as f64,
            total_ms: forward_ms + backward_ms.unwrap_or(0.0),
            self_ms: self_forward_ms + self_backward_ms.unwrap_or(0.0),
            forward_ms,
            backward_ms,
            self_forward_ms,
            self_backward_ms,
            host_forward_ms: whole.host.map(|host| per_step(host.forward_ns)),
            host_backward_ms: whole
                .host
                .and_then(|host| host.backward_ns)
                .map(per_split_step),
            parameters: layer.parameters.map(|_| parameters),
            activation_bytes: count(whole.activation_bytes),
            nodes: count(whole.nodes),
            ..LayerSummary::default()
        });
    }
    rows.reverse();
    rows
}

/// A row for each part of a step that is neither forward nor backward.
pub(crate) fn reserved(parts: &Parts, steps: u64) -> impl Iterator<Item = LayerSummary> {
    let none_of_it = parts.backward_ns.map(|_| 0.0);
    let rows = [
        (DATA_PATH, Some(parts.data_ns)),
        (OPTIMIZER_PATH, parts.optimizer_ns),
        ("(meter)", Some(parts.meter_ns)),
        (OTHER_PATH, Some(parts.other_ns)),
    ];
    rows.into_iter().filter_map(move |(path, sum)| {
        let time_ms = sum?.as_millis() / steps as f64;
        Some(LayerSummary {
            path: path.to_owned(),
            kind: RESERVED_KIND.to_owned(),
            calls: 1.0,
            total_ms: time_ms,
            self_ms: time_ms,
            backward_ms: none_of_it,
            self_backward_ms: none_of_it,
            ..LayerSummary::default()
        })
    })
}
